// The run that is being written. Its methods are the actions of a feed.
// It keeps its own elements, so it goes on growing while another run is on show.

import { followingEnd } from "./text.js";

export class Live {
  constructor(viewer) {
    this.viewer = viewer;
    this.meanwhile = viewer.find(".meanwhile");
    viewer.find(".show-live").addEventListener("click", () => viewer.show(this.run));
  }

  /** `follows` says that the request continues the conversation on show. */
  begin(follows) {
    this.follows = follows ? this.viewer.current : null;
    document.dispatchEvent(new Event("dssd-request"));
    this.abandon();
    this.run = { label: "Latest request", slots: {}, elements: {}, running: true };
    this.viewer.runs.add(this.run);
    this.viewer.show(this.run);
    // On a narrow screen the answer is below the form, where a new run would go unseen.
    const panel = this.slot("answer").closest(".panel");
    if (panel.getBoundingClientRect().top > innerHeight - 200) panel.scrollIntoView();
  }

  /** Of the last request, only a finished answer stays. */
  abandon() {
    const { run } = this;
    if (!run || run.saved) return;
    if (!run.answered) return this.viewer.runs.remove(run);
    // The viewer asks the server for its slots, when it is next chosen.
    Object.assign(run, run.answered, { running: false, slots: null, answered: null });
    this.viewer.runs.complete(run);
  }

  /** The wait is over, so the run is shown to a visitor who looked at another meanwhile. */
  start() {
    if (this.viewer.current !== this.run) this.viewer.show(this.run);
  }

  slot(name) {
    return this.run.elements[name];
  }

  set(name, html) {
    this.slot(name).innerHTML = this.run.slots[name] = html;
    if (name !== "status") return;
    this.meanwhile.firstElementChild.textContent = this.slot(name).firstElementChild.textContent;
  }

  /** The newest round's drafts are shown as pending, and get their verdict at the next update. */
  add(name, html) {
    const text = this.slot(name).querySelector(".text");
    const cursor = text.lastElementChild;
    followingEnd(text, () => {
      this.judged?.classList.remove("judged");
      this.judged = this.pending;
      this.judged?.classList.replace("pending", "judged");
      cursor.insertAdjacentHTML("beforebegin", html);
      this.pending = name === "answer" ? cursor.previousElementSibling : null;
      this.pending?.classList.add("pending");
      this.viewer.addTooltips(text, this.slot("legend"));
    });
  }

  end(name) {
    for (const round of [this.pending, this.judged]) round?.classList.remove("pending", "judged");
    this.pending = this.judged = null;
    this.slot(name).querySelector(".cursor")?.remove();
  }

  /** The answer is finished, and its comparison is still to come. */
  answered(record) {
    const { run, viewer } = this;
    run.answered = record;
    viewer.runs.keep(run, record);
    viewer.offerFollowUp();
  }

  finish(view) {
    const { run, viewer } = this;
    const shown = viewer.current === run;
    run.running = false;
    this.slot("race").replaceChildren();
    if (!view) return;
    Object.assign(run, view, { answered: null });
    viewer.runs.complete(run);
    viewer.runs.keep(run);
    if (shown) viewer.show(run, ["asked", "answer", "legend"]);
    else this.meanwhile.firstElementChild.textContent = "Finished.";
  }

  /** A follow-up that is refused goes back to its conversation, so that it can be tried again. */
  async refuse(html) {
    const { follows, viewer } = this;
    this.end("answer");
    this.finish(null);
    this.set("status", html);
    if (!follows || viewer.current !== this.run) return;
    await viewer.choose(follows.key);
    if (viewer.current !== follows) return;
    viewer.runs.remove(this.run);
    viewer.find("[data-slot=status]").innerHTML = html;
  }

  interrupted() {
    const { run } = this;
    if (!run?.running) return;
    for (const name of ["answer", "race"]) this.end(name);
    this.set("status", this.viewer.find("template.interrupted").innerHTML);
  }
}
