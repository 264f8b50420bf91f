"""Drafts what usually followed the last few tokens in text that the model wrote earlier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit
from dssd.drafters.protocol import SOURCES, Draft
from dssd.drafters.tree import Node
from dssd.pack.phrases import LONGEST, Phrases
from dssd.sampling import Sampler

CANDIDATES = 4
SAMPLES = 64  # of one length's matches, evenly spaced, so that the work is bounded
# Matches of one length give a token count / (total + DOUBT + VARIETY * kinds of token) of the
# probability that longer ones left. The scorer corrects these rough figures.
DOUBT, VARIETY = 0.5, 1.0


@cached_jit()
def _first_at_least(
    ids: NDArray[Any], order: NDArray[np.int32], low: int, high: int, back: int, token: int
) -> int:
    while low < high:
        middle = (low + high) // 2
        if ids[order[middle] - back] < token:
            low = middle + 1
        else:
            high = middle
    return low


@cached_jit()
def _followers(
    ids: NDArray[Any], order: NDArray[np.int32], tail: tuple[int, ...]
) -> list[tuple[int, float]]:
    """The likeliest tokens after `tail`, with their probabilities."""
    ranges = [(0, len(order))]
    for back in range(1, len(tail) + 1):
        (low, high), token = ranges[-1], tail[len(tail) - back]
        low = _first_at_least(ids, order, low, high, back, token)
        high = _first_at_least(ids, order, low, high, back, token + 1)
        if low == high:
            break
        ranges.append((low, high))

    tokens, probabilities = np.full(LONGEST * SAMPLES, -1), np.zeros(LONGEST * SAMPLES)
    known, left, matches = 0, 1.0, 0
    for low, high in ranges[:0:-1]:
        if high - low == matches or left < 0.05:  # it has nothing to add
            continue
        matches = high - low
        size = min(matches, SAMPLES)
        counts = np.zeros(known + size, np.int64)
        for token in ids[order[low + np.arange(size) * matches // size]]:
            at = 0
            while at < known and tokens[at] != token:
                at += 1
            tokens[at], known = token, max(known, at + 1)
            counts[at] += 1
        weight = left / (size + DOUBT + VARIETY * np.count_nonzero(counts))
        for at in range(known):
            probabilities[at] += weight * counts[at]
        left -= weight * size

    best = []
    for _ in range(min(CANDIDATES, known)):
        at = int(probabilities[:known].argmax())
        best.append((tokens[at], probabilities[at]))
        probabilities[at] = -1
    return best


class PhraseDrafter:
    sources: tuple[str, ...] = SOURCES["phrase"]
    costly = False

    def __init__(self, phrases: Phrases) -> None:
        self._ids, self._order = phrases.ids, phrases.order
        self.start([], Sampler())

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._tail: tuple[int, ...] = (-1,) * LONGEST
        self.commit(prompt_ids)

    def commit(self, ids: Sequence[int]) -> None:
        self._tail = (*self._tail, *ids)[-LONGEST:]

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        tails = ((self._tail + node.path)[-LONGEST:] for node in nodes)
        found = (_followers(self._ids, self._order, tail) for tail in tails)
        return [
            [Draft(token, probability, "phrase") for token, probability in best] for best in found
        ]
