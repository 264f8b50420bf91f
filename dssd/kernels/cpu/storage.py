"""Matrices and caches in the order that the compiled kernels read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike, NDArray

from dssd.kernels.cpu.attention import BLOCK
from dssd.kernels.cpu.tile import BFLOAT16, FLOAT16, FLOAT32, INT8, KINDS, PANEL, STRIP
from dssd.kernels.protocol import Attention, Floats, Linear

_KINDS = {
    torch.float32: (FLOAT32, torch.int32),
    torch.bfloat16: (BFLOAT16, torch.int16),
    torch.float16: (FLOAT16, torch.int16),
    torch.int8: (INT8, torch.int8),
}


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line. Pages cost nothing until they are touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


class Slabs:
    """Hands out weights from large allocations, which the system can back with huge pages."""

    SIZE = 64 << 20

    def __init__(self) -> None:
        self._free = aligned_zeros((0,), np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            self._free = aligned_zeros((max(size, self.SIZE),), np.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, 64) :]
        return taken


def _in_strips(by_output: torch.Tensor, gated: bool) -> torch.Tensor:
    """[outputs, inputs] -> [groups, parts, inputs, PANEL]: a view, unless it needs padding.

    A gated matrix has two parts, so that each panel of gates lies beside its values.
    """
    parts = by_output.unflatten(0, (2 if gated else 1, -1))
    if missing := -parts.shape[1] % (PANEL if gated else STRIP):
        parts = F.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, PANEL)).permute(1, 0, 3, 2)


class PackedMatrix:
    """A `Linear` with its weights as panels [panels, inputs, PANEL]."""

    def __init__(self, linear: Linear, slabs: Slabs) -> None:
        weight = linear.weight
        if weight.dtype == torch.float16 and FLOAT16 not in KINDS:
            weight = weight.float()  # which is exact
        self.kind, bits = _KINDS[weight.dtype]
        self.gated, self.eps = linear.gated, linear.eps
        self.outputs, self.inputs = len(weight) // (2 if self.gated else 1), weight.shape[1]

        panels = _in_strips(weight.view(bits), self.gated)
        packed = torch.from_numpy(slabs.take(panels.nbytes)).view(bits).view(panels.shape)
        self.panels = packed.copy_(panels).flatten(0, 1).numpy()
        self.scale, self.bias = map(self._per_output, (linear.scale, linear.bias))
        self.norm = None
        if linear.norm is not None:
            self.norm = F.pad(linear.norm.float(), (0, -self.inputs % STRIP)).numpy()

    def _per_output(self, values: torch.Tensor | None) -> Floats | None:
        if values is None:
            return None
        return _in_strips(values.float()[:, None], self.gated).flatten().clone().numpy()


class BlockCache:
    """Keys and values in the order that `attention` describes."""

    def __init__(self, attention: Attention, layers: int, slots: int, sequences: int) -> None:
        self.attention, self.slots, self.sequences = attention, slots, sequences
        self.rotations = attention.rotations(slots).numpy()
        dim = attention.head_dim
        outer = (sequences, round_up(slots, BLOCK) // BLOCK, layers, attention.kv_heads)
        self.data = aligned_zeros((*outer, BLOCK * (dim + round_up(dim, STRIP))))
        self._keys = self.data[..., : BLOCK * dim].reshape(*outer, -1, dim, PANEL)
        self._values = self.data[..., BLOCK * dim :].reshape(*outer, -1, BLOCK, PANEL)

    def move(self, slots: Sequence[int], start: int) -> None:
        for target, source in enumerate(slots, start):
            if target != source:
                for new, old in zip(self._at(target), self._at(source), strict=True):
                    new[...] = old

    def _at(self, slot: int) -> tuple[Floats, Floats]:
        block, inner = divmod(slot, BLOCK)
        keys = self._keys[0, block, :, :, inner // PANEL, :, inner % PANEL]
        return keys, self._values[0, block, :, :, :, inner]
