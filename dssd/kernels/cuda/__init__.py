"""Triton kernels in CUDA graphs. A row's result is the same bits in a pass of any shape."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dssd.kernels.cuda.program import Gpu, GraphProgram
from dssd.kernels.cuda.storage import TiledMatrix
from dssd.kernels.cuda.tuning import INTERPRETED, tuning_for
from dssd.kernels.layout import MAX_PATH, PREVIOUS, chain
from dssd.kernels.protocol import Linear, Mover
from dssd.kernels.reference import ReferenceCache, TorchMemory


class CudaKernels(TorchMemory):
    tree_sizes: tuple[int, ...] = (1, 4, 8, 16, 24, 32, 48, 64)
    notice: str | None = None
    expands_to: torch.dtype | None = torch.float16
    picker = staticmethod(GraphProgram.picker)

    def __init__(self, device: torch.device) -> None:
        self.device, self.gpu = device, Gpu(device)
        if self.gpu.real:
            self.name = f"Triton, {torch.cuda.get_device_name(device)}"
            self.tuning = tuning_for(torch.cuda.get_device_capability(device))
        else:
            self.name, self.tuning = "Triton, interpreted", INTERPRETED

    def matrix(self, linear: Linear) -> TiledMatrix:
        linear = linear.expanded(torch.float16)
        return TiledMatrix(linear, self.device, self.tuning.tile(linear.weight.dtype))

    def copy_rows(
        self, target: TiledMatrix, places: Sequence[int], source: TiledMatrix, rows: Sequence[int]
    ) -> None:
        target.weights[target.index(places)] = source.weights[source.index(rows)]

    def compile(self, compute: Callable[[Any], Sequence[Tensor]], max_rows: int) -> GraphProgram:
        return GraphProgram(compute, max_rows, self.gpu, self.tuning)

    def mover(self, cache: ReferenceCache, tables: Sequence[Tensor]) -> Mover:
        program = self.compile(lambda ops: ops.move(cache, tables), MAX_PATH)

        def move(slots: Sequence[int], start: int) -> None:
            layout = chain([0] * len(slots), start)
            layout[:, PREVIOUS] = slots
            program(layout)

        return move

    def synchronize(self) -> None:
        self.gpu.wait()
