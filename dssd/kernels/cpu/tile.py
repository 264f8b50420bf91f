"""The one matrix product behind linear layers, attention scores and attention sums.

The right-hand matrix is stored as panels [depth, PANEL], and a strip is two panels. A tile keeps
the sums of a few rows by one strip in registers. Each sum is a single chain of multiply-adds in
order of depth, so its bits do not depend on which rows travel with it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dssd.kernels.cpu import simd
from dssd.kernels.cpu.simd import F32, FLOATS, I64, LANES, REGISTERS, WORDS, kernel, primitive

PANEL = 2 * LANES
STRIP = 2 * PANEL
TILE_ROWS = 8 if REGISTERS == 32 else 6
WIDE_ROWS = 6 if REGISTERS == 32 else 2  # up to here, both panels' sums fit in the registers
LEAD_BYTES = 5120  # for each of a lone tile's first three rows: how far in front it fetches

FLOAT32, BFLOAT16, FLOAT16, INT8 = range(4)
ITEM_BYTES = (4, 2, 2, 1)
# Older x86 processors have no instruction that widens a float16, so no code may ask for one.
KINDS = [FLOAT32, BFLOAT16, INT8, *([] if simd.INSTRUCTION_SET == "sse" else [FLOAT16])]


def _widen(b: Any, kind: int, at: Any) -> list[Any]:
    """One line of a panel as two float32 vectors. No type loses a bit."""
    if kind == BFLOAT16:
        # A bfloat16 is the top half of a float32: a shift gives the even columns, a mask the odd.
        words = simd.emit_load(b, at, WORDS)
        halves = b.shl(words, WORDS([16] * LANES)), b.and_(words, WORDS([-65536] * LANES))
        return [b.bitcast(half, FLOATS) for half in halves]
    item = {FLOAT32: F32, FLOAT16: ir.HalfType(), INT8: ir.IntType(8)}[kind]
    places = at, b.add(at, I64(LANES * ITEM_BYTES[kind]))
    loaded = [simd.emit_load(b, place, ir.VectorType(item, LANES)) for place in places]
    if kind == FLOAT32:
        return loaded
    return [(b.sitofp if kind == INT8 else b.fpext)(half, FLOATS) for half in loaded]


def _in_column_order(b: Any, kind: int, halves: list[Any]) -> list[Any]:
    if kind != BFLOAT16:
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

    with cgutils.for_range(b, depth) as loop:
        weights, ahead = {}, b.select(b.icmp_signed("<", loop.index, turn), early, late)
        for panel in panels:
            start = b.mul(I64(panel), w_stride)
            line = offset(b.add(w, start), loop.index, I64(PANEL * ITEM_BYTES[kind]))
            weights[panel] = _widen(b, kind, line)
            wanted = offset(b.add(ahead, start), loop.index, step)
            for cache_line in range(0, PANEL * ITEM_BYTES[kind], 64):
                simd.emit_prefetch(b, b.add(wanted, I64(cache_line)), level=2)
        for row in range(rows):
            at = offset(offset(x, I64(row), x_stride), loop.index, I64(4))
            value = simd.emit_splat(b, simd.emit_load(b, at, F32))
            for panel in panels:
                for half, weight in enumerate(weights[panel]):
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
    switch = b.switch(b.add(b.mul(rows, I64(len(ITEM_BYTES))), kind), done)
    for height in range(1, TILE_ROWS + 1):
        for case in KINDS:
            block = b.append_basic_block()
            switch.add_case(I64(height * len(ITEM_BYTES) + case), block)
            b.position_at_end(block)
            for panels in [range(2)] if height <= WIDE_ROWS else [range(1), range(1, 2)]:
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
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    step = (PANEL * ITEM_BYTES[kind] + tiles - 1) // tiles
    turn = 0
    if tiles == 1 and kind != FLOAT32 and depth * step > LEAD_BYTES // 2:
        turn = max(0, depth - LEAD_BYTES * min(rows, 3) // step)
    early = w + (depth - turn) * step
    for left in range(tiles, 0, -1):
        height = rows // left
        fetch = early, ahead - turn * step, turn, step
        _tile(kind, height, x, x_stride, w, w_stride, depth, out, out_stride, resume, *fetch)
        rows -= height
        x += height * x_stride
        out += height * out_stride
        ahead += depth * step


@primitive(types.void(*[types.int64] * 3))
def widen_line(b: Any, kind: Any, line: Any, out: Any) -> None:
    """Write one line of a panel as PANEL float32 values."""
    for case in KINDS:
        with b.if_then(b.icmp_signed("==", kind, I64(case))):
            for half, value in enumerate(_in_column_order(b, case, _widen(b, case, line))):
                simd.emit_store(b, b.add(out, I64(4 * half * LANES)), value)
