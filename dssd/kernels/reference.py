"""Plain PyTorch kernels: the oracle for tests, the path for training, and for any device.

They are differentiable. Their sums depend on the number of rows, so passes of different shapes
agree within rounding, not bitwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from dssd.kernels.layout import PATH, POSITION, PREFIX, SEQUENCE, SLOT, TOKEN, Layout, path_of
from dssd.kernels.memory import Memory, host_memory
from dssd.kernels.protocol import (
    Activation,
    Attention,
    Floats,
    Linear,
    Mover,
    Norm,
    Ops,
    Picker,
    Program,
)
from dssd.sampling import Sampler


@dataclass(frozen=True)
class ReferenceCache:
    attention: Attention
    rotations: list[Tensor]  # by layer: [slots, rotated dimensions]
    keys: Tensor  # [layers, sequences, slots, kv_heads, head_dim]
    values: Tensor
    norms: Tensor | None  # the attention's, on the device

    def by_slot(self) -> list[Tensor]:
        """Views of the first sequence, with the slots first."""
        return [each[:, 0].transpose(0, 1) for each in (self.keys, self.values)]


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def normalise(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centred:
        x = x - x.mean(dim=-1, keepdim=True)
    x = F.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.eps)
    return x if norm.bias is None else x + norm.bias


class ReferenceOps:
    """Computes each operation at once, for one layout."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self._batch = layout, cache(partial(as_batch, layout, device))
        self._rows = torch.from_numpy(layout).to(device, torch.int64)

    def embed(
        self,
        matrix: Linear,
        column: int = TOKEN,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        x = matrix.weight[self._rows[:, column]].float() * scale
        return x if residual is None else x + residual

    def linear(self, x: Tensor, matrix: Linear, residual: Tensor | None = None) -> Tensor:
        x = F.linear(normalise(x, matrix.norm), matrix.weight.float())
        if matrix.scale is not None:
            x = x * matrix.scale
        if matrix.bias is not None:
            x = x + matrix.bias
        x, *up = x.chunk(1 + matrix.gated, dim=-1)
        if matrix.activation:
            x = ACTIVATIONS[matrix.activation](x)
        x = normalise(x * up[0] if up else x, matrix.result_norm)
        return x if residual is None else x + residual

    def attend(self, qkv: Tensor, cache: ReferenceCache, layer: int) -> Tensor:
        shape, rows = cache.attention, self._rows
        heads = qkv.unflatten(1, (-1, shape.head_dim))
        cos, sin = cache.rotations[layer][rows[:, POSITION], None].tensor_split(2, dim=-1)
        turned = heads[:, : -shape.kv_heads]
        if cache.norms is not None:
            norms = cache.norms[layer, [0] * shape.heads + [1] * shape.kv_heads]
            turned = F.rms_norm(turned, (shape.head_dim,), eps=shape.eps) * norms
        low, high, rest = turned.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
        cache.keys[layer, rows[:, SEQUENCE], rows[:, SLOT]] = rotated[:, shape.heads :]
        cache.values[layer, rows[:, SEQUENCE], rows[:, SLOT]] = heads[:, -shape.kv_heads :]

        place, visible = self._batch(shape.window(layer))
        sequences, height, slots = visible.shape
        queries = qkv.new_zeros(sequences, height, shape.heads, shape.head_dim)
        queries[rows[:, SEQUENCE], place] = rotated[:, : shape.heads]
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2),
            cache.keys[layer, :sequences, :slots].transpose(1, 2),
            cache.values[layer, :sequences, :slots].transpose(1, 2),
            attn_mask=visible[:, None],
            scale=shape.score_scale,
            enable_gqa=True,
        )
        return mixed.transpose(1, 2)[rows[:, SEQUENCE], place].flatten(1)

    def store(self, table: Tensor, x: Tensor) -> None:
        table[self._rows[:, SLOT]] = x

    def load(self, table: Tensor, column: int = SLOT) -> Tensor:
        return table[self._rows[:, column]]


