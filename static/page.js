// Connects Gradio's components to their feeds, and its form to the browser's storage.

import { follow } from "./feed.js";
import { Live } from "./live.js";
import { readForm, writeForm } from "./storage.js";
import { Viewer } from "./viewer.js";

export function modelLine(element) {
  return follow({
    set(slot, html) {
      element.querySelector(`[data-slot="${slot}"]`).innerHTML = html;
      // The style sheet then hides those drafters from the form.
      document.body.dataset.lacks = element.querySelector("[data-lacks]")?.dataset.lacks ?? "";
      const box = document.querySelector("#prompt textarea");
      box.dataset.usual ??= box.placeholder;
      const base = document.body.dataset.lacks.includes("chat");
      box.placeholder = base ? "Write the start of a text, and the model goes on." : box.dataset.usual;
    },
  });
}

export function results(server) {
  const root = document.querySelector(".results");
  const viewer = (root.viewer = new Viewer(root, server));
  root.live = new Live(viewer);
  viewer.offerFollowUp();
  viewer.runs.restore().then(async (newest) => {
    if (newest && !viewer.wanted) await viewer.choose(newest.key);
    if (!viewer.current) viewer.choose("recorded 0");
  });
  return follow(root.live);
}

let restored = false; // until then, the form has only its defaults

export function restoreForm(fields) {
  const unchanged = { __type__: "update" };
  restored = true;
  try {
    return readForm(fields).map((value) => (value === undefined ? unchanged : value));
  } catch {
    return fields.map(() => unchanged); // the browser allows no storage, as `keepForm` will say
  }
}

export function keepForm(fields, values) {
  try {
    if (restored) writeForm(fields, values);
  } catch (error) {
    const text = `This browser cannot keep the prompt and settings past a reload: ${error.message}`;
    document.querySelector(".results").viewer.warn(text);
  }
}
