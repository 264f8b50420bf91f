"""The grid of estimates that the "What if" sliders move through."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dssd.records.estimate import Estimate, tree_yields
from dssd.records.generation import Generation
from render.charts import axis

ACCEPTANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
DRAFTER_COSTS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
REQUESTS = (1, 2, 4, 8, 16, 32, 64)


def _with_own(usual: Iterable[float], own: float) -> list[float]:
    return sorted({*usual, own})


def what_if(run: Generation) -> dict[str, Any] | None:
    """Each slider's labels and the run's own place among them, and for each place a curve of
    speedups by the number of drafts, in hundredths."""
    if not (fitted := Estimate.of_run(run)):
        return None
    drafts = sum(run.stats["drafted"].values()) / run.stats["passes"]
    rows = min(16 if drafts < 14 else 64, len(fitted.pass_costs))
    own_cost = round(fitted.drafter_cost, 2)
    acceptances = _with_own(ACCEPTANCES, fitted.acceptance)
    costs = _with_own(DRAFTER_COSTS, own_cost)
    requests = [count for count in REQUESTS if count <= fitted.most_requests]

    def curves(acceptance: float, cost: float) -> list[list[int]]:
        estimate = replace(fitted, acceptance=acceptance, drafter_cost=cost)
        return [[round(100 * x) for x in estimate.speedups(count, rows)] for count in requests]

    grid = [[curves(acceptance, cost) for cost in costs] for acceptance in acceptances]
    least_top = max(2.0, run.speedup or 0)
    return {
        "sliders": {
            "acceptance": ([f"{x:.0%}" for x in acceptances], acceptances.index(fitted.acceptance)),
            "depth": (list(map(str, range(rows))), min(max(1, round(drafts)), rows - 1)),
            "cost": ([f"{x:.0%} of a pass" for x in costs], costs.index(own_cost)),
            "requests": (list(map(str, requests)), 0),
        },
        "curves": grid,
        "levels": [[each.depth for each in tree_yields(x, rows)] for x in acceptances],
        # The axis follows the acceptance alone, so that the other sliders visibly move the curve.
        "axes": [axis(max(least_top, max(map(max, each[0])) / 100)) for each in grid],
        "run": run.speedup and {"drafts": min(drafts, rows - 1), "speedup": run.speedup},
        "measured_rows": len(fitted.pass_costs),
        "gain_ends_at": fitted.gain_ends_at,
    }
