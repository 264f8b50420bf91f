// Pointing at a node of the tour's tree, or at a row of its mask, lights both.

export function connectTour(root) {
  for (const type of ["pointerover", "focusin"]) {
    root.addEventListener(type, ({ target }) => {
      const row = target.closest("[data-mask-row]")?.dataset.maskRow;
      if (row === undefined) return;
      for (const each of root.querySelectorAll("[data-mask-row]")) {
        each.classList.toggle("lit", each.dataset.maskRow === row);
      }
    });
  }
}
