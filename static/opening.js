// The first screen's race, which plays by itself.

import { startReplay } from "./replay.js";

const PLAYS = 5;
const REST = 2500; // ms between two plays

export function playOpening(root) {
  const replay = startReplay(root.querySelector(".replay"), root.querySelector(".replay-data"));
  let left = matchMedia("(prefers-reduced-motion: reduce)").matches ? 0 : PLAYS;
  const again = () => left-- > 0 && replay.play(() => setTimeout(again, REST));
  root.querySelector(".controls").addEventListener("click", () => (left = 0));
  root.querySelector(".scrub").addEventListener("input", () => (left = 0));
  root.querySelector(".to-tour").addEventListener("click", (event) => {
    event.preventDefault(); // under Gradio's <base>, an address with a query would load again
    location.hash = "tour";
  });
  // It would take processor time from the run being measured.
  document.addEventListener("dssd-request", () => {
    left = 0;
    replay.finish();
  });
  again();
}
