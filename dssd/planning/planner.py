"""Grows the drafts into one tree, as large as pays.

A node adds a token if the whole path down to it is right, so its worth is that path's probability.
Time has a price in tokens too: the pace at which this run has been producing them. At 80 tokens a
second, a row that makes the pass 2 ms longer costs 0.16 tokens:

    path        probability         worth a row?
    fox         0.7                 yes
    fox ran     0.7 * 0.5 = 0.35    yes
    cat         0.1                 no

So the planner takes paths in order of probability, and cuts the list where its profit peaks. A call
to a costly drafter is bought in the same way.
"""

import heapq
from collections.abc import Collection, Sequence
from itertools import count

from dssd.drafters.protocol import Drafter
from dssd.drafters.tree import Node, Tree
from dssd.kernels.layout import MAX_PATH
from dssd.model.runner import MAX_TREE
from dssd.planning.costs import CostTracker, RunningCosts
from dssd.planning.ensemble import MEMORY, DrafterStats, Ensemble

UNLIKELY = 0.02  # no path below this is worth a row, even a free one
NODE_SECONDS = 30e-6  # of Python for each node, which counts where a pass takes a millisecond
CALL_YIELD = 0.35  # tokens that a costly drafter adds at a node where the others have no idea


class Planner:
    """Serves one run. With no drafters, every tree is its root: that is plain decoding."""

    def __init__(
        self, ensemble: Ensemble, costs: CostTracker, pinned: Collection[Drafter] = ()
    ) -> None:
        """A `pinned` drafter is there to be studied, so it is asked in every round."""
        self.ensemble, self.costs, self._pinned = ensemble, RunningCosts(costs), pinned
        self._costly = [member for member in ensemble.members if member.drafter.costly]
        # A first estimate of the pace, which fades: 6 tokens in the time of 4 plain passes.
        self._tokens, self._seconds, self._assumed_passes = 6.0, 0.0, 4.0

    def plan(self, root: Node, prefix: int, max_depth: int) -> Tree:
        if not self.ensemble.members or not max_depth:
            return Tree([root], prefix)
        costs = self.costs.by_rows(prefix)
        pace = self._tokens / (self._seconds + self._assumed_passes * self.costs.plain_pass)
        prices = [pace * seconds for seconds in costs]
        least = max(UNLIKELY, pace * NODE_SECONDS)
        nodes, asking = [root], True
        while asking:
            asking = False
            for member in self._costly:
                if batch := self._worth_asking(member, nodes, max_depth, pace):
                    self.ensemble.ask(member, batch)
                    nodes, asking = self._grow(root, prices, least, max_depth), True
        if not any(member.drafts for member in self._costly):
            nodes = self._grow(root, prices, least, max_depth)
        return Tree(nodes, prefix)

    def commit(self, path: Sequence[Node], ids: Sequence[int], seconds: float) -> None:
        """The round took `seconds`, and the model picked ids[i] at path[i]."""
        self._tokens = MEMORY * self._tokens + len(ids)
        self._seconds = MEMORY * self._seconds + seconds
        self._assumed_passes *= MEMORY
        self.ensemble.settle(path, ids)
        self.ensemble.commit(ids)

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
                for token, given_parent, source in self.ensemble.drafts(node):
                    if (probability := node.probability * given_parent) >= least:
                        heapq.heappush(frontier, (-probability, next(order), node, token, source))
        return nodes[:size]

    def _worth_asking(
        self, member: DrafterStats, nodes: Sequence[Node], max_depth: int, pace: float
    ) -> list[Node]:
        """The nodes to ask a costly drafter about next. None, if the call would not pay."""
        asked = member.drafts
        batch = [
            node
            for node in nodes
            if node not in asked
            and (node.parent is None or node.parent in asked)
            and len(node.path) < max_depth
        ][: MAX_TREE - len(asked)]
        if not asked and member.drafter in self._pinned:
            return batch
        doubt = sum(
            node.probability
            * (1 - max((d.probability for d in self.ensemble.drafts(node)), default=0))
            for node in batch
        )
        return batch if CALL_YIELD * member.trust.value * doubt > pace * member.seconds else []
