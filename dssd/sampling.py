"""Picks one token from a row of logits, as a pure function of the logits and the text so far.

Sampling is `argmax(logits / T + noise)`, which with Gumbel noise gives each token exactly its
softmax probability. The noise is a hash of seed, position and token. At T = 1:

    token    logit    noise    sum
    "fox"     2.0     -0.4     1.6
    "cat"     1.5      0.9     2.4   ← the pick, with this seed at this position

Nothing is drawn from a running generator, so "cat" is the pick whether or not it was drafted.
A draft is simply right or wrong, so no rejection sampling is needed, and a drafter can look at the
same noise.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit
from dssd.errors import InputError

NOT_FINITE = "The model's logits are not finite numbers, so its weights or settings are damaged."

LOWEST = np.finfo(np.float32).min
MARGIN = 1e-3  # far more than float64 can lose in a score
Floats = NDArray[np.float32]
Keys = tuple[int, int]  # what the noise at one position is hashed with


@lru_cache(maxsize=64)  # every node of a tree's level asks for the same
def _keys(seed: int, position: int) -> Keys:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return struct.unpack("<II", digest)


@cached_jit(inline="always")
def _hash(keys: Keys, token: int) -> int:
    """Two rounds of MurmurHash3's finaliser."""
    for key in keys:
        token = (token ^ key) & 0xFFFFFFFF  # which lets the compiler use lanes of 32 bits
        token = (token ^ (token >> 16)) * 0x85EBCA6B & 0xFFFFFFFF
        token = (token ^ (token >> 13)) * 0xC2B2AE35 & 0xFFFFFFFF
        token ^= token >> 16
    return token


@cached_jit()
def noise(keys: Keys, token: int) -> float:
    return -math.log(-math.log((_hash(keys, token) + 0.5) / 2**32))


@cached_jit(inline="always")
def _may_reach(logit: float, score: float, temperature: float, keys: Keys, token: int) -> bool:
    """No noise is above 23, and one hash in 4,096 gives over 8.4. So few need the logarithms."""
    lucky = (logit >= (score - 23.0) * temperature) & (_hash(keys, token) >= 0xFFF00000)
    return lucky | (logit >= (score - 8.4) * temperature)


@cached_jit()
def _within_reach(
    logits: Floats, floor: float, peak: float, score: float, temperature: float, keys: Keys
) -> NDArray[np.bool_]:
    """Of the whole vocabulary, so it has no branch. Scores are counted from the logit `peak`."""
    found = np.empty(len(logits), np.bool_)
    for token in range(len(logits)):
        logit = np.float64(logits[token])
        found[token] = (logit >= floor) & _may_reach(logit - peak, score, temperature, keys, token)
    return found


@cached_jit()
def _best_of(
    logits: Floats, choice: int, others: NDArray[np.intp], temperature: float, keys: Keys
) -> int:
    peak, best = np.float64(logits[choice]), noise(keys, choice)
    for token in others:
        if _may_reach(logits[token] - peak, best, temperature, keys, token):
            score = (logits[token] - peak) / temperature + noise(keys, token)
            if score > best:
                choice, best = token, score
    return choice


def _noisiest(logits: Floats, floor: float, temperature: float, keys: Keys) -> int:
    """The argmax of score and noise, among the logits from `floor` up."""
    top = int(logits.argmax())
    near = _within_reach(logits, floor, logits.item(top), noise(keys, top), temperature, keys)
    return int(_best_of(logits, top, np.flatnonzero(near), temperature, keys))


@cached_jit()
def _reaching(
    logits: Floats,
    tokens: NDArray[np.intp],
    peak: float,
    score: float,
    temperature: float,
    keys: Keys,
) -> NDArray[np.intp]:
    reach = [(logits[at] - peak) / temperature + noise(keys, at) >= score for at in tokens]
    return tokens[np.array(reach, np.bool_)]


def _noisy_contenders(
    low: Floats, high: Floats, reach: float, temperature: float, keys: Keys
) -> NDArray[np.intp]:
    """Those that may be the peak, or beat the best of the tokens that min-p is sure to keep."""
    peak, sure = float(low.max()), float(high.max()) - reach + MARGIN
    leader, best = _noisiest(low, sure, temperature, keys), -math.inf
    if low.item(leader) >= sure:
        best = (low.item(leader) - peak) / temperature + noise(keys, leader) - MARGIN
    near = _within_reach(high, peak - reach - MARGIN, peak, best, temperature, keys)
    noisy = _reaching(high, np.flatnonzero(near), peak, best, temperature, keys)
    return np.concatenate([noisy, np.flatnonzero(high >= peak)])


@cached_jit()
def masked(logits: Floats, allowed: NDArray[np.bool_]) -> Floats:
    """As `np.where`, which takes ten times as long."""
    kept = np.empty(len(logits), np.float32)
    for token in range(len(logits)):
        logit = logits[token]
        kept[token] = logit if allowed[token] else np.float32(-np.inf)
    return kept


