// This visitor's runs, which stay in the browser: the selector and the list in Summary.

import { clearAll, keptRuns } from "./storage.js";

export class Runs {
  constructor(viewer) {
    this.viewer = viewer;
    this.select = viewer.find(".run-select");
    this.list = viewer.find(".run-list ol");
    this.byKey = new Map();
    this.added = this.completed = 0;
    this.select.addEventListener("change", () => viewer.choose(this.select.value));
    this.list.addEventListener("click", ({ target }) => {
      const button = target.closest("button");
      if (button?.matches(".remove")) this.discard(this.byKey.get(button.value));
      else if (button) viewer.choose(button.value);
    });
    viewer.find(".clear").addEventListener("click", async () => {
      if (!confirm("Delete all your runs, the prompt and the settings from this browser?")) return;
      await clearAll().catch(() => {}); // then nothing was kept
      location.reload();
    });
  }

  /** List the runs of earlier visits. Resolves to the newest. */
  async restore() {
    const runs = await keptRuns.list().catch(() => []);
    for (const run of runs) {
      run.stored = Promise.resolve(run.id);
      this.add(run);
      this.complete(run);
    }
    return runs.at(-1);
  }

  /** Store a run, or its newer record. */
  keep(run, record = run) {
    if (!this.viewer.server) return;
    run.stored = Promise.resolve(run.stored).then((id) =>
      keptRuns.write(record, id).catch((error) => {
        run.item?.classList.add("unkept");
        this.viewer.warn(
          `This browser cannot keep "${run.name ?? record.label}" past a reload: ${error?.message}. ` +
            "Save it as a file, and remove older runs.",
        );
        return id;
      }),
    );
  }

  async savedForm(run) {
    return run.saved ?? keptRuns.read(await run.stored).catch(() => {});
  }

  /** The newest run that wrote a turn of a conversation. */
  ofTurn(turn) {
    return [...this.byKey.values()].findLast((run) => run.turn === turn);
  }

  add(run) {
    run.key = `own ${++this.added}`;
    run.option = new Option(run.label, run.key);
    this.byKey.set(run.key, run);
    this.select.querySelector(".own").prepend(run.option);
  }

  remove(run) {
    this.byKey.delete(run.key);
    run.option.remove();
    run.item?.remove();
  }

  async discard(run) {
    this.remove(run);
    this.viewer.warn("");
    if (this.viewer.current === run) this.viewer.choose(this.select.options[0].value);
    const id = await run.stored;
    if (id) await keptRuns.remove(id);
  }

  /** Only a run with a record gets a number. */
  complete(run) {
    run.number = ++this.completed;
    const item = this.viewer.find("template.run").content.firstElementChild.cloneNode(true);
    for (const button of item.children) button.value = run.key;
    item.querySelector("small").textContent = run.brief;
    this.list.prepend((run.item = item));
    this.name([...this.byKey.values()].filter((each) => each.item && each.label === run.label));
  }

  /** Runs of one prompt are named by the settings in which they differ. */
  name(runs) {
    const known = runs.map((run) => run.settings).filter(Boolean);
    const differs = (key) => known.some((settings) => settings[key] !== known[0][key]);
    for (const run of runs) {
      const own = Object.entries(run.settings ?? {}).filter(([key, text]) => text && differs(key));
      const before = own.length ? `(${own.map(([, text]) => text).join(", ")}) ` : "";
      run.option.text = run.name = `${run.number}. ${before}${run.label}`;
      run.item.querySelector("span").textContent = run.name;
      run.item.lastElementChild.ariaLabel = `Remove ${run.name}`;
    }
  }

  mark(run) {
    this.select.value = run.key;
    this.marked?.removeAttribute("aria-current");
    this.marked = run.item?.firstElementChild;
    this.marked?.setAttribute("aria-current", "true");
  }
}
