"""Integer blocks on a CPU: how they are packed, how a tile reads them, and how one row is found.

A strip of outputs is stored block by block of 32 inputs. A block has the strip's scales and
minimums, and then `bits` lines. A line has four bytes for each output, and the 32 inputs are eight
quads of four:

    8 bits      line q holds quad q
    4 bits      line q holds quad q in its low nibbles, and quad q + 4 in its high ones
    5, 6 bits   as 4, and then one or two lines with the higher bits of every quad

Activations are rounded to 8 bits, a block of a row at a time. A block is summed in integers, and
the blocks are added in order. So here too, a row's bits do not depend on the other rows.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from dssd.kernels.blocks import BLOCK, BlockFormat, Blocks
from dssd.kernels.cpu import simd
from dssd.kernels.cpu.dot import BYTES, I8, SIGNED_BYTES, emit_dot
from dssd.kernels.cpu.simd import F32, FLOATS, I32, I64, LANES, REGISTERS, WORDS, primitive
from dssd.kernels.cpu.tile import PANEL_BYTES, STRIP

FORMATS = (
    *(BlockFormat(4), BlockFormat(5), BlockFormat(8), BlockFormat(6, group=16)),
    *(BlockFormat(4, minimum=True), BlockFormat(5, minimum=True)),
)
KINDS = {format_: len(PANEL_BYTES) + at for at, format_ in enumerate(FORMATS)}  # after the floats
QUADS, VECTORS, LINE = BLOCK // 4, STRIP // LANES, 4 * LANES
LEAD_BYTES = 3072  # how far in front of itself a tile fetches for one row, and twice that for more
# A rounded block of activations: its bytes, then these. The first two are floats. The others are
# the negated sums of the bytes: of all, and of each half.
SCALE, SUM, NEGATED = BLOCK, BLOCK + 4, BLOCK + 8
ROUNDED_BYTES = NEGATED + 12


def block_type(format_: BlockFormat) -> np.dtype[Any]:
    factors = BLOCK // format_.group * (1 + format_.minimum)
    lines = format_.bits, VECTORS, LANES
    return np.dtype(
        [("factors", np.float16, (factors, VECTORS, LANES)), ("lines", np.uint32, lines)]
    )


def pack(weight: Blocks, outputs: NDArray[np.intp], into: NDArray[Any]) -> None:
    """Fill `into` [strips, blocks] with these outputs [strips * STRIP]. At -1 they are zero."""
    bits, chosen = weight.format.bits, weight[outputs]
    quads = chosen.values.view(np.uint32).reshape(len(into), VECTORS, LANES, -1, QUADS)
    quads, lines = quads.transpose(4, 0, 3, 1, 2).copy(), np.moveaxis(into["lines"], 2, 0)
    if bits == 8:
        lines[:] = quads ^ np.uint32(0x80808080 * SIGNED_BYTES)
    else:
        low, extra = quads & np.uint32(0x0F0F0F0F), bits - 4
        lines[:4], lines[4:] = low[:4] | low[4:] << 4, 0
        for quad in range(QUADS if extra else 0):
            lines[4 + quad * extra // 8] |= (quads[quad] ^ low[quad]) >> 4 << quad * extra % 8
    factors = np.stack([x for x in (chosen.scales, chosen.minimums) if x is not None], axis=-1)
    factors[outputs < 0] = 0
    by_block = factors.reshape(len(into), VECTORS, LANES, into.shape[1], -1)
    into["factors"] = by_block.transpose(0, 3, 4, 1, 2)


def _bytes(value: int) -> Any:
    return WORDS([np.uint32(value * 0x01010101).view(np.int32).item()] * LANES)


def _unpack(b: Any, format_: BlockFormat, block: Any, vector: Any) -> tuple[list[Any], list[Any]]:
    """One vector of outputs in one block: its quads, and each group's scale and minimum."""
    kind, bits = block_type(format_), format_.bits

    def load(start: int, size: int, index: int, type_: Any) -> Any:
        place = b.add(I64(start + index * VECTORS * size), b.mul(vector, I64(size)))
        return simd.emit_load(b, b.add(block, place), type_)

    lines = [load(kind["factors"].itemsize, LINE, index, WORDS) for index in range(bits)]
    quads = lines
    if bits < 8:
        halves = [*lines[:4], *(b.lshr(line, WORDS([4] * LANES)) for line in lines[:4])]
        quads, extra = [b.and_(half, _bytes(0x0F)) for half in halves], bits - 4
        for quad in range(QUADS if extra else 0):
            line, shift = lines[4 + quad * extra // 8], 4 - quad * extra % 8
            moved = (b.shl if shift > 0 else b.lshr)(line, WORDS([abs(shift)] * LANES))
            quads[quad] = b.or_(quads[quad], b.and_(moved, _bytes((1 << extra) - 1 << 4)))

    half = ir.VectorType(ir.HalfType(), LANES)
    factors = iter(
        b.fpext(load(0, 2 * LANES, n, half), FLOATS) for n in range(kind["factors"].shape[0])
    )
    groups = [(scale, next(factors) if format_.minimum else None) for scale in factors]
    return [b.bitcast(quad, BYTES) for quad in quads], groups


def _zero(format_: BlockFormat) -> int:
    """The packed value that stands for no weight."""
    return 0 if format_.bits == 8 and SIGNED_BYTES else format_.zero


def _for_each_format(b: Any, kind: Any, emit: Any) -> None:
    if simd.INSTRUCTION_SET != "sse":  # which has no float16, and so expands its weights
        for format_, number in KINDS.items():
            with b.if_then(b.icmp_signed("==", kind, I64(number))):
                emit(format_, block_type(format_).itemsize)


@primitive(types.void(*[types.int64] * 8))
def multiply_blocks(
    b: Any, kind: Any, rows: Any, x: Any, x_stride: Any, w: Any, width: Any, out: Any, ahead: Any
) -> None:
    """out[rows, STRIP] = rounded x[rows, width] @ the strip at `w`. Near the strip's end, it
    fetches the start of the one at `ahead`. A block's weights are unpacked once, for all rows."""

    def at(base: Any, index: Any, stride: Any) -> Any:
        return b.add(base, b.mul(index, I64(stride) if isinstance(stride, int) else stride))

    def add_row(format_: BlockFormat, unpacked: list[Any], rounded: Any, sums: Any) -> None:
        def spread(offset: int) -> Any:
            return simd.emit_splat(b, simd.emit_load(b, b.add(rounded, I64(offset)), F32))

        xs, size = [b.bitcast(spread(4 * quad), BYTES) for quad in range(QUADS)], format_.group // 4
        for index, (quads, groups) in enumerate(unpacked):
            total = simd.emit_load(b, place := b.add(sums, I64(index * LINE)))
            for group, (scale, minimum) in enumerate(groups):
                own = slice(group * size, (group + 1) * size)
                negated = b.bitcast(spread(NEGATED + 4 * (len(groups) - 1 + group)), WORDS)
                start = b.mul(negated, WORDS([_zero(format_)] * LANES))
                dot = b.sitofp(emit_dot(b, start, quads[own], xs[own], format_.bits), FLOATS)
                total = simd.emit_fma(b, dot, b.fmul(scale, spread(SCALE)), total)
                if minimum is not None:
                    total = simd.emit_fma(b, b.fneg(minimum), spread(SUM), total)
            simd.emit_store(b, place, total)

    def emit(format_: BlockFormat, size: int) -> None:
        blocks = b.udiv(width, I64(BLOCK))
        end = at(w, blocks, size)
        # Vectors that share the loads of activations. With 16 registers, only wide weights gain.
        together = 2 if REGISTERS == 32 or format_.bits > 5 else 1
        # A burst of requests would stall fast arithmetic, so there each row makes a part of them.
        share, gradual = size * together // VECTORS, REGISTERS == 32
        by_row = b.udiv(b.add(rows, I64(share - 1)), rows)
        requests = b.udiv(b.add(by_row, I64(63)), I64(64))
        alone = b.icmp_signed("==", rows, I64(1))
        distance = b.select(alone, I64(LEAD_BYTES), I64(2 * LEAD_BYTES))
        with cgutils.for_range(b, blocks) as block:
            start, rounded = at(w, block.index, size), at(x, block.index, ROUNDED_BYTES)
            lead = b.add(start, distance)
            lead = b.select(b.icmp_signed("<", lead, end), lead, b.add(ahead, b.sub(lead, end)))
            for part, first in enumerate(range(0, VECTORS, together)):
                for offset in () if gradual else range(0, size, 64)[part :: VECTORS // together]:
                    simd.emit_prefetch(b, b.add(lead, I64(offset)), level=1)
                unpacked = [_unpack(b, format_, start, I64(first + n)) for n in range(together)]
                with cgutils.for_range(b, rows) as row:
                    if gradual:
                        wanted = at(b.add(lead, I64(part * share)), row.index, by_row)
                        with cgutils.for_range(b, requests) as request:
                            simd.emit_prefetch(b, at(wanted, request.index, 64), level=1)
                    sums = at(b.add(out, I64(first * LINE)), row.index, 4 * STRIP)
                    add_row(format_, unpacked, at(rounded, row.index, x_stride), sums)

    with cgutils.for_range(b, b.mul(rows, I64(VECTORS))) as vector:
        simd.emit_store(b, at(out, vector.index, LINE), FLOATS(None))
    _for_each_format(b, kind, emit)


@primitive(types.void(*[types.int64] * 5))
def read_row(b: Any, kind: Any, w: Any, column: Any, width: Any, out: Any) -> None:
    """Write the weights of one of a strip's outputs as float32."""
    vector, lane = b.udiv(column, I64(LANES)), b.urem(column, I64(LANES))
    four_bytes, four = ir.VectorType(I8, 4), ir.VectorType(F32, 4)

    def own(values: Any) -> Any:
        first = b.insert_element(four(None), b.extract_element(values, lane), I32(0))
        return b.shuffle_vector(first, first, ir.VectorType(I32, 4)(None))

    def emit(format_: BlockFormat, size: int) -> None:
        with cgutils.for_range(b, b.udiv(width, I64(BLOCK))) as block:
            quads, groups = _unpack(b, format_, b.add(w, b.mul(block.index, I64(size))), vector)
            for index, quad in enumerate(quads):
                scale, minimum = groups[4 * index // format_.group]
                values = b.bitcast(b.extract_element(b.bitcast(quad, WORDS), lane), four_bytes)
                signed = b.sub(values, four_bytes([_zero(format_)] * 4))
                weights = b.fmul(b.sitofp(signed, four), own(scale))
                if minimum is not None:
                    weights = b.fsub(weights, own(minimum))
                place = b.add(out, b.add(b.mul(block.index, I64(4 * BLOCK)), I64(16 * index)))
                simd.emit_store(b, place, weights)

    _for_each_format(b, kind, emit)


@primitive(types.void(types.int64, types.int64))
def round_block(b: Any, x: Any, out: Any) -> None:
    """Round 32 activations, so that the largest is 127. One that is not finite spoils the scale."""
    floats, words = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
    values = simd.emit_load(b, x, floats)
    sizes = b.and_(b.bitcast(values, words), words([0x7FFFFFFF] * BLOCK))  # which sort as integers
    peak = b.bitcast(simd.call(b, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes), F32)
    scale = b.fdiv(peak, F32(127))
    inverse = b.select(b.fcmp_ordered(">", peak, F32(2**-100)), b.fdiv(F32(127), peak), F32(0))
    first = b.insert_element(floats(None), inverse, I32(0))
    scaled = b.fmul(values, b.shuffle_vector(first, first, words(None)))
    # Adding this leaves the nearest integer in the lowest bits.
    shifted = b.bitcast(b.fadd(scaled, floats([1.5 * 2**23] * BLOCK)), words)
    simd.emit_store(b, out, rounded := b.trunc(shifted, ir.VectorType(I8, BLOCK)))
    wide, halves = b.sext(rounded, words), []
    for start in (0, 16):
        part = b.shuffle_vector(wide, wide, ir.VectorType(I32, 16)(list(range(start, start + 16))))
        halves.append(simd.call(b, "llvm.vector.reduce.add.v16i32", I32, part))
    whole = b.add(*halves)
    after = scale, b.fmul(b.sitofp(whole, F32), scale), *map(b.neg, (whole, *halves))
    for index, value in enumerate(after):
        simd.emit_store(b, b.add(out, I64(SCALE + 4 * index)), value)
