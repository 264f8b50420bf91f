// This visitor's runs, which never leave the tab: the selector and the list in Summary.

export class Runs {
  constructor(viewer) {
    this.select = viewer.find(".run-select");
    this.list = viewer.find(".run-list ol");
    this.byKey = new Map();
    this.added = this.completed = 0;
    this.select.addEventListener("change", () => viewer.choose(this.select.value));
    this.list.addEventListener("click", ({ target }) => {
      const button = target.closest("button");
      if (button) viewer.choose(button.value);
    });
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
  }

  /** Only a run with a record gets a number. */
  complete(run) {
    run.option.text = run.name = `${++this.completed}. ${run.label}`;
    const [item, button, name, brief] = ["li", "button", "span", "small"].map((tag) =>
      document.createElement(tag),
    );
    [button.type, button.value] = ["button", run.key];
    [name.textContent, brief.textContent] = [run.name, run.brief];
    button.append(name, brief);
    item.append(button);
    this.list.prepend(item);
    run.button = button;
  }

  mark(run) {
    this.select.value = run.key;
    this.marked?.removeAttribute("aria-current");
    this.marked = run.button;
    this.marked?.setAttribute("aria-current", "true");
  }
}
