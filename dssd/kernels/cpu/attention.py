"""Rotary positions, the cache write, and tiled tree attention.

The cache is [sequences, blocks, layers, kv_heads], and each entry holds BLOCK slots: keys as
panels [head_dim, PANEL slots], then values as panels [BLOCK, PANEL dimensions]. Both are thus
right-hand sides for `multiply`, which shares their loads between rows and heads. With blocks
outermost, memory is touched only as far as the context reaches.

A row's weights are lined up in order of position before anything is summed, and its values are
added in that order, so the result does not depend on the slots that its ancestors occupy.
"""

import numpy as np

from dssd.kernels.cpu.dense import VECTOR, copy
from dssd.kernels.cpu.simd import (
    LANES,
    exp,
    floats,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    put,
    splat,
    store,
)
from dssd.kernels.cpu.step import Step
from dssd.kernels.cpu.tile import AFRESH, PANEL, PANEL_BYTES, RESUME, STRIP, multiply
from dssd.kernels.layout import PATH, POSITION, PREFIX, SEQUENCE, SLOT, Layout

BLOCK = 64
GROUP_ROWS = 8  # the most rows that one task attends for


def scratch_floats(queries_per_row: int, head_dim: int, slots: int) -> int:
    """The most that `attend` needs: for each query, itself, its sums, its total and its scores."""
    return GROUP_ROWS * queries_per_row * (2 * head_dim + slots + 3 * STRIP + 3 * LANES)


@kernel
def _item_bytes(step: Step) -> int:
    return PANEL_BYTES[step.kind] // PANEL


