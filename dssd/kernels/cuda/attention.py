"""Rotary positions, the cache write, and tree attention.

A row's keys are near (its last MAX_PATH positions) or far. That depends on its position alone, so
each key meets the same arithmetic whether the row is alone, in a prefill or in a tree.

- Far keys are never drafts, so they lie at their own positions, and rows share their loads. They
  are cut into blocks at absolute positions, which are dealt out to LANES programs in turn.
- Near keys are gathered for each row in order of position, wherever they are stored.

One layer's keys, and its values, are [sequences, capacity, KV_HEADS, DIM]. SHARE queries use each
key head. A size that ends in 2 is rounded up to a power of two.
"""

import triton
import triton.language as tl

from dssd.kernels.cuda.rows import (
    MAX_PATH,
    PATH,
    POSITION,
    PREFIX,
    SEQUENCE,
    SLOT,
    Pointer,
    field,
    take_turn,
)

BLOCK, LANES = tl.constexpr(32), tl.constexpr(16)
NOTHING = tl.constexpr(-1e30)  # the score of a key that is not seen. Infinity would make NaNs.


@triton.jit
def _head(
    layout: Pointer, row: tl.tensor, capacity: int, KV_HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """The offset of slot 0, for the row's sequence and this program's key head."""
    return (
        field(layout, row, SEQUENCE).to(tl.int64) * capacity * KV_HEADS + tl.program_id(1)
    ) * DIM


@triton.jit
def _turned(
    x: Pointer,
    rotations: Pointer,
    position: tl.tensor,
    norm: Pointer,
    EPS: tl.constexpr,
    ROTATED: tl.constexpr,
    DIM: tl.constexpr,
    DIM2: tl.constexpr,
) -> tl.tensor:
    at = tl.arange(0, DIM2)
    own = tl.load(x + at, at < DIM, 0.0)
    if norm is not None:
        factor = 1 / tl.sqrt_rn(tl.sum(own * own) / DIM + EPS)
        own *= factor * tl.load(norm + at, at < DIM, 0.0)
    if ROTATED > 0:
        partner = (at + ROTATED // 2) % ROTATED
        turn, other = rotations + position * ROTATED + at % (ROTATED // 2), tl.load(x + partner)
        if norm is not None:
            other *= factor * tl.load(norm + partner)
        other = tl.where(at < ROTATED // 2, -other, other)
        turned = own * tl.load(turn) + other * tl.load(turn + ROTATED // 2)
        own = tl.where(at < ROTATED, turned, own)
    return own


@triton.jit
def rotate(
    layout: Pointer,
    qkv: Pointer,
    rotations: Pointer,
    ROTATED: tl.constexpr,
    SCALE: tl.constexpr,
    query_norm: Pointer,
    key_norm: Pointer,
    EPS: tl.constexpr,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    capacity: int,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    DIM2: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: rows, key heads."""
    row, kv_head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, DIM2)
    position, mask = field(layout, row, POSITION), at < DIM
    take_turn(OVERLAP)
    if position >= 0:
        qkv += row * (KV_HEADS * (SHARE + 2) * DIM)
        for each in tl.static_range(SHARE):
            head = (kv_head * SHARE + each) * DIM
            query = _turned(qkv + head, rotations, position, query_norm, EPS, ROTATED, DIM, DIM2)
            tl.store(queries + row * (KV_HEADS * SHARE * DIM) + head + at, query * SCALE, mask)
        qkv += (KV_HEADS * SHARE + kv_head) * DIM
        slot = field(layout, row, SLOT).to(tl.int64)
        place = _head(layout, row, capacity, KV_HEADS, DIM) + slot * (KV_HEADS * DIM) + at
        key = _turned(qkv, rotations, position, key_norm, EPS, ROTATED, DIM, DIM2)
        tl.store(keys + place, key, mask)
        tl.store(values + place, tl.load(qkv + KV_HEADS * DIM + at, mask), mask)


@triton.jit
def _prefetch(
    keys: Pointer,
    values: Pointer,
    start: tl.tensor,
    end: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Ask for both halves of a block's keys and values in the L2 cache, and do not wait."""
    each = tl.arange(0, 4 * BLOCK)
    at = tl.minimum(start + each // 4, end).to(tl.int64) * STRIDE + each % 2 * (DIM // 2)
    addresses = tl.where(each % 4 < 2, (keys + at).to(tl.int64), (values + at).to(tl.int64))
    code: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def attend_far(
    layout: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    lanes: Pointer,
    capacity: int,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    DIM2: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: groups of GROUP rows of one sequence, key heads, lanes.

    `lanes` [rows, heads, LANES, DIM + 4] gets each lane's weighted values, peak score and total
    weight. A block that a query does not see leaves all three exactly as they were.
    """
    first, lane, each = tl.program_id(0) * GROUP, tl.program_id(2), tl.arange(0, QUERIES)
    rows = first + tl.minimum(each // SHARE, GROUP - 1)
    far = tl.where(each < GROUP * SHARE, field(layout, rows, POSITION) + 1 - MAX_PATH, 0)
    start, end = lane * BLOCK, tl.max(far)
    head = _head(layout, first, capacity, KV_HEADS, DIM)
    if OVERLAP:  # noqa: SIM102 (this test is made as it compiles, and the next as it runs)
        if (start < end) & (first == 0):
            _prefetch(keys + head, values + head, start, end, KV_HEADS * DIM, DIM)
    take_turn(OVERLAP)
    if start < end:
        heads = (rows * KV_HEADS + tl.program_id(1)) * SHARE + each % SHARE
        at, live = tl.arange(0, DIM2)[None, :], far > start
        query = tl.load(queries + heads[:, None] * DIM + at, live[:, None] & (at < DIM), 0.0)
        peak, total = tl.full((QUERIES,), NOTHING, tl.float32), tl.zeros((QUERIES,), tl.float32)
        sums = tl.zeros((QUERIES, DIM2), tl.float32)
        oldest = far + (MAX_PATH - WINDOW)
        start += (
            tl.maximum(tl.min(tl.where(live, oldest, end)), 0) // (LANES * BLOCK) * (LANES * BLOCK)
        )
        while start < end:
            slots = start + tl.arange(0, BLOCK)
            places = head + slots[:, None].to(tl.int64) * (KV_HEADS * DIM) + at
            mask = (slots[:, None] < end) & (at < DIM)
            seen = (slots[None, :] < far[:, None]) & (slots[None, :] >= oldest[:, None])
            key, value = tl.load(keys + places, mask, 0.0), tl.load(values + places, mask, 0.0)
            scores = tl.where(seen, tl.dot(query, tl.trans(key), input_precision="tf32x3"), NOTHING)
            higher = tl.maximum(peak, tl.max(scores, 1))
            fade = tl.where(higher == peak, 1.0, tl.exp(peak - higher))
            weights = tl.where(seen, tl.exp(scores - higher[:, None]), 0.0)
            sums = sums * fade[:, None] + tl.dot(weights, value, input_precision="tf32x3")
            peak, total = higher, total * fade + tl.sum(weights, 1)
            start += LANES * BLOCK
        lines = lanes + (heads * LANES + lane) * (DIM + 4)
        tl.store(lines[:, None] + at, sums, live[:, None] & (at < DIM))
        tl.store(lines + DIM, peak, live)
        tl.store(lines + DIM + 1, total, live)


@triton.jit
def attend_near(
    layout: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    lanes: Pointer,
    out: Pointer,
    capacity: int,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    DIM: tl.constexpr,
    DIM2: tl.constexpr,
    WINDOW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend to the near keys, and add the lanes' shares. Grid: rows, key heads, SHARE."""
    row, at = tl.program_id(0), tl.arange(0, DIM2)
    position, prefix = field(layout, row, POSITION), field(layout, row, PREFIX)
    far = position + 1 - MAX_PATH
    near = far + tl.arange(0, MAX_PATH)
    drafted = field(layout, row, PATH + tl.maximum(near - prefix, 0))
    slots = tl.where(near < prefix, near, drafted).to(tl.int64)[:, None]
    places = _head(layout, row, capacity, KV_HEADS, DIM) + slots * (KV_HEADS * DIM) + at[None, :]
    take_turn(OVERLAP)
    if position >= 0:
        # Every load comes before the first sum, so that they wait for memory together.
        mask = (near[:, None] >= 0) & (at[None, :] < DIM)
        key, value = tl.load(keys + places, mask, 0.0), tl.load(values + places, mask, 0.0)
        head = (row * KV_HEADS + tl.program_id(1)) * SHARE + tl.program_id(2)
        query = tl.load(queries + head * DIM + at, at < DIM, 0.0)
        lane = tl.arange(0, LANES)
        lines, used = lanes + (head * LANES + lane) * (DIM + 4), lane * BLOCK < far
        peaks, totals = tl.load(lines + DIM, used, NOTHING), tl.load(lines + DIM + 1, used, 0.0)
        shares = tl.load(lines[:, None] + at[None, :], used[:, None] & (at[None, :] < DIM), 0.0)

        scores = tl.sum(key * query[None, :], 1)
        scores = tl.where((near >= 0) & (near > position - WINDOW), scores, NOTHING)
        peak = tl.maximum(tl.max(scores), tl.max(peaks))
        weights, fades = tl.exp(scores - peak), tl.exp(peaks - peak)
        sums = tl.sum(weights[:, None] * value, 0)
        sums += tl.sum(fades[:, None] * shares, 0)
        tl.store(out + head * DIM + at, sums / (tl.sum(weights) + tl.sum(fades * totals)), at < DIM)
