"""The geometry of the charts. Their markup is in the templates."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from dssd.records.generation import Generation

GAP = 0.14  # of a run's usual round, left blank so that blocks can be told apart


def blocks(run: Generation, end: float) -> dict[str, str]:
    """SVG paths with a block for each pass, on an axis from 0 to 1000, which is `end` seconds."""
    paths, scale = {"drafting": "", "verifying": ""}, 1000 / (end or 1)
    for round_, (now, _) in zip(run.rounds[1:], run.spans[1:], strict=True):
        drafted = now + (0 if round_.plain else round_.draft_seconds)
        last = max(drafted, now + (1 - GAP) * round_.seconds)
        for kind, left, right in (("drafting", now, drafted), ("verifying", drafted, last)):
            if right > left:
                paths[kind] += f"M{left * scale:.3f} 0H{right * scale:.3f}V1H{left * scale:.3f}z"
    return paths


def axis(most: float) -> list[float]:
    """Up to five round steps from 0, which reach `most`."""
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(size * unit for size in (1, 2, 5, 10) if 5 * size * unit >= most * 0.999)
    return [step * count for count in range(math.ceil(most / step) + 1)]


@dataclass(frozen=True)
class Size:
    """A number of rows that the planner chose."""

    rows: int
    passes: int
    seconds: float  # their median


def chosen_sizes(run: Generation) -> list[Size]:
    times = defaultdict(list)
    for round_ in run.rounds[1:]:
        times[1 + len(round_.drafted)].append(round_.verify_seconds)
    return [Size(rows, len(each), statistics.median(each)) for rows, each in sorted(times.items())]
