"""Matrices and caches in the order that the compiled kernels read them."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike, NDArray

from dssd.kernels.blocks import BlockFormat, Blocks, Stacked
from dssd.kernels.cpu import block_tile
from dssd.kernels.cpu.attention import BLOCK
from dssd.kernels.cpu.compact import Compact, compact
from dssd.kernels.cpu.simd import LANES
from dssd.kernels.cpu.tile import BFLOAT16, COMPACT, FLOAT16, FLOAT32, KINDS, PANEL, STRIP
from dssd.kernels.protocol import Attention, Floats, Linear, Weight

Indices = NDArray[np.int64]

_FLOAT_KINDS = {
    torch.float32: (FLOAT32, torch.int32),
    torch.bfloat16: (BFLOAT16, torch.int16),
    torch.float16: (FLOAT16, torch.int16),
}
HAS_FLOAT16 = FLOAT16 in KINDS
CHUNK_STRIPS = 64  # that are packed at a time, so that the temporaries stay in the cache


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


def _outputs_by_strip(outputs: int, gated: bool) -> Indices:
    """[strips, STRIP]: which output lies at each place, or -1."""
    return _in_strips(torch.arange(1, outputs + 1)[:, None], gated).reshape(-1, STRIP).numpy() - 1


def _addresses(by_strip: NDArray[Any]) -> Indices:
    return by_strip.ctypes.data + by_strip.strides[0] * np.arange(len(by_strip))


class FloatStrips:
    """Weights that a tile widens to float32, as panels [panels, inputs, PANEL]."""

    rounds_input = False

    def __init__(self, weight: torch.Tensor, gated: bool, slabs: Slabs) -> None:
        if weight.dtype == torch.float16 and not HAS_FLOAT16:
            weight = weight.float()  # which is exact
        self.kind, bits = _FLOAT_KINDS[weight.dtype]
        panels = _in_strips(weight.view(bits), gated)
        packed = torch.from_numpy(slabs.take(panels.nbytes)).view(bits).view(panels.shape)
        self._panels = packed.copy_(panels).flatten(0, 1).numpy()
        self.addresses, self._dtype = _addresses(self._panels[::2]), weight.dtype

    def rows(self, strip: int) -> torch.Tensor:
        """float32 [STRIP, inputs]."""
        panels = torch.from_numpy(self._panels[2 * strip : 2 * strip + 2]).view(self._dtype)
        return panels.mT.flatten(0, 1).float()

    def copy_rows(self, places: Indices, source: Any, rows: Indices) -> None:
        self._panels[places // PANEL, :, places % PANEL] = source._panels[
            rows // PANEL, :, rows % PANEL
        ]


class CompactStrips:
    """Each is two panels, the outputs' scales, the number of its terms as an int32, and those."""

    kind, rounds_input = COMPACT, False

    def __init__(self, weight: Compact, gated: bool, slabs: Slabs) -> None:
        outputs = _outputs_by_strip(len(weight.words), gated)
        places = np.argsort(outputs, axis=None)[-len(weight.words) :][weight.terms["output"]]
        order = np.argsort(places, kind="stable")
        terms = weight.terms[order]
        terms["output"] = places[order] % STRIP
        ends = np.searchsorted(places[order], STRIP * np.arange(1, len(outputs)))
        panels = _in_strips(torch.from_numpy(weight.words.view(np.int16)), gated)
        panels = panels.unflatten(0, (len(outputs), -1))
        scales, self._data = np.append(weight.scales, np.float32(0))[outputs], []
        for own, scale, listed in zip(panels, scales, np.split(terms, ends), strict=True):
            after = np.frombuffer(
                b"".join((scale, np.array([len(listed)], np.int32), listed)), np.uint8
            )
            self._data.append(strip := slabs.take(own.nbytes + len(after)))
            torch.from_numpy(strip[: own.nbytes].view(np.int16)).view(own.shape).copy_(own)
            strip[own.nbytes :] = after
        self.addresses = np.array([strip.ctypes.data for strip in self._data])


