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

/** Add the baseline's findings beside the run's, and the rows of Details that only it has. */
function addBaseline(root, slots) {
  const theirs = document.createElement("template");
  theirs.innerHTML = slots.details + slots.analysis;
  const twin = (parent, name, { dataset }) =>
    [...parent.querySelectorAll(`[data-${name}]`)].find((each) => each.dataset[name] === dataset[name]);
  for (const row of theirs.content.querySelectorAll("tr[data-row]")) {
    const table = twin(root, "rows", row.closest("table"));
    if (twin(table, "row", row)) continue;
    row.classList.add("from-baseline");
    table.tBodies[0].insertBefore(row, table.querySelector(".total"));
  }
  const findings = root.querySelector(".findings");
  for (const section of findings ? theirs.content.querySelectorAll(".findings section") : []) {
    const own = twin(findings, "row", section);
    for (const part of [section, section.lastElementChild]) part.classList.add("from-baseline");
    if (own) own.append(section.lastElementChild);
    else findings.append(section);
  }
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
      menu.style.left = `min(${left}px, 100vw - 200px)`;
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
    const compared = baseline && current.saved && baseline.run !== current;
    for (const old of root.querySelectorAll(".change, .from-baseline")) old.remove();
    if (compared) addBaseline(root, baseline.run.slots);
    for (const term of root.querySelectorAll(".term")) {
      term.dataset.ours ??= term.textContent;
      term.textContent = term.dataset[terms];
    }
    for (const figure of root.querySelectorAll(".figure")) {
      const { dataset } = figure;
      dataset.readable ??= figure.textContent;
      figure.textContent = raw ? dataset.raw : dataset.readable;
      if (!compared || !figure.closest("[data-slot]")) continue;
      if (figure.closest(".from-baseline")) continue;
      // A row that the baseline lacks had nothing to count.
      const before = baseline.values.get(dataset.key) ?? (figure.closest("tr") ? 0 : null);
      if (before === null) continue;
      const note = document.createElement("span");
      note.className = "change";
      note.textContent = change(Number(dataset.value), before, dataset.unit);
      figure.after(note);
    }
    const now = compared ? conditions(current) : {};
    const different = Object.keys(now).filter((name) => now[name] !== baseline.conditions[name]);
    viewer.find(".differs").textContent = different.length
      ? `The two runs differ in ${new Intl.ListFormat("en-GB").format(different)}.`
      : "";
    if (this.pin) this.pin.disabled = !baseline && !current.saved;
  }
}
