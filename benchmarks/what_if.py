"""python -m benchmarks.what_if PROMPTS holds the page's estimate to runs with forced tree sizes."""

import sys
from dataclasses import replace
from typing import Any

from dssd import Engine, Generation
from dssd.bench.run import choose_evenly
from dssd.planning.costs import CostTracker, PassCosts
from dssd.records.estimate import Estimate
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts

SIZES, PROMPTS, TOKENS = (2, 4, 8, 16), 6, 96


class Forced(CostTracker):
    """Rows are free, and there are only so many, so that the planner fills every tree."""

    def __init__(self, seconds: float, rows: int) -> None:
        super().__init__(PassCosts({rows: seconds}, 0.0))

    def at(self, context: int) -> PassCosts:
        return self._measured


def forced(engine: Engine, prompt: Any, rows: int) -> Generation:
    usual = engine.costs
    engine.costs = Forced(usual.by_rows(0)[0], rows)
    run = engine.generate(prompt, max_new_tokens=TOKENS, compare=True)
    engine.costs = usual
    return run


def main(file: str) -> None:
    engine = Engine.load(defaults.models()[0])
    engine.measure_batches()
    errors: dict[str, list[float]] = {"As shown": [], "With the forced run's cost of a pass": []}
    print("Estimated, with the forced run's cost, measured, and its mean rows, at", *SIZES, "rows")
    for entry in choose_evenly(read_prompts(file), PROMPTS):
        estimate = Estimate.of_run(engine.generate(entry.prompt, max_new_tokens=TOKENS))
        if not estimate:
            continue
        cells = []
        for rows in SIZES:
            run = forced(engine, entry.prompt, rows)
            assert run.ar and run.speedup
            own, plain = (
                each.stats["verify_seconds"] / each.stats["passes"] for each in (run, run.ar)
            )
            mean = round(1 + sum(run.stats["drafted"].values()) / run.stats["passes"])
            knowing = replace(estimate, pass_costs=(1.0, *[own / plain] * mean))
            wanted = [each.speedups()[mean - 1] for each in (estimate, knowing)]
            for found, speedup in zip(errors.values(), wanted, strict=True):
                found.append(abs(speedup / run.speedup - 1))
            cells.append("{:.2f} {:.2f} {:.2f} ({})".format(*wanted, run.speedup, mean))
        print(f"{entry.task:<16}", *cells, sep="   ", flush=True)
    for name, found in errors.items():
        within = sum(error <= 0.15 for error in found)
        print(f"{name}: {within} of {len(found)} within 15%. Mean {sum(found) / len(found):.0%}.")


if __name__ == "__main__":
    main(sys.argv[1])