def as_batch(layout: Layout, device: torch.device, windows: ArrayLike) -> tuple[Tensor, Tensor]:
    """Each row's place in its sequence, and the mask [sequences, places, slots]. `windows` is the
    most keys that a row sees, for all rows or for each."""
    _, first, inverse = np.unique(layout[:, SEQUENCE], return_index=True, return_inverse=True)
    places = np.arange(len(layout)) - first[inverse]
    slots = max(layout[:, PREFIX].max(), layout[:, PATH:].max() + 1)
    visible = np.zeros((layout[:, SEQUENCE].max() + 1, places.max() + 1, slots), bool)
    visible[:, :, 0] = True  # padding must see something
    for row, place, window in zip(
        layout, places, np.broadcast_to(windows, len(layout)), strict=True
    ):
        seen = visible[row[SEQUENCE], place]
        seen[0] = False
        seen[max(0, row[POSITION] + 1 - window) : row[PREFIX]] = True
        seen[path_of(row)[-window:]] = True
    return torch.from_numpy(places).to(device), torch.from_numpy(visible).to(device)


def histories(tree: Layout, text: Sequence[int]) -> Callable[[int], list[int]]:
    """By row: the text, up to and with that row's token."""

    def history(row: int) -> list[int]:
        line = tree[row].tolist()
        above = (tree.item(slot - tree.item(0, SLOT), TOKEN) for slot in path_of(line))
        return [*text[: line[PREFIX]], *above]

    return history


def pick_on_host(program: Program, vocabulary: int) -> Picker:
    """Only the rows that the walk down the tree reaches are looked at."""

    def run(
        layout: Layout,
        sampler: Sampler,
        text: Sequence[int],
        look: Callable[[Tensor], None] | None = None,
    ) -> Callable[[int], int]:
        (logits,), history = program(layout), histories(layout, text)
        if look:
            look(torch.from_numpy(logits))
        return lambda row: sampler.pick(logits[row], history(row))

    return run


class TorchMemory:
    """Caches and tables as plain tensors."""

    device: torch.device

    def memory(self) -> Memory:
        if self.device.type != "cuda":
            return host_memory()
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.device))
        reachable = min(allowed, free + torch.cuda.memory_reserved(self.device))
        return Memory(allowed, reachable - torch.cuda.memory_allocated(self.device))

    def cache(
        self, attention: Attention, layers: int, slots: int, sequences: int = 1
    ) -> ReferenceCache:
        shape = (layers, sequences, slots, attention.kv_heads, attention.head_dim)
        keys, values = (torch.zeros(shape, device=self.device) for _ in range(2))
        rotations = attention.rotations(layers, slots, self.device)
        norms = None if attention.norms is None else attention.norms.to(self.device)
        return ReferenceCache(attention, rotations, keys, values, norms)

    def table(self, slots: int, width: int) -> Tensor:
        return torch.zeros(slots, width, device=self.device)

    def fill(self, table: Tensor, states: Floats) -> None:
        table[: len(states)] = torch.from_numpy(states)


class ReferenceKernels(TorchMemory):
    name = "PyTorch reference"
    tree_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    picker = staticmethod(pick_on_host)
    expands_to: torch.dtype | None = torch.float32

    def __init__(self, device: torch.device, notice: str | None = None) -> None:
        self.device, self.notice = device, notice

    def matrix(self, linear: Linear) -> Linear:
        return linear.expanded().map(lambda part: part.to(self.device, copy=True))

    def copy_rows(
        self, target: Linear, places: Sequence[int], source: Linear, rows: Sequence[int]
    ) -> None:
        target.weight[list(places)] = source.weight[list(rows)]

    def mover(self, cache: Any, tables: Sequence[Tensor]) -> Mover:
        def move(slots: Sequence[int], start: int) -> None:
            for each in (*cache.by_slot(), *tables):
                each[start : start + len(slots)] = each[list(slots)]

        return move

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def compile(self, compute: Callable[[Ops], Sequence[Tensor]], max_rows: int) -> Program:
        @torch.no_grad()
        def run(layout: Layout) -> list[Floats]:
            return [x.cpu().numpy() for x in compute(ReferenceOps(layout, self.device))]

        return run
