"""What a pass of each size costs on this device."""

import hashlib
import json
import statistics
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dssd.files import home, write_atomically
from dssd.kernels.layout import chain
from dssd.model.runner import CHUNK_ROWS, SPARE_SLOTS, Runner
from dssd.sampling import Sampler

FAR_CONTEXT = 768
CHUNK_SECONDS = 0.6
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

    def chunk_rows(self, context: int) -> int:
        """The most rows of a prefill that leave it quick to stop."""
        largest = max(self.empty)
        rows = int(CHUNK_SECONDS * largest / self.seconds(largest, context))
        return max(16, min(CHUNK_ROWS, rows // 16 * 16))

    @cached_property
    def _steps(self) -> list[float]:
        return [self.seconds(rows, 0) for rows in range(1, max(self.empty) + 1)]


class RunningCosts:
    """The measured costs, corrected by one run's latest passes.

    On a shared machine it is mostly memory that changes speed, and that cost is the same for any
    number of rows. It overlaps with the arithmetic, so the two add up about as squares do.
    """

    def __init__(self, measured: PassCosts) -> None:
        self._measured, self._excess = measured, deque([0.0] * 2, maxlen=7)

    def note(self, rows: int, context: int, seconds: float) -> None:
        self._excess.append(seconds**2 - self._measured.seconds(rows, context) ** 2)

    def by_rows(self, context: int) -> list[float]:
        usual = self._measured.by_rows(context)
        excess = max(statistics.median(self._excess), -0.9 * usual[0] ** 2)
        return [(seconds**2 + excess) ** 0.5 for seconds in usual]


def measure_costs(runner: Runner) -> PassCosts:
    """Time real passes. Other work can only slow a pass, so the fastest of each counts."""
    far, middle = min(FAR_CONTEXT, runner.slots - SPARE_SLOTS), 8
    sizes, greedy = runner.model.kernels.tree_sizes, Sampler()
    cases = [(rows, 0) for rows in sizes] + [(middle, far)]
    runner.pick(chain([0], 0), (), greedy)  # the first pass may have to compile
    fastest, began = np.full(len(cases), np.inf), time.perf_counter()
    for _ in range(REPEATS):
        for index, (rows, context) in enumerate(cases):
            start = time.perf_counter()
            runner.pick(chain([0] * rows, context), (), greedy)
            fastest[index] = min(fastest[index], time.perf_counter() - start)
        if time.perf_counter() - began > PATIENCE:
            break
    rising = np.minimum.accumulate(fastest[-2::-1])[::-1]  # fewer rows never cost more
    empty = dict(zip(sizes, rising.tolist(), strict=True))
    return PassCosts(empty, max(0.0, float(fastest[-1]) - empty[middle]) / (middle * far))


def remembered_costs(runner: Runner) -> PassCosts:
    """Measured once for each model and kind of device, for hosts that load it again and again."""
    key = f"{runner.model.checkpoint.fingerprint} {runner.model.kernels.name}"
    path = home() / "costs" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.is_file():
        costs = measure_costs(runner)
        write_atomically(path, json.dumps([list(costs.empty.items()), costs.attention]).encode())
    empty, attention = json.loads(path.read_bytes())
    return PassCosts(dict(empty), attention)
