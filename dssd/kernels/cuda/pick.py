"""`Sampler.pick` for every row of a pass, so that only ids have to leave the GPU."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from dssd.kernels import layout as columns
from dssd.kernels.cuda.rows import MAX_PATH, PATH, POSITION, PREFIX, SLOT, TOKEN, Pointer, field
from dssd.sampling import Sampler

SETTINGS = tl.constexpr(5)  # float32 values, which the rows' two keys each follow
LARGEST = float(np.finfo(np.float32).max)


@triton.jit
def _penalize(logits: Pointer, tokens: tl.tensor, mask: tl.tensor, penalty: tl.tensor) -> None:
    old = tl.load(logits + tokens, mask, 0.0)
    tl.debug_barrier()  # a token may be listed twice
    tl.store(logits + tokens, tl.where(old < 0, old * penalty, old / penalty), mask)


@triton.jit
def _noise(tokens: tl.tensor, keys: Pointer) -> tl.tensor:
    bits = tokens.to(tl.uint32)
    for index in tl.static_range(2):
        bits ^= tl.load(keys + index).to(tl.uint32, bitcast=True)
        bits = (bits ^ (bits >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
        bits = (bits ^ (bits >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
        bits ^= bits >> 16
    # Near 1, a float32 is too coarse for a logarithm, so a series in the distance takes over.
    rest = ((bits ^ tl.full((), 0xFFFFFFFF, tl.uint32)).to(tl.float32) + 0.5) * 2.0**-32
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest / 4)))
    return -tl.log(tl.where(rest < 0.03, series, -tl.log((bits.to(tl.float32) + 0.5) * 2.0**-32)))


@triton.jit
def _gaps(logits: Pointer, tokens: tl.tensor, peak: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return peak - tl.load(logits + tokens, tokens < VOCAB, -float("inf"))


@triton.jit
def _mass(
    logits: Pointer,
    peak: tl.tensor,
    reach: tl.tensor,
    coldness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Of the tokens within `reach` of the peak. With a coldness of 0, that is their number."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        gaps = _gaps(logits, start + tl.arange(0, BLOCK), peak, VOCAB)
        total += tl.where(gaps <= reach, tl.exp(-tl.minimum(gaps, reach) * coldness), 0.0)
    return tl.sum(total)


@triton.jit
def _narrow(
    logits: Pointer,
    peak: tl.tensor,
    reach: tl.tensor,
    coldness: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The least reach that holds the wanted mass. Positive floats sort as their bits do."""
    low, high = tl.zeros((), tl.int32), reach.to(tl.int32, bitcast=True)
    while low < high:
        middle = low + (high - low) // 2
        mass = _mass(logits, peak, middle.to(tl.float32, bitcast=True), coldness, VOCAB, BLOCK)
        low, high = tl.where(mass < wanted, middle + 1, low), tl.where(mass < wanted, high, middle)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def pick(
    layout: Pointer,
    logits: Pointer,
    settings: Pointer,
    seen: Pointer,
    picks: Pointer,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: rows. The penalty is applied in place. Logits that are not finite give -1."""
    row = tl.program_id(0)
    logits += row * VOCAB
    temperature, top_k = tl.load(settings), tl.load(settings + 1)
    top_p, penalty = tl.load(settings + 2), tl.load(settings + 3)
    if penalty != 1:
        steps = tl.arange(0, MAX_PATH)
        on_path = steps <= field(layout, row, POSITION) - field(layout, row, PREFIX)
        above = tl.where(on_path, field(layout, row, PATH + steps) - field(layout, 0, SLOT), 0)
        drafts = field(layout, above, TOKEN)
        _penalize(logits, drafts, on_path & (tl.load(seen + drafts) == 0), penalty)
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            _penalize(logits, tokens, tl.load(seen + tokens, tokens < VOCAB, 0) != 0, penalty)
        tl.debug_barrier()

    peak, choice = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < VOCAB, -float("inf"))
        scores = tl.where(scores == scores, scores, float("inf"))  # a maximum would skip a NaN
        top, index = tl.max(scores, 0, return_indices=True)
        peak, choice = tl.maximum(peak, top), tl.where(top > peak, start + index, choice)

    if temperature > 0:
        reach, coldness = tl.full((), 3e38, tl.float32), 1 / temperature
        if top_k > 0:
            reach = _narrow(logits, peak, reach, tl.zeros((), tl.float32), top_k, VOCAB, BLOCK)
        if top_p < 1:
            wanted = top_p * _mass(logits, peak, reach, coldness, VOCAB, BLOCK)
            reach = _narrow(logits, peak, reach, coldness, wanted, VOCAB, BLOCK)
        reach = tl.minimum(reach, tl.load(settings + 4))
        best = tl.full((), -float("inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            tokens = start + tl.arange(0, BLOCK)
            gaps = _gaps(logits, tokens, peak, VOCAB)
            scores = _noise(tokens, settings + SETTINGS + 2 * row) - gaps * coldness
            scores = tl.where(gaps <= reach, scores, -float("inf"))
            top, index = tl.max(scores, 0, return_indices=True)
            best, choice = tl.maximum(best, top), tl.where(top > best, start + index, choice)
    tl.store(picks + row, tl.where(tl.abs(peak) < float("inf"), choice, -1))


class PickBuffers:
    """The sampler and the text are data, so no setting needs another kernel."""

    def __init__(self, max_rows: int, vocabulary: int, device: torch.device) -> None:
        self._staged = np.zeros(SETTINGS.value + 2 * max_rows, np.float32)
        self.settings = torch.zeros(len(self._staged), device=device)
        self.seen = torch.zeros(vocabulary, dtype=torch.int8, device=device)
        self.picks = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self.block = min(8192, triton.next_power_of_2(vocabulary))

    def fill(self, layout: columns.Layout, sampler: Sampler, text: Sequence[int]) -> None:
        settings = sampler.temperature, sampler.top_k, sampler.top_p, sampler.repetition_penalty
        self._staged[: SETTINGS.value] = [min(each, LARGEST) for each in (*settings, sampler.reach)]
        if sampler.temperature:
            self._staged[0] = max(self._staged[0], 1e-30)  # which has a reciprocal
            keys = [sampler.keys(at + 1) for at in layout[:, columns.POSITION].tolist()]
            self._staged.view(np.uint32)[SETTINGS.value :][: 2 * len(keys)] = np.concatenate(keys)
        self.settings.copy_(torch.from_numpy(self._staged), non_blocking=True)
        if sampler.repetition_penalty != 1:
            seen = np.zeros(len(self.seen), np.int8)
            seen[text[: layout[0, columns.PREFIX]]] = 1
            self.seen.copy_(torch.from_numpy(seen), non_blocking=True)
