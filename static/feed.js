// Applies a feed (see render/feed.py) to the slots of a template, each line once.

import { startReplay } from "./replay.js";
import { followingEnd } from "./text.js";

const actions = {
  set(slot, html) {
    slot.innerHTML = html;
    const data = slot.querySelector(".replay-data");
    if (data) startReplay(slot.querySelector(".replay"), JSON.parse(data.dataset.replay));
  },
  add(slot, html) {
    const text = slot.querySelector(".text");
    const cursor = text.querySelector(":scope > .cursor");
    followingEnd(text, () =>
      cursor
        ? cursor.insertAdjacentHTML("beforebegin", html)
        : text.insertAdjacentHTML("beforeend", html),
    );
  },
  end(slot) {
    slot.querySelector(".cursor")?.remove();
  },
};

/** Returns the function to call with the whole feed whenever it changes. */
export function follow(element) {
  let current = 0;
  let applied = 0;
  return (feed) => {
    if (!feed) return;
    const start = feed.indexOf("\n") + 1;
    const number = Number(feed.slice(0, start));
    if (number < current) return; // a late message from a run that has been replaced
    if (number > current) {
      [current, applied] = [number, start];
      reveal(element.querySelector('[data-slot="answer"]'));
    }
    for (const line of feed.slice(applied).split("\n").slice(0, -1)) {
      const [action, slot, html] = JSON.parse(line);
      actions[action](element.querySelector(`[data-slot="${slot}"]`), html);
      applied += line.length + 1;
    }
  };
}

/** On a narrow screen the answer is below the form, where a new run would go unseen. */
function reveal(answer) {
  if (answer && answer.getBoundingClientRect().top > innerHeight - 120) {
    answer.closest(".panel").scrollIntoView({ block: "nearest" });
  }
}
