"""The time of one pass, by its rows and the length of its context."""

import statistics
import time
from collections import defaultdict
from itertools import product

from dssd import Engine
from dssd.kernels.layout import chain
from dssd.model.runner import Runner, chunks
from dssd.serving import defaults

ROWS, CONTEXTS, REPEATS = (1, 2, 4, 6, 8, 12, 16), (200, 1000), 21


def main() -> None:
    runner = Runner(Engine.load(defaults.models()[0]).model, max(CONTEXTS))
    start = time.perf_counter()
    for layout in chunks(range(max(CONTEXTS))):
        runner.read(layout)
    print(f"Prefill: {max(CONTEXTS) / (time.perf_counter() - start):.0f} tokens/s\n")

    times = defaultdict(list)
    for _, context, rows in product(range(REPEATS), CONTEXTS, ROWS):
        start = time.perf_counter()
        runner.verify(chain(range(rows), context))
        times[context, rows].append(1000 * (time.perf_counter() - start))
    print("| Rows |", " | ".join(map(str, ROWS)), "|\n" + "|---" * (len(ROWS) + 1) + "|")
    for context in CONTEXTS:
        ms = [statistics.median(times[context, rows]) for rows in ROWS]
        print(f"| {context:,} tokens |", *(f"{each:.1f} ({each / ms[0]:.2f}x) |" for each in ms))


if __name__ == "__main__":
    main()
