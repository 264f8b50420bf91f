"""How kernels read a layout. Its buffer is padded with -1, and no kernel touches those rows.

A mask never joins a vector with a scalar by `&`: Triton 3.9's interpreter makes that an int32.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dssd.kernels import layout

TOKEN, SEQUENCE = tl.constexpr(layout.TOKEN), tl.constexpr(layout.SEQUENCE)
POSITION, SLOT = tl.constexpr(layout.POSITION), tl.constexpr(layout.SLOT)
PREVIOUS, PREFIX = tl.constexpr(layout.PREVIOUS), tl.constexpr(layout.PREFIX)
PATH, MAX_PATH = tl.constexpr(layout.PATH), tl.constexpr(layout.MAX_PATH)
COLUMNS = tl.constexpr(layout.COLUMNS)
PIECE = tl.constexpr(1024)  # floats that one program copies

Pointer: TypeAlias = tl.tensor  # noqa: UP040 (Triton cannot compile a `type` alias)


@triton.jit
def field(layout: Pointer, rows: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(layout + rows * COLUMNS + column)


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the last to finish. Before this, a program may read
    only the layout, and every program must come here, or the order of kernels would not hold.
    """
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def exchange(
    layout: Pointer,
    x: Pointer,
    table: Pointer,
    WIDTH: tl.constexpr,
    COLUMN: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    """Copy between x [rows, WIDTH] and the table's slots. Grid: rows, pieces."""
    row, at = tl.program_id(0), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    slot = field(layout, row, COLUMN).to(tl.int64)
    own, kept = x + row * WIDTH + at, table + slot * WIDTH + at
    mask = at < tl.where(slot >= 0, WIDTH, 0)
    if STORE:
        tl.store(kept, tl.load(own, mask), mask)
    else:
        tl.store(own, tl.load(kept, mask), mask)


@triton.jit
def move(layout: Pointer, data: Pointer, stride: int, WIDTH: tl.constexpr) -> None:
    """Copy each row's PREVIOUS slot to its SLOT, all at once. Grid: layers, pieces.

    All are read before any is written, since one row's target may be another's source.
    """
    rows = tl.arange(0, MAX_PATH)[:, None]
    at = tl.program_id(1) * (PIECE // 8) + tl.arange(0, PIECE // 8)[None, :]
    source, target = field(layout, rows, PREVIOUS), field(layout, rows, SLOT)
    line, mask = (
        data + tl.program_id(0).to(tl.int64) * stride + at,
        (at < WIDTH) & (source != target),
    )
    moved = tl.load(line + source.to(tl.int64) * WIDTH, mask)
    tl.debug_barrier()
    tl.store(line + target.to(tl.int64) * WIDTH, moved, mask)
