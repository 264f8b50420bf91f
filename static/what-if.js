// Draws the curve that the sliders choose, from the grid of render/what_if.py.

const times = (speedup) => `${speedup.toFixed(2)}×`;

function shape(kind, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", kind);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function* chart(curve, depth, marks, most, run) {
  const x = (drafts) => `${(100 * (drafts + 0.3)) / (most + 0.6)}%`;
  const y = (speedup) => `${100 - (100 * speedup) / marks.at(-1)}%`;
  const level = (speedup) => ({ x1: 0, x2: "100%", y1: y(speedup), y2: y(speedup) });
  yield shape("rect", { class: "loss", y: y(1), width: "100%", height: `${100 / marks.at(-1)}%` });
  for (const mark of marks) {
    yield shape("line", { class: "rule", ...level(mark) });
    yield shape("text", { x: -8, y: y(mark), dy: 4, "text-anchor": "end" }, `${mark}×`);
  }
  yield shape("text", { x: 6, y: "100%", dy: -6 }, "Slower than plain decoding");
  const below = { y: "100%", "text-anchor": "middle" };
  for (let drafts = 0; drafts <= most; drafts += Math.ceil(most / 8)) {
    yield shape("text", { ...below, x: x(drafts), dy: 18 }, drafts);
  }
  yield shape("text", { ...below, x: "50%", dy: 36 }, "Drafts in a round");
  for (const [before, speedup] of curve.slice(1).entries()) {
    const ends = { x1: x(before), y1: y(curve[before]), x2: x(before + 1), y2: y(speedup) };
    yield shape("line", { class: "curve", ...ends });
  }
  if (curve[depth]) yield shape("circle", { class: "chosen", cx: x(depth), cy: y(curve[depth]), r: 5 });
  if (!run) return;
  const [left, top, side] = [x(run.drafts), y(run.speedup), run.drafts > most / 2 ? -1 : 1];
  const dy = run.speedup < curve[Math.round(run.drafts)] ? 20 : -10; // away from the curve
  const label = { x: left, y: top, dx: 8 * side, dy, "text-anchor": side < 0 ? "end" : "start" };
  yield shape("circle", { cx: left, cy: top, r: 6 });
  yield shape("text", { class: "real", ...label }, `This run: ${times(run.speedup)}`);
}

function limit(curve) {
  const last = curve.findLastIndex((speedup) => speedup > 1);
  if (last < 0) return "No number of drafts pays.";
  const best = `The best is ${times(Math.max(...curve))}, with ${curve.indexOf(Math.max(...curve))}.`;
  return last < curve.length - 1 ? `${best} Beyond ${last}, drafts stop paying.` : best;
}

export function startWhatIf(panel) {
  const grid = JSON.parse(panel.dataset.grid);
  const form = panel.querySelector("form");
  const draw = () => {
    const { acceptance, depth, cost, requests } = Object.fromEntries(new FormData(form));
    for (const slider of form.querySelectorAll("input")) {
      slider.ariaValueText = grid.sliders[slider.name][0][slider.value];
      form.querySelector(`[data-value=${slider.name}]`).textContent = slider.ariaValueText;
    }
    const curve = grid.curves[acceptance][cost][requests].map((hundredths) => hundredths / 100);
    const drafts = `${depth} draft${depth > 1 ? "s" : ""}, ${grid.levels[acceptance][depth]} deep`;
    panel.querySelector(".estimate").textContent = curve[depth]
      ? `About ${times(curve[depth])} with ${drafts}.`
      : `That takes more than the ${grid.measured_rows} rows that were timed.`;
    panel.querySelector(".limit").textContent = limit(curve);
    const most = grid.sliders.depth[0].length - 1;
    const parts = chart(curve, Number(depth), grid.axes[acceptance], most, grid.run);
    panel.querySelector("svg").replaceChildren(...parts);
  };
  form.oninput = draw;
  form.onreset = () => setTimeout(draw); // the values are reset only after the event
  draw();
}
