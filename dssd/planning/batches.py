"""What a pass costs when several requests share it."""

import time

import numpy as np

from dssd.kernels.layout import in_place
from dssd.kernels.protocol import Activations, Ops
from dssd.model.loading import AnyModel

SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
TEXTS = 8  # that the rows are dealt out to. A cache for each row would take gigabytes.
REPEATS, PATIENCE = 5, 0.15  # after that many seconds at one size, no further repeat is begun


def measure_batches(model: AnyModel) -> tuple[tuple[int, float], ...]:
    """Seconds by rows. Every row gets its logits, as when the corpus is written."""
    kernels, cache = model.kernels, model.cache(SIZES[-1] // TEXTS, TEXTS)

    def compute(ops: Ops) -> list[Activations]:
        model.run(ops, cache, {})
        return []  # or a GPU would be timed copying the logits

    program = kernels.compile(compute, SIZES[-1])
    times: dict[int, list[float]] = {rows: [] for rows in SIZES}
    for _ in range(REPEATS):
        for rows in (size for size in reversed(SIZES) if sum(times[size]) < PATIENCE):
            texts, positions = np.divmod(np.arange(rows), max(1, rows // TEXTS))
            start = time.perf_counter()
            program(in_place(0, positions, texts))
            kernels.synchronize()
            times[rows].append(time.perf_counter() - start)
    return tuple((rows, min(seconds)) for rows, seconds in times.items())
