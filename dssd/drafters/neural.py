"""What the exit head and the draft model share: slots for a tree, and drafts from logits."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dssd.compiling import cached_jit
from dssd.drafters.protocol import Draft
from dssd.drafters.tree import Node
from dssd.kernels.layout import Layout, branches
from dssd.kernels.protocol import Floats
from dssd.sampling import Keys, Sampler, masked, noise

CANDIDATES, SCORED = 4, 32  # tokens that are proposed, and that the scorer is told of
REACH = 7.0  # a token whose logit is further behind the best counts as having no probability


class Network(Protocol):
    sources: tuple[str, ...]  # of its first choice, and of the others if that differs
    coverage: float  # the probability that the model's pick is among its tokens
    fastest_call: float  # seconds, in any run so far

    @property
    def tokens(self) -> NDArray[np.int64]:
        """Those that its logits are for."""

    def rewind(self, ids: Sequence[int]) -> None:
        """Keep only as much of its cache as these ids start with."""

    def read_to(self, ids: Sequence[int]) -> None:
        """Extend its cache to this start of a prompt, which the model has read."""

    def start(self, prompt_ids: Sequence[int]) -> None: ...

    def commit(self, ids: Sequence[int]) -> None: ...

    def logits(self, nodes: Sequence[Node]) -> Floats | None:
        """[nodes, tokens], scaled to give the probability of being the greedy pick. None if it is
        out of room."""


class Slots:
    """Where this round's nodes are in a drafter's cache, after `prefix` tokens."""

    def __init__(self, prefix: int) -> None:
        self.prefix = prefix
        self._paths: dict[tuple[int, ...], tuple[int, ...]] = {}  # by the nodes' own paths

    def place(self, nodes: Sequence[Node]) -> Layout:
        paths = self._paths
        for node in nodes:
            above = paths[node.path[:-1]] if node.path else ()
            paths[node.path] = (*above, self.prefix + len(paths))
        return branches([n.token for n in nodes], [paths[n.path] for n in nodes], self.prefix)

    def along(self, ids: Sequence[int]) -> tuple[int, ...]:
        """The slots of the root and of as many of these tokens after it as were placed."""
        starts = (tuple(ids[:length]) for length in range(len(ids), -1, -1))
        return next((self._paths[start] for start in starts if start in self._paths), ())


@cached_jit()
def _likeliest(
    logits: Floats, tokens: NDArray[np.int64], coverage: float, temperature: float, keys: Keys
) -> tuple[list[int], list[float]]:
    """The best tokens in order, and their probabilities, with the noise that the model will add."""
    peak = np.float32(-np.inf)
    for logit in logits:
        if logit > peak:
            peak = logit
    rows, scores = np.zeros(SCORED + 1, np.int64), np.full(SCORED + 1, -np.inf)
    kept, total = 0, 0.0
    for row in range(len(logits)):
        if logits[row] > peak - REACH:
            score = np.float64(logits[row] - peak)
            if temperature:
                score += min(temperature, 8.0) * noise(keys, tokens[row])
            total += np.exp(score)
            at, kept = kept, min(kept + 1, SCORED)
            while at and scores[at - 1] < score:
                rows[at], scores[at] = rows[at - 1], scores[at - 1]
                at -= 1
            rows[at], scores[at] = row, score
    probabilities = [coverage * np.exp(score) / total for score in scores[:kept]]
    return [tokens[row] for row in rows[:kept]], probabilities


class NeuralDrafter:
    costly = True

    def __init__(self, network: Network) -> None:
        self.network, self.sources = network, network.sources
        self._by_rank = (self.sources[0], *self.sources[-1:] * (CANDIDATES - 1))
        self._sampler, self._length, self._answer = Sampler(), 0, list[int]()
        # For each node of this round, every token that has a probability. Not all are proposed.
        self.distributions: dict[Node, Mapping[int, float]] = {}

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._length, self._answer = sampler, len(prompt_ids), []
        self.network.rewind(prompt_ids)
        self.network.read_to(prompt_ids)
        self.network.start(prompt_ids)

    def commit(self, ids: Sequence[int]) -> None:
        self._length += len(ids)
        self._answer += ids
        self.distributions.clear()
        self.network.commit(ids)

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        if (logits := self.network.logits(nodes)) is None:
            return [[] for _ in nodes]
        temperature, drafts = float(self._sampler.temperature), []
        for row, node in zip(logits, nodes, strict=True):
            if constraint := self._sampler.constraint:
                allowed = constraint.allowed([*self._answer, *node.path])[self.network.tokens]
                row = masked(row, allowed)
            keys = self._sampler.keys(self._length + len(node.path)) if temperature else (0, 0)
            tokens, probabilities = _likeliest(
                row, self.network.tokens, self.network.coverage, temperature, keys
            )
            self.distributions[node] = dict(zip(tokens, probabilities, strict=True))
            drafts.append(list(map(Draft, tokens, probabilities, self._by_rank)))
        return drafts
