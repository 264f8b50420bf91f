// The baseline and the View settings. Both act on the figures and terms that the templates mark.

import { recordOf } from "./record.js";

const signed = (number, digits) => `${number < 0 ? "−" : "+"}${Math.abs(number).toFixed(digits)}`;

function change(value, before, unit) {
  if (value === before) return "±0";
  if (unit === "share") return `${signed(100 * (value - before), 1)} pts`;
  return before
    ? `${signed((100 * (value - before)) / before, value > 2 * before ? 0 : 1)}%`
    : "from 0";
}

/** What two runs must share for their figures to be comparable. */
function conditions(run) {
  const { inputs, setup } = recordOf(run);
  return { prompt: JSON.stringify(inputs.messages), model: setup.model, device: setup.device };
}

export class Comparison {
  constructor(viewer) {
    this.viewer = viewer;
    this.pin = viewer.find(".pin");
    this.pin?.addEventListener("click", () => this.toggle());
    const menu = viewer.find(".view-menu");
    menu.addEventListener("change", () => this.update());
    menu.addEventListener("beforetoggle", () => {
      const { bottom, left } = viewer.find(".view").getBoundingClientRect();
      menu.style.top = `${scrollY + bottom + 6}px`;
      menu.style.left = `${Math.min(left, innerWidth - 190)}px`;
    });
  }

  toggle() {
    const { viewer } = this;
    const run = viewer.current;
    if (this.baseline) {
      this.baseline = null;
    } else {
      const figures = [...viewer.root.querySelectorAll("[data-slot] .figure")];
      const values = new Map(figures.map(({ dataset }) => [dataset.key, Number(dataset.value)]));
      this.baseline = { run, values, conditions: conditions(run) };
      viewer.find(".baseline-name").textContent = run.name;
      viewer.find(".baseline-row").innerHTML = run.slots.row;
      viewer.tabs.open("Details");
    }
    this.pin.textContent = this.baseline ? "Clear Baseline" : "Add Baseline";
    viewer.find(".baseline").hidden = !this.baseline;
    this.update();
  }

  update() {
    const { viewer, baseline } = this;
    const { root, current } = viewer;
    const raw = viewer.find(".raw-units").checked;
    const terms = viewer.find("[name=dssd-terms]:checked").value;
    for (const term of root.querySelectorAll(".term")) {
      term.dataset.ours ??= term.textContent;
      term.textContent = term.dataset[terms];
    }
    for (const old of root.querySelectorAll(".change")) old.remove();
    const compared = baseline && current.saved && baseline.run !== current;
    for (const figure of root.querySelectorAll(".figure")) {
      const { dataset } = figure;
      dataset.readable ??= figure.textContent;
      figure.textContent = raw ? dataset.raw : dataset.readable;
      if (compared && baseline.values.has(dataset.key) && figure.closest("[data-slot]")) {
        const note = document.createElement("span");
        note.className = "change";
        note.textContent = change(
          Number(dataset.value),
          baseline.values.get(dataset.key),
          dataset.unit,
        );
        figure.after(note);
      }
    }
    const now = compared ? conditions(current) : {};
    const different = Object.keys(now).filter((name) => now[name] !== baseline.conditions[name]);
    viewer.find(".differs").textContent = different.length
      ? `The two runs differ in ${new Intl.ListFormat("en-GB").format(different)}.`
      : "";
    if (this.pin) this.pin.disabled = !baseline && !current.saved;
  }
}
