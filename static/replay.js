// Plays two measured runs on one clock. The lanes hold all their tokens, and time only hides some.

import { followingEnd } from "./text.js";

const HALF_FRAME = 8; // ms ahead, so that a token comes in the frame nearest to its time
const seconds = (time) => `${time.toFixed(2)} s`;

class Lane {
  constructor(element, timeline) {
    this.element = element;
    this.text = element.querySelector(".text");
    this.bar = element.querySelector(".lane-done");
    this.tokens = [...this.text.querySelectorAll(".tok")];
    this.times = timeline.map(([time]) => time);
    this.end = this.times.at(-1) ?? 0;
    this.shown = this.tokens.length;
    this.text.scrollTop = this.text.scrollHeight;
  }

  show(time, slow) {
    followingEnd(this.text, () => {
      this.drafts?.show(time, slow);
      while (this.shown < this.tokens.length && this.times[this.shown] <= time) {
        this.tokens[this.shown++].hidden = false;
      }
      while (this.shown > 0 && this.times[this.shown - 1] > time) {
        this.tokens[--this.shown].hidden = true;
      }
    });
    const finished = time >= this.end;
    this.element.classList.toggle("finished", finished);
    this.bar.style.transform = `scaleX(${this.shown / this.tokens.length || 0})`;
    this.element.querySelector(".lane-time").textContent = finished
      ? `done in ${seconds(this.end)}`
      : seconds(time);
  }
}

/** Marks the drafts of the round that is being verified, and the verdict of the one before. */
class Drafts {
  constructor(lane, rounds) {
    this.spans = lane.text.children;
    this.rounds = rounds;
    this.done = rounds.length;
  }

  show(time, slow) {
    const { spans, rounds } = this;
    for (const span of [spans[this.done - 1], spans[this.done]])
      span?.classList.remove("judged", "pending");
    while (rounds[this.done]?.end <= time) spans[this.done++].classList.remove("ahead");
    while (rounds[this.done - 1]?.end > time) spans[--this.done].classList.add("ahead");
    const round = rounds[this.done];
    if (!slow || !round) return;
    // Drafting is brief, so the verdict stays for the first third of the next round.
    const judging = time < round.start + Math.max(round.draft_seconds, round.seconds / 3);
    spans[this.done - judging]?.classList.add(judging ? "judged" : "pending");
  }
}

/** `data` holds the timelines. A player with a timeline also needs the run's rounds. */
export function startReplay(player, data, rounds, openRound) {
  const [play, scrub, pace, clock] = [".play", ".scrub", ".pace", ".clock"].map((selector) =>
    player.querySelector(selector),
  );
  const timelines = JSON.parse(data.dataset.replay);
  const lanes = [...player.querySelectorAll(".lane")].map(
    (lane) => new Lane(lane, timelines[lane.dataset.lane]),
  );
  const end = Math.max(...lanes.map((lane) => lane.end));
  if (rounds) lanes[0].drafts = new Drafts(lanes[0], rounds);
  const [timeline, strips, playhead] = [".timeline", ".strips", ".playhead"].map((selector) =>
    player.querySelector(selector),
  );
  const speed = () => Number(pace?.value ?? 1);
  let now = end;
  let frame = null;

  function movePlayhead(share, follow) {
    const x = share * strips.offsetWidth;
    const hidden = x < timeline.scrollLeft || x > timeline.scrollLeft + timeline.clientWidth;
    if (hidden && follow) timeline.scrollLeft = x - timeline.clientWidth / 4;
    playhead.style.transform = `translateX(${x}px)`;
  }

  function seek(time, follow = true) {
    now = Math.min(time, end);
    if (timeline) movePlayhead(end ? now / end : 1, follow);
    for (const lane of lanes) lane.show(now, speed() < 1);
    scrub.value = end ? (now / end) * scrub.max : scrub.max;
    clock.textContent = seconds(now);
    scrub.setAttribute("aria-valuetext", clock.textContent);
  }

  function pause() {
    cancelAnimationFrame(frame);
    frame = null;
    play.textContent = "Play";
  }

  function advance(since, ended) {
    frame = requestAnimationFrame(() => {
      const time = performance.now();
      seek(now + ((time - since) / 1000) * speed());
      if (now < end && player.isConnected) return advance(time, ended);
      pause();
      ended?.();
    });
  }

  function start(ended) {
    if (now >= end) seek(0);
    play.textContent = "Pause";
    advance(performance.now() - HALF_FRAME, ended);
  }

  function stopAt(time) {
    pause();
    seek(time);
  }

  play.addEventListener("click", () => (frame === null ? start() : pause()));
  scrub.addEventListener("input", () => stopAt((scrub.value / scrub.max) * end));
  pace?.addEventListener("change", () => seek(now));
  strips?.addEventListener("click", ({ clientX }) => {
    const { left, width } = strips.getBoundingClientRect();
    stopAt(((clientX - left) / width) * end);
    const number = rounds.findIndex((round) => round.end > now);
    if (number >= 0) openRound(number);
  });
  seek(end, false);
  new ResizeObserver(() => seek(now, now < end)).observe(player);
  return { play: start, stopAt, finish: () => stopAt(end) };
}
