"""Picks one token from a row of logits, as a pure function of the logits and the text so far.

Sampling is `argmax(logits / T + noise)`, with Gumbel noise keyed by seed, position and token.
Nothing is drawn from a running generator, so a pick is the same whether or not it was drafted,
and a drafter can look at the same noise.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NOISE_SPAN = 26.1  # 32-bit noise lies between -3.2 and 22.9, so a token further behind cannot win


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def pick(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """The token that follows `history`. logits: [vocabulary], left unchanged."""
        if self.repetition_penalty != 1:
            logits, seen, penalty = logits.copy(), np.asarray(history), self.repetition_penalty
            old = logits[seen]
            logits[seen] = np.where(old < 0, old * penalty, old / penalty)
        if self.temperature == 0:
            return int(logits.argmax())

        peak = np.float64(logits.max())
        tokens = np.flatnonzero(logits >= peak - NOISE_SPAN * self.temperature)
        scores = (logits[tokens] - peak) / self.temperature
        if 0 < self.top_k < len(tokens):
            kept = scores >= np.partition(scores, -self.top_k)[-self.top_k]
            tokens, scores = tokens[kept], scores[kept]
        if self.top_p < 1:
            ranked = np.sort(scores)[::-1]
            mass = np.exp(ranked).cumsum()
            kept = scores >= ranked[np.searchsorted(mass, self.top_p * mass[-1])]
            tokens, scores = tokens[kept], scores[kept]
        return int(tokens[(scores + self.noise(len(history), tokens)).argmax()])

    def noise(self, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        """The Gumbel noise of these tokens at a position."""
        digest = hashlib.blake2b(f"{self.seed} {position}".encode(), digest_size=8).digest()
        bits = tokens.astype(np.uint32)
        for key in np.frombuffer(digest, "<u4"):  # two rounds of MurmurHash3's finaliser
            bits ^= key
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
                bits = (bits ^ (bits >> shift)) * np.uint32(factor)
            bits ^= bits >> 16
        return -np.log(-np.log((bits + 0.5) / 2**32))