def only_token(allowed: NDArray[np.bool_]) -> int | None:
    """If a mask allows just one."""
    return int(allowed.argmax()) if np.count_nonzero(allowed) == 1 else None


class Constraint(Protocol):
    """What a schema leaves open, after the answer so far."""

    end_ids: frozenset[int]

    def allowed(self, answer: Sequence[int]) -> NDArray[np.bool_]: ...

    def forced_text(self, answer: Sequence[int]) -> list[int]: ...


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    # These count only the answer's tokens, which come after `prompt_length`.
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_length: int = 0
    constraint: Constraint | None = field(default=None, compare=False)
    # It is shown the model's own logits, and the pick.
    report: Callable[[Floats, int], None] | None = field(default=None, compare=False)

    def settings(self) -> dict[str, float]:
        """The usual ones, and the further penalties if they are on."""
        usual = "temperature", "top_k", "top_p", "repetition_penalty", "seed", "min_p"
        further = filter(vars(self).get, ("frequency_penalty", "presence_penalty"))
        return {name: vars(self)[name] for name in (*usual, *further)}

    def pick(self, logits: Floats, history: Sequence[int]) -> int:
        """The token that follows `history`. logits: [vocabulary], left unchanged."""
        scores = self._penalised(logits, history)
        token = int(scores.argmax())  # or the first NaN
        if not math.isfinite(scores[token]):
            raise InputError(NOT_FINITE)
        if self.temperature:
            keys = self.keys(len(history))
            token = _noisiest(scores, self._floor(scores), float(self.temperature), keys)
        if self.report:
            self.report(logits, token)
        return token

    def only_choice(self, history: Sequence[int]) -> int | None:
        """The token that follows `history` whatever the logits are, if a schema leaves just one."""
        if not self.constraint:
            return None
        return only_token(self.constraint.allowed(history[self.prompt_length :]))

    @property
    def needs_every_logit(self) -> bool:
        """Top-p divides by their total, unless top-k has cut them first."""
        return bool(self.report) or (self.temperature > 0 and self.top_p < 1 and not self.top_k)

    @property
    def follows_the_answer(self) -> bool:
        """Whether it needs more for each row than a device's own picker is given."""
        return bool(
            self.frequency_penalty or self.presence_penalty or self.constraint or self.report
        )

    def contenders(self, low: Floats, high: Floats, history: Sequence[int]) -> NDArray[np.intp]:
        """Given bounds on each logit, the tokens that `pick` needs. It gives the same with -inf
        for any others. Penalties and masks keep numbers in order, so bounds stay bounds."""
        low, high = self._penalised(low, history), self._penalised(high, history)
        if self.temperature == 0:
            return np.flatnonzero(high >= low.max())
        if count := min(self.top_k, len(low)):
            return np.flatnonzero(high >= max(np.partition(low, -count)[-count], LOWEST))
        keys = self.keys(len(history))
        return _noisy_contenders(low, high, self.reach, float(self.temperature), keys)

    def keys(self, position: int) -> Keys:
        return _keys(self.seed, position)

    @property
    def reach(self) -> float:
        """How far below the best logit min-p keeps a token."""
        return -self.temperature * math.log(self.min_p) if self.min_p else math.inf

    def _penalised(self, logits: Floats, history: Sequence[int]) -> Floats:
        if (penalty := self.repetition_penalty) != 1:
            logits, seen = logits.copy(), np.fromiter(history, np.intp, len(history))
            old = logits[seen]
            logits[seen] = np.where(old < 0, old * penalty, old / penalty)
        if self.frequency_penalty or self.presence_penalty:
            answer = np.array(history[self.prompt_length :], np.intp)
            logits, (seen, counts) = logits.copy(), np.unique(answer, return_counts=True)
            logits[seen] -= self.frequency_penalty * counts + self.presence_penalty
        if self.constraint:
            allowed = self.constraint.allowed(history[self.prompt_length :])
            logits = masked(logits, allowed)
        return logits

    def _floor(self, logits: Floats) -> float:
        """The lowest logit that top-k, top-p and min-p keep."""
        floor = -math.inf
        if 0 < self.top_k < len(logits):
            floor = float(np.partition(logits, -self.top_k)[-self.top_k])
        if self.top_p < 1:
            kept = logits if floor == -math.inf else logits[logits >= floor]
            weights = np.exp((kept - kept.max()) / np.float32(max(self.temperature, 1e-30)))
            total = weights.sum(dtype=np.float64)
            # Lighter tokens cannot add up to what top-p drops, so they need not be sorted.
            heavy = np.flatnonzero(
                weights >= np.float32(0.5 * (1 - self.top_p) * total / len(kept))
            )
            heavy = heavy[np.argsort(kept[heavy])[::-1]]
            last = np.searchsorted(weights[heavy].cumsum(dtype=np.float64), self.top_p * total)
            floor = float(kept[heavy[min(int(last), len(heavy) - 1)]])
        return max(floor, float(logits.max()) - self.reach) if self.min_p else floor
