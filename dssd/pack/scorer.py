"""A tiny network that turns what all drafters say about one node into each token's probability.

Drafters that agree are right far more often than either claims alone, and a copy that the head
finds absurd is usually wrong. No fixed formula knows by how much, so a pack learns it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit

KINDS = ("copy", "phrase", "head", "draft")
FEATURES = 4 * len(KINDS) + 6

# Evidence is one table, since a call into compiled code pays for each argument. It has a column for
# each token, and a last one for the node. Its first rows are what each of KINDS gives the token,
# then that drafter's trust, or 0 if it was not asked. The two others hold:
SEEN = len(KINDS)  # 1 if the text has the token; then the node's depth
NOISE = SEEN + 1  # what sampling will add to its logit; then the temperature
Evidence = NDArray[np.float64]


@cached_jit()
def features(evidence: Evidence) -> NDArray[np.float32]:
    """[tokens, FEATURES], each of about unit size."""
    found = np.empty((evidence.shape[1] - 1, FEATURES), np.float32)
    for kind in range(len(KINDS)):
        best = evidence[kind, :-1].max()
        for row in range(len(found)):
            probability = min(evidence[kind, row], 1.0)
            found[row, 4 * kind] = np.log1p(1000 * probability) / 4
            found[row, 4 * kind + 1] = -np.log(1.005 - probability) / 2
            found[row, 4 * kind + 2] = best
            found[row, 4 * kind + 3] = min(evidence[kind, -1], 1.5)
    depth, temperature = evidence[SEEN, -1], evidence[NOISE, -1]
    for row in range(len(found)):
        found[row, -6] = evidence[SEEN, row] or evidence[0, row] > 0  # copy also has the prediction
        found[row, -5] = min(evidence[NOISE, row], 6.0) / 2
        found[row, -4], found[row, -3] = min(temperature, 1.5), min(depth, 1)
        found[row, -2], found[row, -1] = min(depth, 4) / 4, 1.0
    return found


@cached_jit(fastmath=True)
def _probabilities(
    inner: NDArray[np.float32], outer: NDArray[np.float32], evidence: Evidence
) -> list[float]:
    found = features(evidence)
    odds, hidden = np.empty(len(found)), np.empty(len(outer), np.float32)
    for row in range(len(found)):
        hidden[:] = 0
        for feature in range(FEATURES):
            value = found[row, feature]
            for unit in range(len(outer)):
                hidden[unit] += value * inner[feature, unit]
        score = 0.0
        for unit in range(len(outer)):
            score += max(hidden[unit], 0.0) * outer[unit]
        odds[row] = np.exp(min(score, 30.0))
    total = 1 + odds.sum()  # the 1 stands for all other tokens
    return [each / total for each in odds]


@dataclass(frozen=True)
class Scorer:
    kinds: tuple[str, ...]  # the drafters that it was fitted with
    inner: NDArray[np.float32]  # [FEATURES, units]
    outer: NDArray[np.float32]  # [units]

    def __post_init__(self) -> None:
        if self.inner.shape != (FEATURES, len(self.outer)):
            raise ValueError("its scorer has the wrong shape")

    def probabilities(self, evidence: Evidence) -> list[float]:
        found: list[float] = _probabilities(self.inner, self.outer, evidence)
        return found
