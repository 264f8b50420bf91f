"""The tuned matrix product, as a module that takes the place of PyTorch's in another's model."""

import numpy as np
import torch
from torch import Tensor, nn

from dssd.kernels.cpu import CpuKernels
from dssd.kernels.cpu.launch import launch
from dssd.kernels.cpu.step import LINEAR, STEP
from dssd.kernels.cpu.storage import PackedMatrix
from dssd.kernels.cpu.tile import STRIP
from dssd.kernels.layout import COLUMNS
from dssd.kernels.protocol import Linear


class TunedLinear(nn.Module):
    """It packs its weights at its first call, since a model may hold a layer only to read them."""

    def __init__(self, original: nn.Linear, kernels: CpuKernels) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.in_features, self.out_features = original.in_features, original.out_features
        self._kernels, self._steps = kernels, np.zeros(1, STEP)
        self._matrix: PackedMatrix | None = None

    def forward(self, x: Tensor) -> Tensor:
        matrix = self._matrix or self._pack()
        if x.shape[-1] != matrix.inputs:
            raise ValueError(f"a {matrix.outputs} x {matrix.inputs} matrix does not fit its input")
        given, rows = x.float().contiguous(), x.numel() // matrix.inputs
        out = given.new_empty(*x.shape[:-1], STRIP * len(matrix.strips))
        scratch = given.new_empty(self._kernels.threads_now(), rows * STRIP)
        self._steps["x"], self._steps["out"] = given.data_ptr(), out.data_ptr()
        addresses = scratch.data_ptr() + 4 * rows * STRIP * np.arange(len(scratch))
        launch(self._steps, np.zeros((rows, COLUMNS), np.int32), addresses)
        if matrix.outputs % STRIP:
            out = out[..., : matrix.outputs].contiguous()
        return out.to(x.dtype)

    def _pack(self) -> PackedMatrix:
        self._matrix = matrix = self._kernels.matrix(Linear(self.weight.data, self.bias))
        fields = {
            "op": LINEAR,
            "width": matrix.inputs,
            "x_stride": 4 * matrix.inputs,
            "out_stride": 4 * STRIP * len(matrix.strips),
            "data": matrix.strips.ctypes.data,
            "strips": len(matrix.strips),
            "bias": 0 if matrix.bias is None else matrix.bias.ctypes.data,
        }
        for name, value in fields.items():
            self._steps[name] = value
        # Models ask for its shape and type. One that also used its values would get no answer.
        gone = self.weight.new_full((), torch.nan).expand_as(self.weight)
        self.weight = nn.Parameter(gone, requires_grad=False)
        return matrix


def tune_linear_layers(model: nn.Module, kernels: CpuKernels) -> None:
    """Those that fill a strip. A subclass may compute something else, so it stays."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and min(module.weight.shape) >= STRIP:
            model.set_submodule(name, TunedLinear(module, kernels))
