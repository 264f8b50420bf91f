// Shows one run at a time in the slots of the results template. A run is a view from
// render/views.py, or the live run. An exported file has the same viewer, with no server.

import { Comparison } from "./compare.js";
import { connectFiles } from "./files.js";
import { Inspector } from "./inspector.js";
import { recordOf } from "./record.js";
import { startReplay } from "./replay.js";
import { Runs } from "./runs.js";
import { Tabs } from "./tabs.js";
import { connectTour } from "./tour.js";
import { startWhatIf } from "./what-if.js";

export class Viewer {
  constructor(root, server) {
    this.root = root;
    this.server = server;
    this.runs = new Runs(this);
    this.tabs = new Tabs(root);
    this.inspector = new Inspector(this);
    this.comparison = new Comparison(this);
    connectFiles(this);
    connectTour(root);
    root.addEventListener("click", ({ target }) => {
      if (target.matches(".open-recorded")) this.choose("recorded 0");
      if (target.matches("[data-turn]")) this.choose(this.runs.ofTurn(target.dataset.turn)?.key ?? this.current.key);
    });
    // As classes, since a selector that looks for the checkboxes would be tested at every token.
    for (const [box, name, when] of [
      [".colours", "plain", false],
      [".keep-rejected", "keeping", true],
    ]) {
      this.find(box).addEventListener("change", ({ target }) =>
        root.classList.toggle(name, target.checked === when),
      );
    }
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  /** Resolves to what a function of the server returns, or to nothing once its error is shown. */
  async call(name, value) {
    const failed = { error: "The server cannot be reached." };
    const answer = (await this.busy(this.server[name](value).catch(() => null))) ?? failed;
    this.complain(answer.error ?? "");
    return answer.error ? undefined : answer;
  }

  /** Says that the page is working, until this promise and all such others have settled. */
  async busy(work) {
    const note = this.find(".busy");
    this.pending = (this.pending ?? 0) + 1;
    note.textContent = "Working…";
    try {
      return await work;
    } finally {
      if (!--this.pending) note.textContent = "";
    }
  }

  addRecorded(number, view) {
    const key = `recorded ${number}`;
    this.runs.byKey.set(key, { ...view, key, name: `Recorded: ${view.label}` });
  }

  complain(text) {
    this.find(".file-problem").textContent = text;
  }

  warn(text) {
    this.find(".storage-problem").textContent = text;
  }

  async choose(key) {
    this.wanted = key;
    if (!this.runs.byKey.has(key) && key.startsWith("recorded")) {
      const number = Number(key.split(" ")[1]);
      const view = await this.call("recorded", number);
      if (view) this.addRecorded(number, view);
    }
    const run = this.runs.byKey.get(key);
    if (run && !run.slots) {
      const saved = await this.runs.savedForm(run);
      if (saved) Object.assign(run, await this.call("open_kept", saved));
      else this.complain(`"${run.name}" is no longer in this browser.`);
    }
    if (this.wanted !== key) return;
    if (run?.slots) this.show(run);
    else if (this.current) this.runs.mark(this.current);
  }

  open(view) {
    this.runs.add(view);
    this.runs.complete(view);
    this.runs.keep(view);
    this.show(view);
  }

  /** `kept` names the slots that are already right, and whose scrolling should stay. */
  show(run, kept = []) {
    const previous = this.current;
    if (previous && previous !== run) this.complain("");
    [this.current, this.wanted] = [run, run.key];
    if (previous?.running) this.waitingFor = previous;
    if (run.running || run === this.waitingFor) this.waitingFor = null;
    if (previous?.saved && previous !== run) delete previous.elements;
    for (const slot of this.root.querySelectorAll("[data-slot]")) {
      const name = slot.dataset.slot;
      if (kept.includes(name)) continue;
      let element = run.saved ? null : run.elements[name];
      if (!element) {
        element = slot.cloneNode(false);
        element.innerHTML = run.slots[name] ?? "";
        if (run.elements) run.elements[name] = element;
      }
      if (element !== slot) slot.replaceWith(element);
    }
    this.addTooltips(this.root, this.find("[data-slot=legend]"));
    this.find(".meanwhile").hidden = !this.waitingFor;
    for (const button of this.root.querySelectorAll(".needs-run")) button.disabled = !run.saved;
    this.offerFollowUp();
    for (const button of this.root.querySelectorAll("[data-turn]")) {
      button.hidden = !this.runs.ofTurn(button.dataset.turn);
    }
    const chat = run.saved ? recordOf(run).setup.chat : !document.body.dataset.lacks?.includes("chat");
    this.find(".answer-heading").textContent = chat === false ? "Continuation" : "Answer";
    this.runs.mark(run);
    if (!run.running) this.tabs.offer("Analysis", Boolean(run.slots.analysis));
    this.inspector.load(run);
    this.comparison.update();
    this.root.querySelectorAll(".what-if").forEach(startWhatIf);
    const data = this.find(".replay-data");
    const openRound = (number) => this.inspector.openRound(number);
    this.replay = data && startReplay(this.find(".replay"), data, recordOf(run).rounds, openRound);
  }

  addTooltips(element, legend) {
    for (const key of legend.querySelectorAll(".key")) {
      const tokens = `.${CSS.escape(key.classList[1].replace("key", "tok"))}:not([title])`;
      for (const token of element.querySelectorAll(tokens)) {
        token.title = `${key.textContent}. ${key.title}`;
      }
    }
  }

  offerFollowUp() {
    const button = document.querySelector("#follow-up");
    if (button) button.disabled = !(this.current?.saved ?? this.current?.answered);
  }

  /** The messages of the run on show, with its answer, for a follow-up. */
  conversation() {
    const { inputs, rounds } = recordOf(this.current.answered ?? this.current);
    const answer = rounds.flatMap((round) => round.pieces.map(([text]) => text)).join("");
    return [...inputs.messages, ["assistant", answer]].map(([role, content]) => ({
      role,
      content,
    }));
  }
}
