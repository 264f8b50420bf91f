"""Quantised weights, in the one form that every integer format is read into.

Each output's weights are cut into groups of 32 or 16 inputs. A group has a scale and small unsigned
integers, and either a minimum of its own or a fixed zero point:

    weight = scale * (value - zero) - minimum

Q4_0's group with the scale 0.5 and the values 8, 15, 0 stands for the weights 0, 3.5, -4.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

BLOCK = 32  # inputs. Activations are rounded in blocks of this size too.


class BlockFormat(NamedTuple):
    bits: int  # 4, 5, 6 or 8
    group: int = BLOCK  # inputs that share a scale
    minimum: bool = False  # whether groups have one. If not, zero is the middle of the range.

    @property
    def zero(self) -> int:
        return 0 if self.minimum else 1 << self.bits - 1

    @property
    def bits_per_weight(self) -> float:
        return self.bits + 16 * (1 + self.minimum) / self.group


@dataclass(frozen=True)
class Blocks:
    format: BlockFormat
    values: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float16]  # [outputs, groups]
    minimums: NDArray[np.float16] | None = None  # the same

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, outputs: Any) -> "Blocks":
        rows = outputs if isinstance(outputs, slice) else np.asarray(outputs)
        minimums = None if self.minimums is None else self.minimums[rows]
        return Blocks(self.format, self.values[rows], self.scales[rows], minimums)

    def float(self) -> torch.Tensor:
        weights = torch.from_numpy(self.values).float().unflatten(1, (-1, self.format.group))
        weights.sub_(self.format.zero).mul_(torch.from_numpy(self.scales)[..., None])
        if self.minimums is not None:
            weights.sub_(torch.from_numpy(self.minimums)[..., None])
        return weights.flatten(1)


@dataclass(frozen=True)
class Stacked:
    """Matrices of different formats, one under another, as a layer's queries and values may be."""

    parts: tuple["torch.Tensor | Blocks", ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.parts[0].shape[1]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def float(self) -> torch.Tensor:
        return torch.cat([part.float() for part in self.parts])


def join_blocks(parts: Sequence[Blocks]) -> Blocks:
    """Of one format."""
    arrays = {
        name: np.concatenate([vars(part)[name] for part in parts])
        for name in ("values", "scales", "minimums")
        if vars(parts[0])[name] is not None
    }
    return replace(parts[0], **arrays)  # type: ignore[arg-type]
