"""Linear layers, with their RMS norm, activation and residual; other norms; and the embedding.

There is one tile, and a matrix's shape alone decides how its sums are split. So a row goes through
the same instructions in a pass of any size, and gets the same bits.
"""

import triton
import triton.language as tl

from dssd.kernels.cuda.rows import PIECE, POSITION, Pointer, field, take_turn

ROWS, WIDTH = tl.constexpr(32), tl.constexpr(128)  # of a tile
LINE = tl.constexpr(144)  # of a split's results: WIDTH sums, then the sum of squares


@triton.jit
def _top(x: tl.tensor) -> tl.tensor:
    """The part of a float32 that a bfloat16 holds."""
    return (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _product(x: tl.tensor, weights: tl.tensor, THIRDS: tl.constexpr) -> tl.tensor:
    """[WIDTH, ROWS], since only the left operand is wide enough for the largest tensor cores.

    A float32 is exactly the sum of three bfloat16 values. Where the weights fit that type too,
    three bfloat16 products lose no bit, at half the cost of `tf32x3`. THIRDS is then their type.
    """
    if THIRDS is None:
        sums = tl.dot(weights.to(tl.float32), tl.trans(x), input_precision="tf32x3")
    else:
        high = _top(x)
        middle = _top(x - high)
        weights = weights.to(THIRDS)
        sums = tl.dot(weights, tl.trans((x - high - middle).to(THIRDS)))
        sums = tl.dot(weights, tl.trans(middle.to(THIRDS)), sums)
        sums = tl.dot(weights, tl.trans(high.to(THIRDS)), sums)
    return sums


@triton.jit
def _activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x * tl.sigmoid(x)
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u
        x = x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return x


@triton.jit
def linear(
    layout: Pointer,
    x: Pointer,
    weights: Pointer,
    norm: Pointer,
    scale: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    shares: Pointer,
    arrivals: Pointer,
    EPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    THIRDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: tiles of rows, tiles of outputs, splits of the inputs. Absent parts are None."""
    tile, split = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = field(layout, rows, POSITION) >= 0
    weights += (tile * SPLITS + split).to(tl.int64) * (STEPS * WIDTH * DEPTH)
    inside = columns[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    take_turn(OVERLAP)
    turned, squared = tl.zeros((WIDTH, ROWS), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for step in range(STEPS):
        at = (split * STEPS + step) * DEPTH + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + rows[:, None] * INPUTS + at, live[:, None] & (at < INPUTS), 0.0)
        if norm is not None:
            squared += values * values
            values *= tl.load(norm + at)
        # Tensor cores round towards zero, so they sum one step only.
        block = tl.load(weights + step * (WIDTH * DEPTH) + inside, eviction_policy="evict_first")
        turned += _product(values, block, THIRDS)
    sums, squares, last = tl.trans(turned), tl.sum(squared, 1), True

    if SPLITS > 1:  # the last split to arrive adds them all up, in their own order
        place = tl.program_id(0) * tl.num_programs(1) + tile
        lines = shares + (place * SPLITS * ROWS + tl.arange(0, ROWS)) * LINE
        cells = lines[:, None] + columns[None, :]
        tl.store(cells + split * (ROWS * LINE), sums, live[:, None])
        if norm is not None:
            tl.store(lines + split * (ROWS * LINE) + WIDTH, squares, live)
        tl.debug_barrier()
        last = tl.atomic_add(arrivals + place, 1, sem="acq_rel") == SPLITS - 1
        tl.debug_barrier()
        if last:
            tl.store(arrivals + place, 0)
            sums, squares = tl.zeros_like(sums), tl.zeros_like(squares)
            for each in tl.static_range(SPLITS):
                skip = each * (ROWS * LINE)
                sums += tl.load(cells + skip, live[:, None], 0.0, cache_modifier=".cg")
                if norm is not None:
                    squares += tl.load(lines + skip + WIDTH, live, 0.0, cache_modifier=".cg")

    if last:
        if norm is not None:
            sums /= tl.sqrt_rn(squares / INPUTS + EPS)[:, None]
        if scale is not None:
            sums *= tl.load(scale + tile * WIDTH + columns)[None, :]
        if bias is not None:
            sums += tl.load(bias + tile * WIDTH + columns)[None, :]
        if GATED:
            gate, up = tl.split(tl.reshape(sums, (ROWS, WIDTH // 2, 2)))
            result = _activate(gate, ACTIVATION) * up
            outputs = tile * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
        else:
            result, outputs = _activate(sums, ACTIVATION), tile * WIDTH + columns[None, :]
        places, mask = rows[:, None] * OUTPUTS + outputs, live[:, None] & (outputs < OUTPUTS)
        if residual is not None:
            result += tl.load(residual + places, mask)
        tl.store(out + places, result, mask)


@triton.jit
def normalise(
    layout: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE2: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: rows. SIZE2 is the width, rounded up to a power of two."""
    row, at = tl.program_id(0), tl.arange(0, SIZE2)
    mask = at < tl.where(field(layout, row, POSITION) >= 0, SIZE, 0)
    take_turn(OVERLAP)
    values = tl.load(x + row * SIZE + at, mask, 0.0)
    if CENTRED:
        values = tl.where(mask, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.load(weight + at, mask, 0.0) / tl.sqrt_rn(tl.sum(values * values) / SIZE + EPS)
    if bias is not None:
        values += tl.load(bias + at, mask, 0.0)
    if residual is not None:
        values += tl.load(residual + row * SIZE + at, mask, 0.0)
    tl.store(out + row * SIZE + at, values, mask)


@triton.jit
def embed(
    layout: Pointer,
    weights: Pointer,
    residual: Pointer,
    out: Pointer,
    COLUMN: tl.constexpr,
    SCALE: tl.constexpr,
    INPUTS: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Grid: rows, pieces."""
    row, at = tl.program_id(0), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    token = field(layout, row, COLUMN).to(tl.int64)
    line = (token // WIDTH * STEPS + at // DEPTH) * WIDTH + token % WIDTH
    mask = at < tl.where(token >= 0, INPUTS, 0)
    values = tl.load(weights + line * DEPTH + at % DEPTH, mask).to(tl.float32) * SCALE
    if residual is not None:
        values += tl.load(residual + row * INPUTS + at, mask)
    tl.store(out + row * INPUTS + at, values, mask)
