"""The seam between the model, which does no arithmetic, and the kernels, which do all of it.

A computation is a function of `Ops`. `Kernels.compile` turns it into a program, which is called
with one layout per pass. The function may be run once and recorded (as a CUDA graph is), so it
must not look at values: everything that changes between passes is in the layout, a cache or a
table.

Matrices, caches, tables and activations are opaque: only the kernels that made one can use it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from dssd.kernels.layout import SLOT, TOKEN, Layout
from dssd.kernels.memory import Memory
from dssd.sampling import Sampler

type Weight = Any  # a tensor, `Blocks` or `Stacked`
type Matrix = Any
type Cache = Any
type Table = Any
type Activations = Any
Floats = NDArray[np.float32]
# Its results are float32 [rows, width] on the host, valid until the program's next call.
Program = Callable[[Layout], list[Floats]]
# Packs these ascending slots of the first sequence together, from the given slot on.
Mover = Callable[[Sequence[int], int], None]


type Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """`x / rms(x) * weight + bias`. A LayerNorm is `centred`: it takes the mean from x first."""

    weight: torch.Tensor
    eps: float = 1e-5
    bias: torch.Tensor | None = None
    centred: bool = False

    def map(self, convert: Callable[[torch.Tensor], Any]) -> "Norm":
        bias = None if self.bias is None else convert(self.bias)
        return replace(self, weight=convert(self.weight), bias=bias)


@dataclass(frozen=True)
class Linear:
    """`result_norm(activation(norm(x) @ weight.T * scale + bias))`, with each absent part left out.
    Kernels fuse what they can, and run the rest as steps of their own."""

    weight: Weight  # [outputs, inputs]. A tensor is bfloat16, float16, float32 or int8.
    bias: torch.Tensor | None = None  # [outputs]
    scale: torch.Tensor | None = None  # [outputs]
    norm: Norm | None = None
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    result_norm: Norm | None = None
    looked_up: bool = False  # `embed` or `copy_rows` may read or write single rows of it

    def quantized(self) -> "Linear":
        """The same in int8, for drafters only: their rounding cannot change the text."""
        if not isinstance(self.weight, torch.Tensor):  # it is as small already
            return self
        weight = self.weight.detach().to(torch.float32, copy=True)
        step = torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)).clamp_min(1e-12) / 127
        scale = step if self.scale is None else step * self.scale
        return replace(self, weight=weight.div_(step[:, None]).round_().char(), scale=scale)

    def expanded(self, dtype: torch.dtype = torch.float32) -> "Linear":
        """With a tensor as its weight, for kernels that have no integer blocks."""
        if isinstance(self.weight, torch.Tensor):
            return self
        return replace(self, weight=self.weight.float().to(dtype))

    def map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Linear":
        """With each of its tensors converted."""
        parts: dict[str, Any] = {
            name: part.map(convert) if isinstance(part, Norm) else convert(part)
            for name, part in vars(self).items()
            if isinstance(part, torch.Tensor | Norm)
        }
        return replace(self, **parts)


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary positions, on as many of a head's first dimensions as it has frequencies for."""

    frequencies: torch.Tensor  # [dimensions / 2], in radians per position
    amplitude: float = 1.0

    @staticmethod
    def usual(dimensions: int, theta: float) -> "Rope":
        return Rope(1 / theta ** (torch.arange(0, dimensions, 2) / dimensions))

    def rotations(self, positions: int) -> torch.Tensor:
        """[positions, dimensions]: the cosines, then the sines."""
        angles = torch.arange(positions, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


NO_ROPE = Rope(torch.zeros(0))


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, in all of a model's layers."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope = NO_ROPE
    other_ropes: Mapping[int, Rope] = field(default_factory=dict)  # by layer
    windows: Mapping[int, int] = field(default_factory=dict)  # by layer: the most keys a row sees
    scale: float | None = None  # of the scores, if it is not the usual one
    # float32 [layers, 2, head_dim]: an RMS norm for each query and key, before it is rotated
    norms: torch.Tensor | None = None
    eps: float = 1e-6
    half_cache: bool = False  # keys and values may be kept as float16

    @property
    def bytes_per_slot(self) -> int:
        """Of one layer's key and value."""
        return 2 * self.kv_heads * self.head_dim * 4

    @property
    def score_scale(self) -> float:
        return float(self.head_dim**-0.5) if self.scale is None else self.scale

    def window(self, layer: int) -> int:
        return self.windows.get(layer, 2**30)

    def rotations(self, layers: int, positions: int, device: Any = "cpu") -> list[torch.Tensor]:
        """By layer. Those with the same RoPE share a table."""
        ropes = [self.other_ropes.get(layer, self.rope) for layer in range(layers)]
        tables = {rope: rope.rotations(positions).to(device) for rope in set(ropes)}
        return [tables[rope] for rope in ropes]


class Picker(Protocol):
    def __call__(
        self,
        layout: Layout,
        sampler: Sampler,
        text: Sequence[int],
        look: Callable[[torch.Tensor], None] | None = None,
    ) -> Callable[[int], int]:
        """Run a tree after a text, and give the model's pick by row. The tree's slots are
        consecutive. `look` is shown the logits [rows, vocabulary] first, on their device."""


class Ops(Protocol):
    """The operations of one pass. Activations are float32 [rows, width]."""

    def embed(
        self,
        matrix: Matrix,
        column: int = TOKEN,
        scale: float = 1.0,
        residual: Activations | None = None,
    ) -> Activations:
        """The matrix's rows that this column of the layout names, times `scale`, and `residual`."""

    def linear(
        self, x: Activations, matrix: Matrix, residual: Activations | None = None
    ) -> Activations:
        """Apply a `Linear`, then add `residual`."""

    def attend(self, qkv: Activations, cache: Cache, layer: int) -> Activations:
        """Rotate queries and keys, cache keys and values, and attend as the layout allows."""

    def store(self, table: Table, x: Activations) -> None:
        """Keep each row at its slot, for a later pass."""

    def load(self, table: Table, column: int = SLOT) -> Activations:
        """What was kept at the slots that this column of the layout names."""


class Kernels(Protocol):
    """Owns the memory of one device, and runs programs on it."""

    name: str
    device: torch.device
    notice: str | None  # why these kernels stand in for better ones
    expands_to: torch.dtype | None  # what quantised weights become, unless they stay as they are
    tree_sizes: tuple[int, ...]  # the numbers of rows whose cost is worth measuring

    def memory(self) -> Memory:
        """What this process may have of the device's, and how much of that is free."""

    def matrix(self, linear: Linear) -> Matrix:
        """Take a copy, in the weight's own type and whatever order suits the device."""

    def copy_rows(
        self, target: Matrix, places: Sequence[int], source: Matrix, rows: Sequence[int]
    ) -> None:
        """Overwrite the target's weights at `places` with these rows of the source's."""

    def cache(self, attention: Attention, layers: int, slots: int, sequences: int = 1) -> Cache:
        """Room for keys and values. It rolls back by being overwritten."""

    def table(self, slots: int, width: int) -> Table:
        """Room for one state per slot."""

    def fill(self, table: Table, states: Floats) -> None:
        """Overwrite the table's first slots."""

    def mover(self, cache: Cache, tables: Sequence[Table]) -> Mover: ...

    def compile(self, compute: Callable[[Ops], Sequence[Activations]], max_rows: int) -> Program:
        """A program that runs `compute` on up to `max_rows` rows."""

    def picker(self, program: Any, vocabulary: int, /) -> Picker:
        """For a program of these kernels whose one result is logits."""

    def synchronize(self) -> None:
        """Wait for all work so far. A program without results may return before it has run."""
