// Connects Gradio's two HTML components to their feeds.

import { follow } from "./feed.js";
import { Live } from "./live.js";
import { Viewer } from "./viewer.js";

export function modelLine(element) {
  return follow({
    set(slot, html) {
      element.querySelector(`[data-slot="${slot}"]`).innerHTML = html;
    },
  });
}

export function results(server) {
  const root = document.querySelector(".results");
  root.viewer = new Viewer(root, server);
  root.viewer.choose("recorded 0");
  return follow(new Live(root.viewer));
}
