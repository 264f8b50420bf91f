// Reads a saved run (see docs/formats.md), with what render/views.py has derived from it.

let last = {};

/** The parsed record. Only the latest is kept, so that a long list of runs stays small. */
export function recordOf(run) {
  if (last.saved !== run.saved || last.derived !== run.derived) {
    const record = JSON.parse(run.saved).run;
    record.rounds.forEach((round, at) => Object.assign(round, run.derived?.[at]));
    record.tokens = record.rounds.flatMap(({ ids, texts }) => ids.map((id, at) => [id, texts[at]]));
    last = { saved: run.saved, derived: run.derived, record };
  }
  return last.record;
}
