"""Merges the drafters' guesses into one tree, as large as pays.

Time has a price in tokens: the pace at which this run has been producing them. A row, or a call
to a costly drafter, is bought when the tokens that it is expected to add are worth more than that.
"""

import heapq
import statistics
import time
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, count

from dssd.drafters.costs import PassCosts
from dssd.drafters.protocol import Draft, Drafter
from dssd.errors import InputError
from dssd.model.runner import MAX_TREE
from dssd.sampling import Sampler
from dssd.tree import Node, Tree

UNLIKELY = 0.03  # no path below this is worth a row
WAVE_YIELD = 0.35  # tokens that a costly drafter adds at a node where the others have no idea
MEMORY = 0.98  # how much of a running total each update keeps
PRIOR = 2.0  # the imagined right guesses that a drafter starts with


class _Account:
    """One drafter, what it has said this round, and how it has done in this run."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.drafts: dict[Node, Sequence[Draft]] = {}
        self._calls: deque[float] = deque([0.0] * 2, maxlen=5)  # so one slow call is not the end
        self._promised = self._kept = 0.0

    @property
    def trust(self) -> float:
        """Right guesses over the number that its probabilities promised."""
        return (self._kept + PRIOR) / (self._promised + PRIOR)

    @property
    def seconds(self) -> float:
        return statistics.median(self._calls)

    def ask(self, nodes: Sequence[Node]) -> None:
        start = time.perf_counter()
        self.drafts.update(zip(nodes, self.drafter.propose(nodes), strict=True))
        self._calls.append(time.perf_counter() - start)

    def settle(self, node: Node, pick: int) -> None:
        """Every guess at a node that was reached can be marked, also those left out of the tree."""
        drafts = self.drafts.get(node, ())
        self._promised = MEMORY * self._promised + sum(draft.probability for draft in drafts)
        self._kept = MEMORY * self._kept + any(draft.token == pick for draft in drafts)


class Planner:
    """Serves one run. With no drafters, every tree is its root: that is plain decoding."""

    def __init__(self, drafters: Sequence[Drafter], costs: PassCosts, vocabulary: int) -> None:
        self._accounts = [_Account(d) for d in sorted(drafters, key=lambda d: d.costly)]
        self._costs, self._vocabulary = costs, vocabulary
        self._tokens, self._seconds = 5.0, 4 * costs.seconds(1, 0)  # a first guess at the pace

    def start(self, prompt_ids: Sequence[int], sampler: Sampler, first: int) -> None:
        for account in self._accounts:
            account.drafter.start(prompt_ids, sampler)
            account.drafter.commit([first])

    def plan(self, root: Node, prefix: int, max_depth: int) -> Tree:
        nodes = self._grow(root, prefix, max_depth)
        for account in self._accounts:
            while account.drafter.costly and (wave := self._wave(account, nodes, max_depth)):
                account.ask(wave)
                nodes = self._grow(root, prefix, max_depth)
        return Tree(nodes, prefix)

    def commit(self, path: Sequence[Node], ids: Sequence[int], seconds: float) -> None:
        """The round took `seconds`, and the model picked ids[i] at path[i]."""
        self._tokens = MEMORY * self._tokens + len(ids)
        self._seconds = MEMORY * self._seconds + seconds
        for account in self._accounts:
            for node, pick in zip(path, ids, strict=True):
                account.settle(node, pick)
            account.drafts.clear()
            account.drafter.commit(ids)

    def _price(self, seconds: float) -> float:
        return seconds * self._tokens / self._seconds

    def _grow(self, root: Node, prefix: int, max_depth: int) -> list[Node]:
        """Take the likeliest paths first, and cut the list where its profit peaks."""
        nodes: list[Node] = []
        frontier, order = [(-1.0, 0, root)], count(1)
        while frontier and len(nodes) < max(self._costs.empty):
            node = heapq.heappop(frontier)[-1]
            nodes.append(node)
            if len(node.path) < max_depth:
                for token, (chance, source) in self._merge(node).items():
                    if (probability := node.probability * chance) >= UNLIKELY:
                        child = node.child(token)
                        child.probability, child.source = probability, source
                        heapq.heappush(frontier, (-probability, next(order), child))
        expected = accumulate(node.probability for node in nodes)
        profits = [
            tokens - self._price(self._costs.seconds(rows, prefix))
            for rows, tokens in enumerate(expected, 1)
        ]
        return nodes[: profits.index(max(profits)) + 1]

    def _merge(self, node: Node) -> dict[int, tuple[float, str]]:
        """Each token's chance after a node, and its source: whichever gave it the most.

        A drafter shares out what the ones before it left, so the chances sum to at most one.
        """
        chances: dict[int, float] = {}
        credit: dict[int, tuple[float, str]] = {}
        left = 1.0
        for account in self._accounts:
            if not account.drafter.costly and node not in account.drafts:
                account.ask([node])
            if drafts := account.drafts.get(node):
                claimed = sum(draft.probability for draft in drafts)
                share = left * min(account.trust, 0.99 / max(claimed, 1e-9))
                for draft in drafts:
                    if not 0 <= (token := int(draft.token)) < self._vocabulary:
                        raise InputError(f"A drafter proposed {token}, which is no token's id.")
                    chances[token] = chances.get(token, 0) + share * draft.probability
                    credit[token] = max(
                        credit.get(token, (0, "")), (draft.probability, draft.source)
                    )
                left -= share * claimed
        return {token: (chance, credit[token][1]) for token, chance in chances.items()}

    def _wave(self, account: _Account, nodes: Sequence[Node], max_depth: int) -> list[Node]:
        """The nodes to ask a costly drafter about next. None, if the call would not pay."""
        asked = account.drafts
        openings = {
            node: node.probability * (1 - sum(chance for chance, _ in self._merge(node).values()))
            for node in nodes
            if node not in asked
            and (node.parent is None or node.parent in asked)
            and len(node.path) < max_depth
        }
        wave = list(openings)[: MAX_TREE - len(asked)]
        gain = WAVE_YIELD * account.trust * sum(openings[node] for node in wave)
        alone = len(self._accounts) == 1 and not asked  # picked alone, it is there to be watched
        return wave if alone or gain > self._price(account.seconds) else []
