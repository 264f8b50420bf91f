// Plays two measured runs on one clock. The lanes hold all their tokens, and time only hides some.

import { followingEnd } from "./text.js";

const seconds = (time) => `${time.toFixed(2)} s`;

class Lane {
  constructor(element, timeline) {
    this.element = element;
    this.text = element.querySelector(".text");
    this.tokens = [...this.text.children];
    this.times = timeline.map(([time]) => time);
    this.end = this.times.at(-1) ?? 0;
    this.shown = this.tokens.length;
    this.text.scrollTop = this.text.scrollHeight;
  }

  show(time) {
    followingEnd(this.text, () => {
      while (this.shown < this.tokens.length && this.times[this.shown] <= time) {
        this.tokens[this.shown++].hidden = false;
      }
      while (this.shown > 0 && this.times[this.shown - 1] > time) {
        this.tokens[--this.shown].hidden = true;
      }
    });
    const finished = time >= this.end;
    this.element.classList.toggle("finished", finished);
    this.element.style.setProperty("--done", this.shown / this.tokens.length || 0);
    this.element.querySelector(".lane-time").textContent = finished
      ? `done in ${seconds(this.end)}`
      : seconds(time);
  }
}

export function startReplay(player, timelines) {
  const [play, scrub, pace, clock] = [".play", ".scrub", ".pace", ".clock"].map((selector) =>
    player.querySelector(selector),
  );
  const lanes = [...player.querySelectorAll(".lane")].map(
    (lane) => new Lane(lane, timelines[lane.dataset.lane]),
  );
  const end = Math.max(...lanes.map((lane) => lane.end));
  let now = end;
  let frame = null;

  function seek(time) {
    now = Math.min(time, end);
    for (const lane of lanes) lane.show(now);
    scrub.value = end ? (now / end) * scrub.max : scrub.max;
    clock.textContent = seconds(now);
    scrub.setAttribute("aria-valuetext", clock.textContent);
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
    play.textContent = "Play";
  }

  function advance(since) {
    frame = requestAnimationFrame(() => {
      const time = performance.now();
      seek(now + ((time - since) / 1000) * pace.value);
      if (now < end && player.isConnected) advance(time);
      else pause();
    });
  }

  play.addEventListener("click", () => {
    if (frame !== null) return pause();
    if (now >= end) seek(0);
    play.textContent = "Pause";
    advance(performance.now());
  });
  scrub.addEventListener("input", () => {
    pause();
    seek((scrub.value / scrub.max) * end);
  });
  seek(end);
}
