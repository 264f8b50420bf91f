"""Each operation as launches of Triton kernels, for a fixed number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from dssd.kernels.cuda import attention, dense, pick, rows
from dssd.kernels.cuda.storage import TiledMatrix
from dssd.kernels.cuda.tuning import Tuning
from dssd.kernels.layout import SLOT, TOKEN, Limits
from dssd.kernels.protocol import Norm
from dssd.kernels.reference import ReferenceCache

PIECE, TILE_ROWS = rows.PIECE.value, dense.ROWS.value
QUERIES = 16  # that share the loads of far keys. More would not fit in the registers.


@dataclass(frozen=True)
class TritonOps:
    layout: Tensor  # the fixed buffer
    rows: int  # with the padding
    limits: Limits
    arrivals: Tensor  # zeros, which the splits of a linear layer count in and leave as zeros
    tuning: Tuning

    def embed(
        self,
        matrix: TiledMatrix,
        column: int = TOKEN,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        self.limits.cap(column, matrix.outputs)
        out, grid = self._new(matrix.inputs), (self.rows, triton.cdiv(matrix.inputs, PIECE))
        shape = matrix.inputs, matrix.steps, matrix.tile.depth
        self._run(dense.embed, grid, matrix.weights, residual, out, column, float(scale), *shape)
        return out

    def linear(self, x: Tensor, matrix: TiledMatrix, residual: Tensor | None = None) -> Tensor:
        norm, after = matrix.norm, matrix.result_norm
        if norm and (norm.centred or norm.bias is not None):  # the product can take in no more
            x, norm = self._normalise(x, norm), None
        grid = triton.cdiv(self.rows, TILE_ROWS), matrix.tiles, matrix.splits
        out, shares = self._new(matrix.outputs), None
        if matrix.splits > 1:
            shares = x.new_empty(*grid, TILE_ROWS, dense.LINE.value)
        tile = matrix.tile
        self._follow(
            dense.linear,
            grid,
            *(x, matrix.weights, norm and norm.weight, matrix.scale, matrix.bias),
            *(None if after else residual, out, shares, self.arrivals, norm and norm.eps),
            *(matrix.inputs, matrix.outputs, matrix.splits, matrix.steps // matrix.splits),
            *(tile.depth, matrix.activation, matrix.gated, tile.thirds),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return self._normalise(out, after, residual) if after else out

    def _normalise(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out = self._new(width := x.shape[1])
        fixed = norm.eps, norm.centred, width, triton.next_power_of_2(width)
        self._follow(
            dense.normalise, (self.rows,), x, norm.weight, norm.bias, residual, out, *fixed
        )
        return out

    def attend(self, qkv: Tensor, cache: ReferenceCache, layer: int) -> Tensor:
        _, sequences, slots, kv_heads, dim = cache.keys.shape
        self.limits.cap_to_cache(sequences, slots)
        heads, share = cache.attention.heads, cache.attention.heads // kv_heads
        queries, out = self._new(heads * dim), self._new(heads * dim)
        lanes = self._new(heads * attention.LANES.value * (dim + 4))
        both = queries, cache.keys[layer], cache.values[layer]
        shape = slots, kv_heads, share, dim, max(16, triton.next_power_of_2(dim))
        tile = max(QUERIES, triton.next_power_of_2(share))
        group = tile // share if sequences == 1 else 1

        grid, window = (self.rows, kv_heads), cache.attention.window(layer)
        norms = *((None, None) if cache.norms is None else cache.norms[layer]), cache.attention.eps
        rotated, scale = cache.rotations[layer].shape[1], cache.attention.score_scale
        rope = cache.rotations[layer] if rotated else None, rotated, scale
        self._follow(attention.rotate, grid, qkv, *rope, *norms, *both, *shape, num_warps=2)
        far = triton.cdiv(self.rows, group), kv_heads, attention.LANES.value
        self._follow(
            attention.attend_far,
            far,
            *both,
            lanes,
            *shape,
            window,
            group,
            tile,
            num_warps=self.tuning.attention_warps,
        )
        self._follow(
            attention.attend_near,
            (*grid, share),
            *both,
            lanes,
            out,
            *shape,
            window,
            num_warps=self.tuning.attention_warps,
        )
        return out

    def store(self, table: Tensor, x: Tensor) -> None:
        self._exchange(x, table, SLOT, store=True)

    def load(self, table: Tensor, column: int = SLOT) -> Tensor:
        self._exchange(out := self._new(table.shape[1]), table, column, store=False)
        return out

    def move(self, cache: ReferenceCache, tables: Sequence[Tensor]) -> list[Tensor]:
        """Within the first sequence, from each row's PREVIOUS slot to its own."""
        both = (each[:, 0].flatten(2) for each in (cache.keys, cache.values))
        for data in (*both, *(table[None] for table in tables)):
            layers, slots, width = data.shape
            self.limits.cap_to_cache(1, slots)
            grid = layers, triton.cdiv(width, PIECE // 8)
            self._run(rows.move, grid, data, data.stride(0), width)
        return []

    def pick(self, logits: Tensor, into: pick.PickBuffers) -> None:
        buffers, sizes = (into.settings, into.seen, into.picks), (logits.shape[1], into.block)
        warps = max(1, into.block // 512)
        self._run(pick.pick, (self.rows,), logits, *buffers, *sizes, num_warps=warps, num_stages=1)

    def _exchange(self, x: Tensor, table: Tensor, column: int, store: bool) -> None:
        slots, width = table.shape
        self.limits.cap(column, slots)
        grid = self.rows, triton.cdiv(width, PIECE)
        self._run(rows.exchange, grid, x, table, width, column, store)

    def _new(self, width: int) -> Tensor:
        return torch.empty(self.rows, width, dtype=torch.float32, device=self.layout.device)

    def _follow(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        """For a kernel that calls `take_turn`."""
        overlap = self.tuning.overlap
        self._run(kernel, grid, *arguments, overlap, launch_pdl=overlap, **options)

    def _run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
        kernel[grid](self.layout, *arguments, **options)
