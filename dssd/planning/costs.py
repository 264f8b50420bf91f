"""What a pass of each size costs on this device.

Loading times each size a few times, at whatever moment that happens to be. From then on, the real
passes correct those figures.
"""

import hashlib
import json
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from dssd.errors import InputError
from dssd.files import home, write_atomically
from dssd.kernels.layout import chain
from dssd.model.runner import CHUNK_ROWS, Runner
from dssd.sampling import Sampler

CHUNK_SECONDS = 0.6
REPEATS, PATIENCE = 3, 0.5  # after that many seconds, no further repeat is begun
ATTENTION_COST = 1.5  # of one of its multiplications, against one in a matrix product
SAMPLES, ENOUGH = 12, 3  # real passes that are kept for each size, and that replace an estimate
LIFETIME = 400  # passes. A size that looked dear for that long is given another try.
NEAR = 256  # tokens. Contexts are told apart beyond this, each time that they double.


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


class CostTracker:
    """The costs that an engine's latest passes have shown. Other work can only slow a pass, so
    the fastest of each size counts."""

    def __init__(self, measured: PassCosts) -> None:
        self._measured, self._passes = measured, 0
        # By band of contexts and size: seconds without attention, and when the last was noted.
        self._seen = defaultdict[tuple[int, int], deque[float]](lambda: deque(maxlen=SAMPLES))
        self._noted: dict[tuple[int, int], int] = {}
        # What the latest passes imply for one of a single row, and for each further row.
        self._one_pass = deque([min(measured.empty.values())], maxlen=SAMPLES)
        self._one_row = deque([_row_seconds(measured.empty)], maxlen=SAMPLES)
        self._attention_share = measured.attention / self._one_row[0]

    def note(self, rows: int, context: int, seconds: float) -> None:
        key = _band(context), next(size for size in self._measured.empty if size >= rows)
        if self._passes - self._noted.get(key, 0) > LIFETIME:
            self._seen[key].clear()
        self._passes = self._noted[key] = self._passes + 1
        seconds = max(seconds / 4, seconds - self._attention() * rows * context)
        self._seen[key].append(seconds)
        arithmetic = min(self._one_row) * (rows - 1)
        self._one_pass.append(math.sqrt(max(seconds**2 - arithmetic**2, seconds**2 / 4)))

    def note_prefill(self, rows: int, context: int, seconds: float) -> None:
        """A pass of many rows is bound by arithmetic, so it shows what one row needs."""
        if rows >= max(self._measured.empty):
            self._one_row.append(seconds / rows / (1 + self._attention_share * context))

    def at(self, context: int) -> PassCosts:
        band, floor, row, costs = _band(context), min(self._one_pass), min(self._one_row), []
        for size, measured in self._measured.empty.items():
            fresh = self._passes - self._noted.get((band, size), -LIFETIME) < LIFETIME
            seen = list(self._seen[band, size]) if fresh else []
            if len(seen) < ENOUGH:
                # The planner never tries a size that looks dear, so this must not be too high.
                # Reading the weights overlaps with the arithmetic: they add up as squares do.
                seen += measured, math.hypot(floor, row * (size - 1))
            costs.append(min(seen))
        rising = list(accumulate(costs[::-1], min))[::-1]  # fewer rows never cost more
        return PassCosts(dict(zip(self._measured.empty, rising, strict=True)), self._attention())

    def by_rows(self, context: int) -> list[float]:
        return self.at(context).by_rows(context)

    def _attention(self) -> float:
        return self._attention_share * min(self._one_row)


def _band(context: int) -> int:
    return (context // NEAR).bit_length()


def _row_seconds(empty: Mapping[int, float]) -> float:
    return min(seconds / rows for rows, seconds in empty.items())


class RunningCosts:
    """The engine's costs, corrected for how slow the machine is during one run's latest passes.

    On a shared machine it is mostly memory that changes speed, and that cost is the same for any
    number of rows. Passes that are bound by arithmetic show how slow that is.
    """

    def __init__(self, tracker: CostTracker) -> None:
        self._tracker, self._usual = tracker, tracker.at(0)
        self._excess, self._slowness = deque([0.0] * 2, maxlen=7), deque([1.0], maxlen=7)

    def note(self, rows: int, context: int, seconds: float) -> None:
        self._tracker.note(rows, context, seconds)
        memory = self._usual.seconds(1, context) ** 2
        arithmetic = self._usual.seconds(rows, context) ** 2 - memory
        if arithmetic > memory / 2:
            slowness = (seconds**2 - memory - statistics.median(self._excess)) / arithmetic
            self._slowness.append(min(max(slowness, 1.0), 3.0))
        self._excess.append(seconds**2 - memory - statistics.median(self._slowness) * arithmetic)

    @property
    def plain_pass(self) -> float:
        return self._usual.seconds(1, 0)

    def by_rows(self, context: int) -> list[float]:
        self._usual = self._tracker.at(context)
        usual = self._usual.by_rows(context)
        memory, slowness = usual[0] ** 2, statistics.median(self._slowness)
        now = max(memory + statistics.median(self._excess), 0.1 * memory)
        return [(now + slowness * (seconds**2 - memory)) ** 0.5 for seconds in usual]


def measure_costs(runner: Runner) -> PassCosts:
    """Time passes with nothing cached. Attention's cost follows from the model's shape, since a
    timing would give it only as the small difference of two noisy figures."""
    model, greedy = runner.model, Sampler()
    sizes = model.kernels.tree_sizes
    runner.pick(chain([0], 0), (), greedy)  # the first pass may have to compile
    fastest, began = np.full(len(sizes), np.inf), time.perf_counter()
    for _ in range(REPEATS):
        for index, rows in enumerate(sizes):
            start = time.perf_counter()
            runner.pick(chain([0] * rows, 0), (), greedy)
            fastest[index] = min(fastest[index], time.perf_counter() - start)
        if time.perf_counter() - began > PATIENCE:
            break
    empty, shape = dict(zip(sizes, fastest.tolist(), strict=True)), model.attention
    products = 2 * model.depth * shape.heads * shape.head_dim  # for one row and one cached token
    share = ATTENTION_COST * products / model.checkpoint.multiplied
    return PassCosts(empty, share * _row_seconds(empty))


def remembered_costs(runner: Runner) -> PassCosts:
    """Measured once for each model and kind of device, for hosts that load it again and again."""
    key = f"{runner.model.checkpoint.fingerprint} {runner.model.kernels.name}"
    path = home() / "costs" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, ValueError, TypeError):
        empty, attention = json.loads(path.read_bytes())
        return PassCosts(dict(empty), attention)
    costs = measure_costs(runner)
    with suppress(InputError):  # they can be measured again
        write_atomically(path, json.dumps([list(costs.empty.items()), costs.attention]).encode())
    return costs
