"""A computation as CUDA graphs of a few sizes, all captured when the program is made."""

import gc
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dssd.errors import InputError
from dssd.kernels.cuda.ops import TILE_ROWS, TritonOps
from dssd.kernels.cuda.pick import PickBuffers
from dssd.kernels.cuda.storage import PROGRAMS
from dssd.kernels.cuda.tuning import Tuning
from dssd.kernels.layout import COLUMNS, Layout, Limits
from dssd.kernels.protocol import Floats, Picker
from dssd.kernels.reference import histories
from dssd.sampling import NOT_FINITE, Sampler

GRAPH_ROWS = (1, 8, 32, 64)  # a pass is padded to the next of these, or to its program's most
_CAPTURING = threading.Lock()  # PyTorch captures one graph at a time

Replay = Callable[[], Sequence[Tensor]]


class Gpu:
    """A device, with a count of the times that the host has waited for it.

    With TRITON_INTERPRET=1 the device may be the CPU, where a replay runs the launches again.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.real, self.round_trips, self.captures = (
            device,
            device.type == "cuda",
            0,
            0,
        )
        self.selected = lambda: torch.cuda.device(device if self.real else -1)

    def wait(self) -> None:
        self.round_trips += 1
        if self.real:
            torch.cuda.current_stream(self.device).synchronize()

    def fetch(self, tensors: Sequence[Tensor]) -> list[Any]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if copies:
            self.wait()
        return [copy.numpy() for copy in copies]

    def capture(self, runs: Sequence[Replay]) -> list[Replay]:
        """The graphs share their memory, so results last only until the next replay of any."""
        self.captures += len(runs)
        with self.selected(), _CAPTURING:
            runs[0]()  # which compiles the kernels, for all sizes
            if not self.real:
                return list(runs)
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            collecting = gc.isenabled()
            gc.disable()  # freeing an old graph would spoil the capture
            try:
                return [_record(run, pool, stream) for run in runs]
            finally:
                if collecting:
                    gc.enable()


def _record(run: Replay, pool: Any, stream: torch.cuda.Stream) -> Replay:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
        results = run()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def _checked(picks: list[int], row: int) -> int:
    if picks[row] < 0:
        raise InputError(NOT_FINITE)
    return picks[row]


class GraphProgram:
    def __init__(
        self,
        compute: Callable[[TritonOps], Sequence[Tensor]],
        max_rows: int,
        gpu: Gpu,
        tuning: Tuning,
    ) -> None:
        self._gpu, self._compute = gpu, compute  # which keeps alive what the graphs point to
        self._staged = np.full((max_rows + TILE_ROWS, COLUMNS), -1, np.int32)  # tiles overhang
        layout = torch.tensor(self._staged, device=gpu.device)
        arrivals = layout.new_zeros(len(layout) // TILE_ROWS * PROGRAMS)
        self._ops = ops = TritonOps(layout, max_rows, Limits(max_rows), arrivals, tuning)
        self._sizes = sizes = [*(rows for rows in GRAPH_ROWS if rows < max_rows), max_rows]

        def sized(rows: int) -> Replay:
            return lambda: compute(replace(ops, rows=rows))

        self._replays = gpu.capture([sized(rows) for rows in sizes])

    def __call__(self, layout: Layout) -> list[Floats]:
        with self._gpu.selected():
            return self._gpu.fetch([result[: len(layout)] for result in self._run(layout)])

    def picker(self, vocabulary: int) -> Picker:
        buffers = PickBuffers(self._ops.rows, vocabulary, self._gpu.device)

        def picks(
            layout: Layout,
            sampler: Sampler,
            text: Sequence[int],
            look: Callable[[Tensor], None] | None = None,
        ) -> Callable[[int], int]:
            with self._gpu.selected():
                buffers.fill(layout, sampler, text)
                (logits,) = self._run(layout)
                if look:
                    look(logits[: len(layout)])
                if sampler.follows_the_answer:  # so only the rows that are reached are fetched
                    return partial(self._pick_on_host, logits, sampler, histories(layout, text))
                # The graph is still running, so this launch takes no time of its own.
                replace(self._ops, rows=len(layout)).pick(logits, buffers)
                (tokens,) = self._gpu.fetch([buffers.picks[: len(layout)]])
            return partial(_checked, tokens.tolist())

        with self._gpu.selected():  # compile it now
            blank = torch.zeros(1, vocabulary, device=self._gpu.device)
            buffers.fill(self._staged[:0], Sampler(), ())
            replace(self._ops, rows=1).pick(blank, buffers)
        return picks

    def _pick_on_host(
        self, logits: Tensor, sampler: Sampler, history: Callable[[int], list[int]], row: int
    ) -> int:
        with self._gpu.selected():
            return sampler.pick(self._gpu.fetch([logits[row]])[0], history(row))

    def _run(self, layout: Layout) -> Sequence[Tensor]:
        self._ops.limits.check(layout)
        self._staged[: len(layout)], self._staged[len(layout) :] = layout, -1
        # CUDA stages pageable memory before it returns, so the array is free again at once.
        self._ops.layout.copy_(torch.from_numpy(self._staged), non_blocking=True)
        return self._replays[np.searchsorted(self._sizes, len(layout))]()
