"""A tiny network that weighs what all drafters say about one node, and gives each token's chance.

Drafters that agree are right far more often than either claims alone, and a copy that the head
finds absurd is usually wrong. No fixed formula knows by how much, so a pack learns it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

KINDS = ("copy", "phrase", "head", "draft")
FEATURES = 4 * len(KINDS) + 6

Numbers = NDArray[np.float64]


class Evidence(NamedTuple):
    chances: Numbers  # [tokens, KINDS]: what each drafter gives each token
    trusts: Numbers  # [KINDS]: 0 for a drafter that was not asked
    seen: Numbers  # [tokens]: 1 if the text has the token
    noise: Numbers  # [tokens]: what sampling will add to its logit
    temperature: float
    depth: int


@numba.njit(cache=True)
def features(
    chances: Numbers,
    trusts: Numbers,
    seen: Numbers,
    noise: Numbers,
    temperature: float,
    depth: int,
) -> Numbers:
    """[tokens, FEATURES], each of about unit size."""
    found = np.empty((len(chances), FEATURES))
    for kind in range(len(KINDS)):
        best = chances[:, kind].max()
        for row in range(len(chances)):
            chance = min(chances[row, kind], 1.0)
            found[row, 4 * kind] = np.log1p(1000 * chance) / 4
            found[row, 4 * kind + 1] = -np.log(1.005 - chance) / 2
            found[row, 4 * kind + 2] = best
            found[row, 4 * kind + 3] = min(trusts[kind], 1.5)
    for row in range(len(chances)):
        found[row, -6], found[row, -5] = seen[row], min(noise[row], 6.0) / 2
        found[row, -4], found[row, -3] = min(temperature, 1.5), min(depth, 1)
        found[row, -2], found[row, -1] = min(depth, 4) / 4, 1.0
    return found


@numba.njit(cache=True)
def _chances(
    inner: NDArray[np.float32],
    outer: NDArray[np.float32],
    chances: Numbers,
    trusts: Numbers,
    seen: Numbers,
    noise: Numbers,
    temperature: float,
    depth: int,
) -> list[float]:
    found = features(chances, trusts, seen, noise, temperature, depth)
    odds, hidden = np.empty(len(found)), np.empty(len(outer))
    for row in range(len(found)):
        hidden[:] = 0
        for feature in range(FEATURES):
            for unit in range(len(outer)):
                hidden[unit] += found[row, feature] * inner[feature, unit]
        score = 0.0
        for unit in range(len(outer)):
            score += max(hidden[unit], 0.0) * outer[unit]
        odds[row] = np.exp(min(score, 30.0))
    total = 1 + odds.sum()  # the 1 stands for all other tokens
    return [each / total for each in odds]


@dataclass(frozen=True)
class Judge:
    kinds: tuple[str, ...]  # the drafters that it was fitted with
    inner: NDArray[np.float32]  # [FEATURES, units]
    outer: NDArray[np.float32]  # [units]

    def __post_init__(self) -> None:
        if self.inner.shape != (FEATURES, len(self.outer)):
            raise ValueError("its judge has the wrong shape")

    def chances(self, evidence: Evidence) -> list[float]:
        found: list[float] = _chances(self.inner, self.outer, *evidence)
        return found

    def warm_up(self) -> None:
        """Compile now, not inside a timed round."""
        one = np.zeros(1)
        self.chances(Evidence(np.zeros((1, len(KINDS))), np.zeros(len(KINDS)), one, one, 0.0, 0))
