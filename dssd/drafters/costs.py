"""What a pass of each size costs on this device."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dssd.kernels.layout import chain
from dssd.model.runner import SPARE_SLOTS, Runner

SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16)
FAR_CONTEXT = 768
REPEATS, PATIENCE = 3, 0.5  # after that many seconds, no further repeat is begun


@dataclass(frozen=True)
class PassCosts:
    empty: Mapping[int, float]  # seconds by rows, with nothing cached
    attention: float  # further seconds for each row and cached token

    def seconds(self, rows: int, context: int) -> float:
        size = next(size for size in self.empty if size >= rows)
        return self.empty[size] + self.attention * rows * context

    def by_rows(self, context: int) -> list[float]:
        """The seconds for one row, for two, and so on up to the largest tree."""
        each = self.attention * context
        return [seconds + each * rows for rows, seconds in enumerate(self._steps, 1)]

    @cached_property
    def _steps(self) -> list[float]:
        return [self.seconds(rows, 0) for rows in range(1, max(self.empty) + 1)]


def measure_costs(runner: Runner) -> PassCosts:
    """Time real passes. Other work can only slow a pass, so the fastest of each counts."""
    far, middle = min(FAR_CONTEXT, runner.slots - SPARE_SLOTS), 8
    cases = [(rows, 0) for rows in SIZES] + [(middle, far)]
    runner.verify(chain([0], 0))  # the first pass may have to compile
    fastest, began = np.full(len(cases), np.inf), time.perf_counter()
    for _ in range(REPEATS):
        for index, (rows, context) in enumerate(cases):
            start = time.perf_counter()
            runner.verify(chain([0] * rows, context))
            fastest[index] = min(fastest[index], time.perf_counter() - start)
        if time.perf_counter() - began > PATIENCE:
            break
    rising = np.minimum.accumulate(fastest[-2::-1])[::-1]  # fewer rows never cost more
    empty = dict(zip(SIZES, rising.tolist(), strict=True))
    return PassCosts(empty, max(0.0, float(fastest[-1]) - empty[middle]) / (middle * far))
