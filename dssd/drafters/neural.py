"""What the exit head and the draft model share: slots for a tree, and drafts from logits."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from dssd.drafters.protocol import Draft
from dssd.kernels.layout import Layout, branches
from dssd.kernels.protocol import Floats
from dssd.sampling import Sampler
from dssd.tree import Node

CANDIDATES = 4
REACH = 7.0  # a token whose logit is further behind the best counts as having no chance


class Network(Protocol):
    sources: tuple[str, ...]  # of its first choice, and of the others if that differs
    coverage: float  # the chance that the model's pick is among its tokens

    @property
    def tokens(self) -> NDArray[np.int64]:
        """Those that its logits are for."""

    def start(self, prompt_ids: Sequence[int]) -> None: ...

    def commit(self, ids: Sequence[int]) -> None: ...

    def logits(self, nodes: Sequence[Node]) -> Floats | None:
        """[nodes, tokens], scaled to give the chance of being the greedy pick. None if it is out
        of room."""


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


class NeuralDrafter:
    costly = True

    def __init__(self, network: Network) -> None:
        self._network, self.sources = network, network.sources
        self._sampler, self._length = Sampler(), 0
        # For each node of this round, every token that has a chance. Not all are proposed.
        self.beliefs: dict[Node, Mapping[int, float]] = {}

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._length = sampler, len(prompt_ids)
        self._network.start(prompt_ids)

    def commit(self, ids: Sequence[int]) -> None:
        self._length += len(ids)
        self.beliefs.clear()
        self._network.commit(ids)

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        if (logits := self._network.logits(nodes)) is None:
            return [[] for _ in nodes]
        return [self._best(row, node) for row, node in zip(logits, nodes, strict=True)]

    def _best(self, logits: Floats, node: Node) -> list[Draft]:
        peak = logits.max()
        near = np.flatnonzero(logits >= peak - REACH)
        tokens, scores = self._network.tokens[near], logits[near] - peak
        if temperature := self._sampler.temperature:  # lean the way that the model's noise will
            scores = scores + temperature * self._sampler.noise(
                self._length + len(node.path), tokens
            )
            scores -= scores.max(initial=0)
        weights = np.exp(scores)
        ranked = np.argsort(-weights)[: 8 * CANDIDATES]
        chances = weights[ranked] * (self._network.coverage / max(weights.sum(), 1e-9))
        pairs = list(zip(tokens[ranked].tolist(), chances.tolist(), strict=True))
        self.beliefs[node] = dict(pairs)
        return [
            Draft(token, chance, self.sources[-1 if rank else 0])
            for rank, (token, chance) in enumerate(pairs[:CANDIDATES])
        ]
