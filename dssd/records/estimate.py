"""What speculation would gain with other drafts, or with more requests at once.

    speedup = tokens that a round gives / (its pass + its drafting), both in plain passes

A first draft is right with the probability `a`, the acceptance. If it is wrong, each further choice
catches half as much as the one before, as the shipped heads' do. A tree has the likeliest paths,
and gives the sum of their probabilities. With a = 0.6 and four rows:

    the root   a first choice   its first choice   and that one's
       1     +      0.6       +       0.36       +     0.216        = 2.18 tokens, 3 deep

A fifth row would be the root's second choice, with 0.6 * 0.4 / 2 = 0.12, or 0.13 for going deeper.
A drafter is paid once for each level. With n requests, a plain pass has n rows already, and the
trees have n times theirs.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from dssd.records.generation import Generation
from dssd.records.parts import Setup
from dssd.records.saved import MOST_ROWS

LEAST_GAIN = 1.05  # anything less is within what one measurement can tell


class TreeYield(NamedTuple):
    tokens: float
    depth: float


@lru_cache(maxsize=64)
def tree_yields(acceptance: float, rows: int) -> tuple[TreeYield, ...]:
    """Of the best tree of one row, of two, and so on."""
    found, frontier = [TreeYield(1.0, 0)], [(-acceptance, 1, True)]
    while len(found) < rows:
        negated, depth, first = heapq.heappop(frontier)
        found.append(TreeYield(found[-1].tokens - negated, max(found[-1].depth, depth)))
        heapq.heappush(frontier, (negated * acceptance, depth + 1, True))
        heapq.heappush(frontier, (negated * (1 - acceptance * first) / 2, depth, False))
    return tuple(found)


def pass_costs(setup: Setup) -> tuple[float, ...]:
    """In plain passes, for one row, for two, and so on. The planner's costs are too low for sizes
    that it has not tried, and those of batches leave out the context, so the higher counts."""
    trees = [seconds / setup.pass_seconds[0] for seconds in setup.pass_seconds]
    batches = [
        (low + (high - low) * (rows - start) / (end - start)) / setup.batch_seconds[0][1]
        for (start, low), (end, high) in pairwise(setup.batch_seconds)
        for rows in range(start + 1, end + 1)
    ]
    return tuple(accumulate(map(max, zip_longest(trees, [1.0, *batches], fillvalue=0.0)), max))


def _between(values: Sequence[float], rows: float) -> float:
    """Of values by rows, for a mean number of rows."""
    below, part = divmod(min(rows, len(values)) - 1, 1)
    return values[int(below)] * (1 - part) + values[int(below) + bool(part)] * part


@dataclass(frozen=True)
class Estimate:
    acceptance: float
    drafter_cost: float  # of one level of a tree, in plain passes
    pass_costs: tuple[float, ...]

    @staticmethod
    def fitted(rows: float, tau: float, drafting: float, costs: tuple[float, ...]) -> "Estimate":
        """To rounds whose mean pass had these `rows` and gave `tau` tokens. `drafting` is all else
        that one took, in plain passes."""

        def expected(percent: int) -> TreeYield:
            by_rows = zip(*tree_yields(percent / 100, math.ceil(rows)), strict=True)
            return TreeYield(*(_between(values, rows) for values in by_rows))

        percent = bisect_left(range(99), tau, key=lambda percent: expected(percent).tokens)
        return Estimate(percent / 100, drafting / max(1, expected(percent).depth), costs)

    @staticmethod
    def of_run(run: Generation) -> "Estimate | None":
        """None if it drafted nothing, or the costs of its machine are unknown."""
        stats, costs = run.stats, pass_costs(run.setup)
        if not (stats["drafted"] and stats["verify_seconds"] and costs[1:]):
            return None
        rows = 1 + sum(stats["drafted"].values()) / stats["passes"]
        beside = stats["decode_seconds"] / stats["verify_seconds"] - 1
        return Estimate.fitted(rows, stats["tau"], beside * _between(costs, rows), costs)

    def speedups(self, requests: int = 1, most_rows: int = MOST_ROWS) -> list[float]:
        """With one row for each request, with two, and so on, as far as passes were measured."""
        costs = self.pass_costs[requests - 1 :: requests][:most_rows]
        return [
            each.tokens / (cost / costs[0] + self.drafter_cost * each.depth)
            for each, cost in zip(tree_yields(self.acceptance, len(costs)), costs, strict=False)
        ]

    @property
    def most_requests(self) -> int:
        """For which the measured passes leave room for a draft."""
        return len(self.pass_costs) // 2

    @property
    def gain_ends_at(self) -> int | None:
        """The fewest requests at which no size of tree pays, if that was within reach."""
        counts = range(1, self.most_requests + 1)
        return next((count for count in counts if max(self.speedups(count)) < LEAST_GAIN), None)
