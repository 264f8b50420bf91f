// Opens one round: its tree, the head's candidates, and where a copied token came from.

import { recordOf } from "./record.js";
import { charactersOf, joinTokens } from "./text.js";

const AROUND = 14; // tokens on each side of a match
const percent = (probability) => (probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`);
const time = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.01 ? 2 : 1)} ms`;
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const visible = (text) =>
  text
    .replace(/^ +| +$/g, (s) => "␣".repeat(s.length))
    .replace(/\r?\n/g, "↵")
    .replace(/\t/g, "⇥");

export class Inspector {
  constructor(viewer) {
    this.viewer = viewer;
    this.panel = viewer.find(".inspector");
    this.find(".earlier").addEventListener("click", () => this.step(-1));
    this.find(".later").addEventListener("click", () => this.step(1));
    this.find(".close").addEventListener("click", () => {
      this.load(this.run);
      viewer.find(".dssd-text").focus();
    });
    viewer.root.addEventListener("click", ({ target }) => {
      const token = target.closest(".dssd-text .tok, [data-lane=dssd] .tok, .node[data-at]");
      if (token && this.run.saved) this.open(Number(token.dataset.at));
    });
    viewer.root.addEventListener("keydown", (event) => {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!by || event.shiftKey || event.altKey || !this.run?.saved) return;
      if (!event.target.closest(".dssd-text, .inspector, .lanes, .timeline")) return;
      event.preventDefault();
      this.step(by);
      if (event.target.closest(".replay")) {
        viewer.replay.stopAt(recordOf(this.run).rounds[this.number].end);
      }
    });
    viewer.root.addEventListener(
      "toggle",
      ({ target }) => {
        if (target.matches(".prompt-tokens") && target.open)
          this.listPrompt(target.querySelector(".pieces"));
      },
      true,
    );
  }

  find(selector) {
    return this.panel.querySelector(selector);
  }

  /** A copy of a template, with its `b` or `code` and its `small` filled in. */
  make(template, text, detail) {
    const item = this.find(`template.${template}`).content.firstElementChild.cloneNode(true);
    item.querySelector("b, code").textContent = visible(text);
    item.querySelector("small").textContent = detail;
    return item;
  }

  load(run) {
    [this.run, this.number] = [run, null];
    this.unmark();
    this.panel.hidden = !run.saved;
    this.find(".round-body").hidden = this.find(".close").hidden = true;
    this.find(".round-name").textContent = "Rounds";
    this.find(".round-facts").textContent = "Click a token, or step with the arrow keys.";
  }

  unmark() {
    for (const each of this.viewer.root.querySelectorAll(".dssd-text :is(.chosen, .source)")) {
      each.classList.remove("chosen", "source");
    }
  }

  step(by) {
    const last = recordOf(this.run).rounds.length - 1;
    this.openRound(Math.max(0, Math.min(last, (this.number ?? 0) + by)));
  }

  openRound(number) {
    this.open(recordOf(this.run).rounds[number].first);
  }

  /** Open the round of the answer's token `at`. What has the focus keeps it, and stays in place. */
  open(at) {
    const tree = this.find(".tree");
    const focused = tree.contains(document.activeElement) ? tree : document.activeElement;
    const top = focused.getBoundingClientRect().top;
    this.fill(at);
    if (focused === tree) tree.focus({ preventScroll: true }); // its nodes have been replaced
    scrollBy(0, focused.getBoundingClientRect().top - top);
  }

  fill(at) {
    const record = recordOf(this.run);
    this.number = record.rounds.findLastIndex(({ first }) => first <= at);
    const round = record.rounds[this.number];
    const [withheld, kept] = [round.withheld.length, round.path.length - 1];
    this.find(".round-body").hidden = this.find(".close").hidden = false;
    this.find(".round-name").textContent = this.number
      ? `Round ${this.number} of ${record.rounds.length - 1}`
      : "Prefill";
    this.find(".round-facts").textContent = this.number
      ? `${count(round.tree.length + withheld, "draft")}, ${kept} kept.${withheld ? " The pack is private, so the others are not shown." : ""} Drafting ${time(round.draft_seconds)}, verifying ${time(round.verify_seconds)}.`
      : `Reading the prompt gave the first token, in ${time(round.seconds)}.`;

    this.unmark();
    const answer = this.viewer.find(".dssd-text");
    const span = answer.children[this.number];
    span.classList.add("chosen");
    const offset = span.getBoundingClientRect().top - answer.getBoundingClientRect().top;
    if (offset < 0 || offset > answer.clientHeight - 30)
      answer.scrollTop += offset - answer.clientHeight / 2;
    this.drawTree(record, round, at);
    this.listCandidates(round, at - round.first);
    this.showOrigin(record, round, at);
  }

  drawTree(record, round, at) {
    const root = this.make(
      "node",
      (record.tokens[round.first - 1] ?? record.inputs.tokens.at(-1))?.[1] ?? "",
      "last token",
    );
    const rows = [root];
    const texts = record.tokens.map(([, text]) => text);
    let [tip, depth] = [root, 0];
    const accept = (item) => {
      item.classList.add("accepted");
      const whole = charactersOf(texts, round.first + depth);
      if (whole) item.querySelector("small").append(` · part of ${whole}`);
      item.firstElementChild.dataset.at = round.first + depth;
      item.firstElementChild.setAttribute("aria-pressed", round.first + depth++ === at);
      tip.lastElementChild.prepend(item);
      tip = item;
    };
    root.firstElementChild.ariaDisabled = true; // not `disabled`, so that Tab still reaches it
    for (const [id, text, source, probability, parent] of round.tree) {
      const item = this.make("node", text, `${source} ${percent(probability)}`);
      item.firstElementChild.className += ` fill-${source.replace(/\W/g, "_")}`;
      item.firstElementChild.title = `Token ${id}`;
      if (round.path.includes(rows.push(item) - 1)) {
        accept(item);
      } else {
        item.classList.add("rejected");
        item.firstElementChild.ariaDisabled = true;
        rows[parent].lastElementChild.append(item);
      }
    }
    if (depth < round.ids.length) {
      const pick = this.make("node", round.texts[depth], "model's pick");
      pick.classList.add("pick");
      accept(pick);
    }
    const tree = this.find(".tree");
    const list = document.createElement("ul");
    list.append(root);
    tree.replaceChildren(list);
    // As far towards the model's pick as leaves the chosen token in sight.
    const [box, chosen, last] = [tree, tree.querySelector("[aria-pressed=true]"), tip].map((each) =>
      each.getBoundingClientRect(),
    );
    tree.scrollTo(
      tree.scrollLeft + Math.min(last.right + 90 - box.right, chosen.left - 20 - box.left),
      0,
    );
  }

  /** At the chosen token, or else at the last one before it where the head was asked. */
  listCandidates(round, chosen) {
    const depth = round.candidates.findLastIndex((said, at) => at <= chosen && said.length);
    const candidates = round.candidates[depth] ?? [];
    this.find(".candidates-name").textContent = candidates.length
      ? `The head's candidates where the model wrote “${visible(round.texts[depth])}”`
      : "The head was not asked in this round";
    const items = candidates.map(([id, text, probability]) => {
      const item = this.make(
        "candidate",
        text,
        percent(probability) + (id === round.ids[depth] ? " ✓" : ""),
      );
      item.querySelector(".bar").style.width = `${100 * probability}%`;
      return item;
    });
    this.find(".candidates").replaceChildren(...items);
  }

  showOrigin(record, round, at) {
    const found = round.origins[at - round.first];
    this.find(".origin-name").parentElement.hidden = !found;
    if (!found) return;
    const [part, within, matched] = found;
    this.find(".origin-name").textContent =
      `Copied from the ${part}, after a match of ${count(matched, "token")}`;
    const { tokens: prompt, prediction } = record.inputs;
    const tokens = [...prompt, ...(part === "prediction" ? prediction : record.tokens.slice(0, at))];
    const place = within + (part === "prompt" ? 0 : prompt.length);
    const text = (from, to) => joinTokens(tokens.slice(Math.max(0, from), to).map(([, each]) => each));
    const [match, copied] = [document.createElement("u"), document.createElement("mark")];
    match.textContent = text(place - matched, place);
    copied.textContent = tokens[place][1].replace(/\n/g, "↵");
    const before = text(place - matched - AROUND, place - matched);
    this.find(".origin").replaceChildren(
      `…${before}`,
      match,
      copied,
      `${text(place + 1, place + AROUND)}…`,
    );
    if (part === "answer") this.viewer.find(`.dssd-text [data-at="${within}"]`)?.classList.add("source");
  }

  listPrompt(list) {
    if (list.childElementCount) return;
    const { tokens } = recordOf(this.run).inputs;
    const texts = tokens.map(([, text]) => text);
    for (const [at, [id, text, piece, kind, score]] of tokens.entries()) {
      const whole = charactersOf(texts, at);
      const facts = [id, score?.toFixed(2), whole && `part of ${whole}`].filter((x) => x || x === 0);
      const item = this.make("piece", whole ? text : piece, facts.join(" · "));
      item.classList.add(kind === "text" ? "ordinary" : kind);
      item.title = `${visible(text)} (${kind})`;
      list.append(item);
    }
  }
}
