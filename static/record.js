// Reads a saved run (see docs/formats.md).

const LONGEST_MATCH = 12; // as for the copy drafter
let last = {};

/** The parsed record. Only the latest is kept, so that a long list of runs stays small. */
export function recordOf(run) {
  if (last.saved !== run.saved) {
    const record = JSON.parse(run.saved).run;
    let [first, time] = [0, -record.rounds[0].seconds];
    for (const round of record.rounds) {
      Object.assign(round, { first, start: time, end: time + round.seconds });
      [first, time] = [first + round.ids.length, round.end];
    }
    record.tokens = record.rounds.flatMap(({ ids, texts }) => ids.map((id, at) => [id, texts[at]]));
    last = { saved: run.saved, record };
  }
  return last.record;
}

/** Where the answer's token `at` came from: the newest of the longest matches that led to it. */
export function origin({ inputs, tokens }, at) {
  const text = [...inputs.tokens, ...tokens.slice(0, at + 1)];
  const texts = [
    ["prediction", [...inputs.tokens, ...inputs.prediction]],
    ["answer", text.slice(0, -1)],
  ];
  let best = null;
  for (const [part, earlier] of texts) {
    for (let place = 1; place < earlier.length; place++) {
      let length = 0;
      const most = Math.min(LONGEST_MATCH + 1, place + 1, text.length);
      while (length < most && earlier[place - length][0] === text.at(-1 - length)[0]) length++;
      const inPrompt = place < inputs.tokens.length;
      if (
        length >= (best?.length ?? 2) &&
        !(inPrompt && best?.length === length && best.part !== "prompt")
      ) {
        best = { part: inPrompt ? "prompt" : part, tokens: earlier, place, length };
      }
    }
  }
  return best;
}
