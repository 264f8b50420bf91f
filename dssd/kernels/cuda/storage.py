"""Matrices in the order that the kernels read them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dssd.kernels.cuda import dense
from dssd.kernels.cuda.tuning import Tile
from dssd.kernels.protocol import Linear

WIDTH = dense.WIDTH.value
PROGRAMS = 132  # enough to fill a large GPU. It is fixed, because it decides the bits.
MOST_SPLITS, FEWEST_STEPS = 16, 2


def _in_tiles(by_output: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs], padded to whole tiles. Each gate lies beside its value."""
    if gated:
        by_output = by_output.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    return F.pad(by_output, (0, 0, 0, -len(by_output) % WIDTH))


class TiledMatrix:
    """A `Linear` with its weights as [tiles, steps, WIDTH, depth]: a program reads one stretch."""

    def __init__(self, linear: Linear, device: torch.device, tile: Tile) -> None:
        self.gated, self.activation, self.tile = linear.gated, linear.activation, tile
        self.outputs, self.inputs = len(linear.weight) // (1 + self.gated), linear.weight.shape[1]
        padding = (0, -self.inputs % tile.depth)
        weight = F.pad(_in_tiles(linear.weight.detach().to(device), self.gated), padding)
        tiles = weight.unflatten(1, (-1, tile.depth)).unflatten(0, (-1, WIDTH))
        self.weights = tiles.transpose(1, 2).contiguous()
        self.tiles, self.steps = self.weights.shape[:2]

        most = min(MOST_SPLITS, PROGRAMS // self.tiles, self.steps // FEWEST_STEPS)
        self.splits = max((n for n in range(1, most + 1) if self.steps % n == 0), default=1)
        self.scale, self.bias = (
            part if part is None else _in_tiles(part.to(device).float()[:, None], self.gated)
            for part in (linear.scale, linear.bias)
        )
        self.norm, self.result_norm = (
            norm and norm.map(lambda part: F.pad(part.to(device).float(), padding))
            for norm in (linear.norm, linear.result_norm)
        )

    def index(self, rows: Sequence[int]) -> tuple[Tensor, slice, Tensor]:
        """Of these outputs' weights."""
        places = torch.tensor([divmod(row, WIDTH) for row in rows])
        tiles, lines = places.to(self.weights.device, non_blocking=True).unbind(1)
        return tiles, slice(None), lines