@kernel
def _keys(step: Step, head: int, slot: int) -> int:
    """The address of a slot's first key component. The next is a PANEL further on."""
    block, inner = head + slot // BLOCK * step.block_bytes, slot % BLOCK
    return block + _item_bytes(step) * (inner // PANEL * PANEL * step.head_dim + inner % PANEL)


@kernel
def _values(step: Step, head: int, slot: int) -> int:
    """The address of a slot's line in the first panel of values."""
    block = head + slot // BLOCK * step.block_bytes
    return block + _item_bytes(step) * (BLOCK * step.head_dim + slot % BLOCK * PANEL)


@kernel
def rotate(step: Step, layout: Layout, row: int, kv_head: int) -> None:
    """Rotate one key and its queries in place, and write the key and the value to the cache."""
    dim, half, share = step.head_dim, step.rotated // 2, step.heads // step.kv_heads
    qkv = step.x + row * step.x_stride
    key = qkv + 4 * dim * (step.heads + kv_head)
    turn = floats(step.rotations + 4 * step.rotated * layout[row, POSITION])
    for index in range(share + 1):
        x = floats(key if index == share else qkv + 4 * dim * (kv_head * share + index))
        if step.norms:
            weights, squares = floats(step.norms + 4 * dim * (index == share)), 0.0
            for i in range(dim):
                squares += x[i] * x[i]
            factor = 1.0 / np.sqrt(squares / dim + step.eps)
            for i in range(dim):
                x[i] *= factor * weights[i]
        for i in range(half):
            low, high = x[i], x[half + i]
            x[i] = low * turn[i] - high * turn[half + i]
            x[half + i] = high * turn[i] + low * turn[half + i]

    head = step.data + layout[row, SEQUENCE] * step.sequence_bytes + kv_head * step.head_bytes
    keys, values = _keys(step, head, layout[row, SLOT]), _values(step, head, layout[row, SLOT])
    size = _item_bytes(step)
    for i in range(dim):
        put(keys + size * i * PANEL, size, floats(key)[i])
        place = i // PANEL * BLOCK * PANEL + i % PANEL
        put(values + size * place, size, floats(key)[dim * step.kv_heads + i])


@kernel
def _softmax(scores: int, length: int, factor: float) -> float:
    """Turn scores into weights in place, and return their total."""
    for i in range(length, length + LANES):
        floats(scores)[i] = -np.inf
    peaks = splat(-np.inf)
    for at in range(scores, scores + 4 * length, VECTOR):
        peaks = maximum(peaks, load(at))
    peak, totals = splat(lane_max(peaks)), splat(0.0)
    for at in range(scores, scores + 4 * length, VECTOR):
        weights = exp((load(at) - peak) * splat(factor))
        store(at, weights)
        totals = totals + weights
    return lane_sum(totals)


@kernel
def _add_values(
    step: Step, head: int, slot: int, count: int, queries: int, weights: int, sums: int, stride: int
) -> None:
    """Add the values of `count` slots of one block to some queries' sums."""
    panel = PANEL_BYTES[step.kind] * BLOCK
    for i in range(0, step.head_dim, STRIP):
        w, out = _values(step, head, slot) + i // PANEL * panel, sums + 4 * i
        ahead = w + step.block_bytes if count == BLOCK else w
        multiply(step.kind, queries, weights, stride, w, panel, count, out, stride, RESUME, ahead)


@kernel
def attend(step: Step, layout: Layout, first: int, last: int, kv_head: int, scratch: int) -> None:
    """Attention of one key-value head for rows first .. last - 1, which share a sequence."""
    dim, share = step.head_dim, step.heads // step.kv_heads
    head = step.data + layout[first, SEQUENCE] * step.sequence_bytes + kv_head * step.head_bytes
    count = (last - first) * share
    shared, reach = np.int64(layout[first, PREFIX]), 0
    oldest = int(shared)  # no row's window reaches further back
    for row in range(first, last):
        shared = min(shared, layout[row, PREFIX])
        reach = max(reach, layout[row, SLOT] + 1)
        oldest = min(oldest, layout[row, PREFIX], layout[row, POSITION] + 1 - step.window)
    oldest = max(0, oldest) // BLOCK * BLOCK

    # Each query has one line of scratch: the query, its sums, its total and its scores.
    padded = (dim + STRIP - 1) // STRIP * STRIP
    sums, total = scratch + 4 * padded, scratch + 8 * padded
    scores = total + VECTOR
    stride = 4 * (2 * padded + (reach + STRIP - 1) // STRIP * STRIP) + 3 * VECTOR
    for query in range(count):
        source = step.x + (first + query // share) * step.x_stride
        copy(scratch + query * stride, source + 4 * dim * (kv_head * share + query % share), dim)
        for at in range(0, 4 * padded, VECTOR):
            store(sums + query * stride + at, splat(0.0))

    panel = PANEL_BYTES[step.kind] * dim
    for slot in range(oldest, reach, STRIP):
        w, out = _keys(step, head, slot), scores + 4 * slot
        ahead = w + step.block_bytes if slot + BLOCK < reach else _values(step, head, slot % BLOCK)
        multiply(step.kind, count, scratch, stride, w, panel, dim, out, stride, AFRESH, ahead)

    for query in range(count):
        row, line = first + query // share, scores + query * stride
        prefix, length = layout[row, PREFIX], layout[row, POSITION] + 1
        for position in range(prefix, length):  # a path's slots ascend, so none is overwritten
            floats(line)[position] = floats(line)[layout[row, PATH + position - prefix]]
        start = max(0, length - step.window)
        for position in range(oldest, start):  # a weight of zero leaves a sum's bits as they are
            floats(line)[position] = 0.0
        weight = _softmax(line + 4 * start, length - start, step.factor)
        floats(total + query * stride)[0] = weight

    for slot in range(oldest, shared, BLOCK):
        size = min(BLOCK, shared - slot)
        _add_values(step, head, slot, size, count, scores + 4 * slot, sums, stride)
    for row in range(first, last):
        own, prefix = (row - first) * share * stride, layout[row, PREFIX]
        for position in range(shared, layout[row, POSITION] + 1):
            slot = position if position < prefix else layout[row, PATH + position - prefix]
            _add_values(step, head, slot, 1, share, scores + own + 4 * position, sums + own, stride)

    for query in range(count):
        out = step.out + (first + query // share) * step.out_stride
        out += 4 * dim * (kv_head * share + query % share)
        divisor = floats(total + query * stride)[0]
        for i in range(dim):
            floats(out)[i] = floats(sums + query * stride)[i] / divisor
