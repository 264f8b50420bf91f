"""The tuned matrix product, as a module that takes the place of PyTorch's in another's model."""

import threading
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dssd.kernels.cpu import CpuKernels
from dssd.kernels.cpu.launch import launch
from dssd.kernels.cpu.step import LINEAR, STEP
from dssd.kernels.cpu.storage import PackedMatrix, aligned_zeros
from dssd.kernels.cpu.tile import STRIP
from dssd.kernels.layout import COLUMNS, Layout
from dssd.kernels.protocol import Floats, Linear

NARROWEST = 32  # a smaller matrix, such as a router, gains nothing
FEW = 0.02  # of a model's weights
_PACKING = threading.Lock()


@lru_cache(maxsize=8)
def _room(rows: int, threads: int) -> tuple[Layout, NDArray[np.int64], Floats]:
    """A layout of so many rows, and each thread's address in the scratch space, which is last.
    Launches take turns, so all layers share it."""
    scratch = aligned_zeros((threads, rows * STRIP))
    addresses = np.array([own.ctypes.data for own in scratch], np.int64)
    return np.zeros((rows, COLUMNS), np.int32), addresses, scratch


class TunedLinear(nn.Module):
    """It packs its weights at its first call, since a model may hold a layer only to read them."""

    def __init__(self, original: nn.Linear, kernels: CpuKernels) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias
        self.in_features, self.out_features = original.in_features, original.out_features
        self._kernels, self._steps = kernels, np.zeros(1, STEP)
        self._matrix: PackedMatrix | None = None

    def forward(self, x: Tensor) -> Tensor:
        with _PACKING:
            matrix = self._matrix or self._pack(x.dtype)
        if x.shape[-1] != matrix.inputs:
            raise ValueError(f"a {matrix.outputs} x {matrix.inputs} matrix does not fit its input")
        given, rows = np.ascontiguousarray(x.float().numpy()), x.numel() // matrix.inputs
        out = np.empty((*given.shape[:-1], STRIP * len(matrix.strips)), np.float32)
        steps = self._steps.copy()  # since another thread may be answering too
        steps["x"], steps["out"] = given.ctypes.data, out.ctypes.data
        room = _room(rows, self._kernels.threads_now())  # which must outlast the launch
        launch(steps, *room[:2])
        return torch.from_numpy(np.ascontiguousarray(out[..., : matrix.outputs])).to(x.dtype)

    def _pack(self, dtype: torch.dtype) -> PackedMatrix:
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
        gone = torch.tensor(torch.nan, dtype=dtype).expand_as(self.weight)
        self.weight = nn.Parameter(gone, requires_grad=False)
        return matrix


def tune_linear_layers(model: nn.Module, kernels: CpuKernels) -> None:
    """A subclass may compute something else, so it stays."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear and min(module.weight.shape) >= NARROWEST:
            model.set_submodule(name, TunedLinear(module, kernels))


def widen_activations(model: nn.Module) -> bool:
    """Make them float32, which is faster on a CPU and rounds less, while the large weights keep
    their type. Returns False where PyTorch still multiplies many of those, as it does experts'."""
    rest = [each for each in model.modules() if not isinstance(each, TunedLinear | nn.Embedding)]
    tensors = [t for each in rest for t in (*each.parameters(False), *each.buffers(False))]
    if sum(map(torch.numel, tensors)) > FEW * sum(map(torch.numel, model.parameters())):
        return False
    for tensor in filter(torch.is_floating_point, tensors):
        tensor.data = tensor.data.float()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _, __, rows: rows.float())
    return True
