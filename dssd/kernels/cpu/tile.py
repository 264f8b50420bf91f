"""The one matrix product behind linear layers, attention scores and attention sums.

The right-hand matrix is stored as panels [depth, PANEL], and a strip is two panels. A tile keeps
the sums of a few rows by one strip in registers. Each sum is a single chain of multiply-adds in
order of depth, so its bits do not depend on which rows travel with it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from dssd.kernels.cpu import compact, simd
from dssd.kernels.cpu.simd import F32, FLOATS, I64, LANES, REGISTERS, WORDS, kernel, primitive

PANEL = 2 * LANES
STRIP = 2 * PANEL
LEAD_BYTES = 5120  # for each of a lone tile's first three rows: how far in front it fetches

FLOAT32, BFLOAT16, FLOAT16, COMPACT = range(4)
PANEL_BYTES = tuple(PANEL * bits // 8 for bits in (32, 16, 16, 12))  # by kind, for each input
# The most rows of a tile, and the most for which both panels' sums fit in the registers.
TILE_ROWS, WIDE_ROWS = (8, 6) if REGISTERS == 32 else (6, 2)
TALL_ROWS = 12  # of one more compact tile, over which unpacking costs nothing
AFRESH, RESUME = np.arange(2)  # for each plain 0 or 1, Numba would compile every tile again
KINDS = [FLOAT32, BFLOAT16]
if simd.INSTRUCTION_SET != "sse":  # older x86 processors have no instruction that widens a float16
    KINDS.append(FLOAT16)
if REGISTERS == 32:  # narrower vectors take longer to unpack 12 bits than to read 16
    KINDS.append(COMPACT)


def _widen(b: Any, kind: int, at: Any) -> Iterator[list[Any]]:
    """A panel's weights for one input, or a compact group's, each as two float32 vectors."""

    def loads(count: int, type_: Any) -> Iterator[Any]:
        return (
            b.load(b.gep(b.inttoptr(at, type_.as_pointer()), [I64(n)]), align=1)
            for n in range(count)
        )

    if kind == FLOAT32:
        yield list(loads(2, FLOATS))
    elif kind == FLOAT16:
        halves = loads(2, ir.VectorType(ir.HalfType(), LANES))
        yield [b.fpext(half, FLOATS) for half in halves]
    else:
        lines = loads(compact.WORDS_PER_GROUP if kind == COMPACT else 1, WORDS)
        # A bfloat16 is the top half of a float32: a shift gives the even columns, a mask the odd.
        for words in compact.emit_unpack(b, lines) if kind == COMPACT else lines:
            both = b.shl(words, WORDS([16] * LANES)), b.and_(words, WORDS([-65536] * LANES))
            yield [b.bitcast(half, FLOATS) for half in both]


def _in_column_order(b: Any, kind: int, halves: list[Any]) -> list[Any]:
    if kind in (FLOAT32, FLOAT16):
        return halves
    order = [column // 2 + column % 2 * LANES for column in range(PANEL)]
    return [b.shuffle_vector(*halves, WORDS(part)) for part in (order[:LANES], order[LANES:])]


def _emit_tile(b: Any, kind: int, rows: int, panels: range, *values: Any) -> None:
    x, x_stride, w, w_stride, depth, out, out_stride, resume, early, late, turn, step = values

    def offset(base: Any, index: Any, stride: Any) -> Any:
        return b.add(base, b.mul(index, stride))

    def place(row: int, panel: int, half: int) -> Any:
        return b.add(offset(out, I64(row), out_stride), I64(4 * (panel * PANEL + half * LANES)))

    cells = [(row, panel, half) for row in range(rows) for panel in panels for half in (0, 1)]
    sums = {cell: cgutils.alloca_once_value(b, FLOATS(None)) for cell in cells}
    if kind in (FLOAT32, FLOAT16):
        with b.if_then(b.icmp_signed("!=", resume, I64(0))):
            for cell in cells:
                b.store(simd.emit_load(b, place(*cell)), sums[cell])

    group = compact.GROUP if kind == COMPACT else 1
    requests = -(-group * PANEL_BYTES[kind] // 64)
    with cgutils.for_range_slice(b, I64(0), depth, I64(group)) as (first, _):
        lines, ahead = [], b.select(b.icmp_signed("<", first, turn), early, late)
        for panel in panels:
            start = b.mul(I64(panel), w_stride)
            lines.append(_widen(b, kind, offset(b.add(w, start), first, I64(PANEL_BYTES[kind]))))
            wanted = offset(b.add(ahead, start), first, step)
            for request in range(requests):
                part = b.udiv(b.mul(step, I64(group * request)), I64(requests))
                simd.emit_prefetch(b, b.add(wanted, part), level=2)
        for index, weights in enumerate(zip(*lines, strict=True)):
            for row in range(rows):
                # With all rows' addresses made first, LLVM loads them first too, and spills sums.
                at = offset(offset(x, I64(row), x_stride), first, I64(4))
                value = simd.emit_splat(b, simd.emit_load(b, b.add(at, I64(4 * index)), F32))
                for panel, halves in zip(panels, weights, strict=True):
                    for half, weight in enumerate(halves):
                        total = sums[row, panel, half]
                        b.store(simd.emit_fma(b, value, weight, b.load(total)), total)

    for row, panel, _ in cells[::2]:
        totals = [b.load(sums[row, panel, half]) for half in (0, 1)]
        for half, total in enumerate(_in_column_order(b, kind, totals)):
            simd.emit_store(b, place(row, panel, half), total)


@primitive(types.void(*[types.int64] * 14))
def _tile(b: Any, kind: Any, rows: Any, *values: Any) -> None:
    """Jump to the code for this type of weight and this many rows."""
    done = b.append_basic_block()
    switch = b.switch(b.add(b.mul(rows, I64(len(PANEL_BYTES))), kind), done)
    for case in KINDS:
        for height in [*range(1, TILE_ROWS + 1), *[TALL_ROWS] * (case == COMPACT)]:
            block = b.append_basic_block()
            switch.add_case(I64(height * len(PANEL_BYTES) + case), block)
            b.position_at_end(block)
            wide = height <= WIDE_ROWS - (case == COMPACT)  # unpacking needs registers too
            for panels in [range(2)] if wide else [range(1), range(1, 2)]:
                _emit_tile(b, case, height, panels, *values)
            b.branch(done)
    b.position_at_end(done)


@kernel
def multiply(
    kind: int,
    rows: int,
    x: int,
    x_stride: int,
    w: int,
    w_stride: int,
    depth: int,
    out: int,
    out_stride: int,
    resume: int,
    ahead: int,
) -> None:
    """out[rows, STRIP] = x[rows, depth] @ the strip at `w`. Addresses and strides are in bytes.

    With `resume` (for a cache's types), the chains go on from what `out` holds. The strip at
    `ahead` is fetched meanwhile, a share by each tile, so that memory never idles. A lone
    tile does better by fetching a little in front of itself, and turns to `ahead` near its end.
    """
    tall = rows // TALL_ROWS if kind == COMPACT else 0
    short = (rows - tall * TALL_ROWS + TILE_ROWS - 1) // TILE_ROWS
    tiles = tall + short
    step = (PANEL_BYTES[kind] + tiles - 1) // tiles
    turn = 0
    if tiles == 1 and kind != FLOAT32 and depth * step > LEAD_BYTES // 2:
        turn = max(0, depth - LEAD_BYTES * min(rows, 3) // step)
    early = w + (depth - turn) * step
    for left in range(tiles, 0, -1):
        height = TALL_ROWS if left > short else rows // left
        fetch = early, ahead - turn * step, turn, step
        _tile(kind, height, x, x_stride, w, w_stride, depth, out, out_stride, resume, *fetch)
        rows -= height
        x += height * x_stride
        out += height * out_stride
        ahead += depth * step


@primitive(types.void(*[types.int64] * 3))
def widen_line(b: Any, kind: Any, line: Any, out: Any) -> None:
    """Write one line of a panel as PANEL float32 values."""
    for case in sorted(set(KINDS) - {COMPACT}):  # which no matrix that is looked up has
        with b.if_then(b.icmp_signed("==", kind, I64(case))):
            for half, value in enumerate(_in_column_order(b, case, next(_widen(b, case, line)))):
                simd.emit_store(b, b.add(out, I64(4 * half * LANES)), value)
