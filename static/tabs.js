// Summary, Details and Analysis.

export class Tabs {
  constructor(root) {
    this.root = root;
    this.tabs = [...root.querySelectorAll("[role=tab]")];
    for (const tab of this.tabs) {
      tab.addEventListener("click", () => this.open(tab.textContent));
      tab.addEventListener("keydown", ({ key }) => {
        const shown = this.tabs.filter((each) => !each.hidden);
        const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
        if (by) this.open(shown.at((shown.indexOf(tab) + by) % shown.length).textContent).focus();
      });
    }
  }

  tab(name) {
    return this.tabs.find((tab) => tab.textContent === name);
  }

  open(name) {
    for (const tab of this.tabs) {
      const chosen = tab === this.tab(name);
      tab.setAttribute("aria-selected", chosen);
      tab.tabIndex = chosen ? 0 : -1;
      this.root.querySelector(`#${tab.getAttribute("aria-controls")}`).hidden = !chosen;
    }
    return this.tab(name);
  }

  offer(name, offered) {
    this.tab(name).hidden = !offered;
    if (!offered && this.tab(name).tabIndex === 0) this.open("Summary");
  }
}