class BlockStrips:
    """Integer blocks [strips, blocks], as `block_tile` describes them."""

    rounds_input = True

    def __init__(self, weight: Blocks, gated: bool, slabs: Slabs) -> None:
        self.kind, block = block_tile.KINDS[weight.format], block_tile.block_type(weight.format)
        outputs = _outputs_by_strip(len(weight), gated)
        shape = len(outputs), weight.shape[1] // block_tile.BLOCK
        self.data = slabs.take(math.prod(shape) * block.itemsize).view(block).reshape(shape)
        for at in range(0, len(outputs), CHUNK_STRIPS):
            chunk = slice(at, at + CHUNK_STRIPS)
            block_tile.pack(weight, outputs[chunk].ravel(), self.data[chunk])
        self.addresses = _addresses(self.data)

    def copy_rows(self, places: Indices, source: Any, rows: Indices) -> None:
        def index(at: Indices) -> tuple[Any, ...]:
            return at // STRIP, slice(None), slice(None), at % STRIP // LANES, at % LANES

        for field in ("factors", "lines"):
            self.data[field][index(places)] = source.data[field][index(rows)]


def _parts(linear: Linear) -> Sequence[Any]:
    """Each is packed by itself, so a strip cannot reach across two."""
    weight = linear.weight
    parts = weight.parts if isinstance(weight, Stacked) else [weight]
    apart = not any(len(part) % STRIP for part in parts[:-1]) and not (linear.gated and parts[1:])
    return parts if apart and HAS_FLOAT16 else [linear.expanded().weight]


def _strips(weight: Weight, linear: Linear, slabs: Slabs) -> Any:
    if isinstance(weight, Blocks):
        return BlockStrips(weight, linear.gated, slabs)
    if weight.dtype == torch.int8:  # a drafter's, whose input may be rounded too
        blocks, rest = divmod(weight.shape[1], block_tile.BLOCK)
        if rest or not HAS_FLOAT16:
            return FloatStrips(weight.bfloat16(), linear.gated, slabs)
        ones, values = np.ones((len(weight), blocks), np.float16), weight.view(torch.uint8) ^ 0x80
        return BlockStrips(Blocks(BlockFormat(8), values.numpy(), ones), linear.gated, slabs)
    may_shrink = weight.dtype == torch.bfloat16 and COMPACT in KINDS and not linear.looked_up
    if may_shrink and (smaller := compact(weight.contiguous().view(torch.uint16).numpy())):
        return CompactStrips(smaller, linear.gated, slabs)
    return FloatStrips(weight, linear.gated, slabs)


class PackedMatrix:
    """A `Linear` with its weights in strips of outputs. Each strip has its own kind of weight."""

    def __init__(self, linear: Linear, slabs: Slabs) -> None:
        self.gated, self.activation = linear.gated, linear.activation
        self.outputs, self.inputs = len(linear.weight) // (1 + self.gated), linear.weight.shape[1]
        self.parts = [_strips(part, linear, slabs) for part in _parts(linear)]
        self.rounds_input = any(part.rounds_input for part in self.parts)
        # Each strip's address and kind.
        self.strips = np.array([(at, part.kind) for part in self.parts for at in part.addresses])
        self.scale, self.bias = map(self._per_output, (linear.scale, linear.bias))
        self.norm, self.result_norm = (
            norm and norm.map(lambda part: F.pad(part.float(), (0, -len(part) % STRIP)).numpy())
            for norm in (linear.norm, linear.result_norm)
        )

    def selection(self) -> "PackedMatrix":
        """The same without its norm, and with a list of strips that is free to be rewritten."""
        other = copy.copy(self)
        other.norm, other.strips, other.outputs = None, self.strips.copy(), STRIP * len(self.strips)
        return other

    def _per_output(self, values: torch.Tensor | None) -> Floats | None:
        if values is None:
            return None
        return _in_strips(values.float()[:, None], self.gated).flatten().clone().numpy()


class BlockCache:
    """Keys and values in the order that `attention` describes."""

    def __init__(self, attention: Attention, layers: int, slots: int, sequences: int) -> None:
        self.attention, self.slots, self.sequences = attention, slots, sequences
        self.rotations = [table.numpy() for table in attention.rotations(layers, slots)]
        dim = attention.head_dim
        outer = (sequences, round_up(slots, BLOCK) // BLOCK, layers, attention.kv_heads)
        half = attention.half_cache and HAS_FLOAT16
        self.kind, dtype = (FLOAT16, np.float16) if half else (FLOAT32, np.float32)
        self.data = aligned_zeros((*outer, BLOCK * (dim + round_up(dim, STRIP))), dtype)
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
