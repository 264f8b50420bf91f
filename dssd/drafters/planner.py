"""Grows the drafters' guesses into one tree, as large as pays.

Time has a price in tokens: the pace at which this run has been producing them. A row, or a call
to a costly drafter, is bought when the tokens that it is expected to add are worth more than that.
"""

import heapq
from collections.abc import Collection, Sequence
from itertools import count

from dssd.drafters.costs import CostTracker, RunningCosts
from dssd.drafters.panel import MEMORY, Account, Panel
from dssd.drafters.protocol import Drafter
from dssd.kernels.layout import MAX_PATH
from dssd.model.runner import MAX_TREE
from dssd.tree import Node, Tree

UNLIKELY = 0.02  # no path below this is worth a row, even a free one
NODE_SECONDS = 30e-6  # of Python for each node, which counts where a pass takes a millisecond
WAVE_YIELD = 0.35  # tokens that a costly drafter adds at a node where the others have no idea


class Planner:
    """Serves one run. With no drafters, every tree is its root: that is plain decoding."""

    def __init__(self, panel: Panel, costs: CostTracker, pinned: Collection[Drafter] = ()) -> None:
        """A `pinned` drafter is there to be studied, so it is asked in every round."""
        self.panel, self.costs, self._pinned = panel, RunningCosts(costs), pinned
        self._costly = [account for account in panel.accounts if account.drafter.costly]
        # A first guess at the pace, which fades: 6 tokens in the time of 4 plain passes.
        self._tokens, self._seconds, self._guessed_passes = 6.0, 0.0, 4.0

    def plan(self, root: Node, prefix: int, max_depth: int) -> Tree:
        if not self.panel.accounts or not max_depth:
            return Tree([root], prefix)
        costs = self.costs.by_rows(prefix)
        pace = self._tokens / (self._seconds + self._guessed_passes * self.costs.plain_pass)
        prices = [pace * seconds for seconds in costs]
        least = max(UNLIKELY, pace * NODE_SECONDS)
        nodes, asking = [root], True
        while asking:
            asking = False
            for account in self._costly:
                if wave := self._wave(account, nodes, max_depth, pace):
                    self.panel.ask(account, wave)
                    nodes, asking = self._grow(root, prices, least, max_depth), True
        if not any(account.drafts for account in self._costly):
            nodes = self._grow(root, prices, least, max_depth)
        return Tree(nodes, prefix)

    def commit(self, path: Sequence[Node], ids: Sequence[int], seconds: float) -> None:
        """The round took `seconds`, and the model picked ids[i] at path[i]."""
        self._tokens = MEMORY * self._tokens + len(ids)
        self._seconds = MEMORY * self._seconds + seconds
        self._guessed_passes *= MEMORY
        self.panel.settle(path, ids)
        self.panel.commit(ids)

    def _grow(
        self, root: Node, prices: Sequence[float], least: float, max_depth: int
    ) -> list[Node]:
        """Take the likeliest paths first, and cut the list where its profit peaks."""
        nodes: list[Node] = []
        # A node is made only once it is taken, which most are not.
        frontier, order = [(-1.0, 0, root, root.token, root.source)], count(1)
        expected, peak, size = 0.0, -prices[0], 1
        while frontier:
            negated, _, parent, token, source = heapq.heappop(frontier)
            nodes.append(node := parent.child(token) if nodes else root)
            node.probability, node.source = -negated, source
            expected += node.probability
            if expected - prices[len(nodes) - 1] > peak:
                peak, size = expected - prices[len(nodes) - 1], len(nodes)
            # No later node is likelier than this one, which bounds what more rows could bring.
            larger = enumerate(prices[len(nodes) :], 1)
            if not any(expected + more * node.probability - price > peak for more, price in larger):
                break
            if len(node.path) < min(max_depth, MAX_PATH - 1):
                for token, chance, source in self.panel.guesses(node):
                    if (probability := node.probability * chance) >= least:
                        heapq.heappush(frontier, (-probability, next(order), node, token, source))
        return nodes[:size]

    def _wave(
        self, account: Account, nodes: Sequence[Node], max_depth: int, pace: float
    ) -> list[Node]:
        """The nodes to ask a costly drafter about next. None, if the call would not pay."""
        asked = account.drafts
        wave = [
            node
            for node in nodes
            if node not in asked
            and (node.parent is None or node.parent in asked)
            and len(node.path) < max_depth
        ][: MAX_TREE - len(asked)]
        if not asked and account.drafter in self._pinned:
            return wave
        doubt = sum(
            node.probability * (1 - max((g[1] for g in self.panel.guesses(node)), default=0))
            for node in wave
        )
        return wave if WAVE_YIELD * account.trust * doubt > pace * account.seconds else []
