"""How the kernels are set up for each generation of GPU. Nothing is tuned at run time."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl


@dataclass(frozen=True)
class Tile:
    depth: int  # inputs in a step
    warps: int
    stages: int  # steps whose loads are under way
    thirds: Any = None  # the type in which bfloat16 values are multiplied, where they can be


WIDE = Tile(64, 4, 2)  # for float16 and float32 weights, whose operands take more shared memory


@dataclass(frozen=True)
class Tuning:
    narrow: Tile  # for bfloat16 and int8 weights
    overlap: bool = False  # a kernel may start while the one before it is still running
    attention_warps: int = 4

    def tile(self, dtype: torch.dtype) -> Tile:
        return self.narrow if dtype in (torch.bfloat16, torch.int8) else WIDE


def tuning_for(capability: tuple[int, int]) -> Tuning:
    if capability[0] == 9:  # the fastest of those that were tried on an H100
        return Tuning(Tile(128, 8, 3, tl.bfloat16), overlap=True, attention_warps=2)
    return Tuning(Tile(64, 4, 3, tl.bfloat16) if capability >= (8, 0) else WIDE)


# The interpreter's bfloat16 products are wrong, so it gets the same values widened.
INTERPRETED = Tuning(Tile(128, 8, 3, tl.float32))
