"""python -m benchmarks.what_if PROMPTS holds the page's estimate to runs with forced tree sizes."""

import math
import sys
from functools import partial

from dssd import Engine
from dssd.bench.run import choose_evenly
from dssd.planning.costs import CostTracker, PassCosts
from dssd.records.estimate import Estimate
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts

SIZES, PROMPTS = (2, 4, 8, 16), 6


class Forced(CostTracker):
    """Rows are free, and there are only so many, so that the planner fills every tree."""

    def __init__(self, seconds: float, rows: int) -> None:
        super().__init__(PassCosts({rows: seconds}, 0.0))

    def at(self, context: int) -> PassCosts:
        return self._measured


def main(file: str) -> None:
    engine = Engine.load(defaults.models()[0])
    engine.measure_batches()
    usual, errors = engine.costs, []
    print("Estimated, then measured with its mean rows, at", *SIZES, "rows")
    for entry in choose_evenly(read_prompts(file), PROMPTS):
        answer = partial(engine.generate, entry.prompt, max_new_tokens=96)
        engine.costs, cells = usual, []
        if not (estimate := Estimate.of_run(answer())):
            continue
        for rows in SIZES:
            engine.costs = Forced(usual.by_rows(0)[0], rows)
            run = answer(compare=True)
            wanted, found = estimate.speedups()[rows - 1], run.speedup or math.nan
            mean = 1 + sum(run.stats["drafted"].values()) / run.stats["passes"]
            errors.append(abs(wanted / found - 1))
            cells.append(f"{wanted:.2f} {found:.2f} ({mean:.1f})")
        print(f"{entry.task:<16}", *cells, sep="   ", flush=True)
    within = sum(error <= 0.15 for error in errors)
    print(f"{within} of {len(errors)} within 15%. Mean {sum(errors) / len(errors):.0%}.")


if __name__ == "__main__":
    main(sys.argv[1])
