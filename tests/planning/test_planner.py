import time

import pytest

from dssd import Draft
from dssd.drafters.tree import Node
from dssd.planning.ensemble import DrafterStats, Ensemble
from dssd.planning.planner import Planner
from tests.tiny import FixedCosts

SIZES = range(1, 17)
FREE = FixedCosts(dict.fromkeys(SIZES, 1.0), 0.0)


class Fixed:
    """Always proposes the same."""

    costly = False

    def __init__(self, source, probabilities):
        self.drafts = [
            Draft(token, probability, source) for token, probability in probabilities.items()
        ]

    def propose(self, nodes):
        return [self.drafts] * len(nodes)

    def commit(self, ids):
        pass


def plan(drafters, costs=FREE, depth=1, prefix=0):
    return Planner(Ensemble(drafters), costs).plan(Node(0), prefix, depth).nodes[1:]


def test_a_shared_token_is_one_node_credited_to_the_surer_drafter():
    nodes = plan([Fixed("copy", {1: 0.3, 2: 0.2}), Fixed("head", {1: 0.6, 2: 0.1, 3: 0.2})])
    assert [(node.token, node.source) for node in nodes] == [(1, "head"), (2, "copy"), (3, "head")]


def test_a_tree_stops_growing_where_rows_cost_more_than_they_bring():
    drafters = [Fixed("copy", {1: 0.8})]
    steep = FixedCosts({rows: max(1.0, rows - 3.0) for rows in SIZES}, 0.0)
    long_context = FixedCosts(FREE.at(0).empty, 1e-3)
    assert len(plan(drafters, depth=99)) == 15
    assert len(plan(drafters, steep, depth=99)) == 3
    assert plan(drafters, long_context, depth=99, prefix=4000) == []


def test_a_tree_of_64_nodes_is_no_deeper_than_a_layout_can_hold():
    nodes = plan([Fixed("copy", {1: 0.96, 2: 0.03})], FixedCosts({64: 1.0}, 0.0), depth=99)
    assert len(nodes) > 32
    assert max(len(node.path) for node in nodes) == 31


def test_trees_grow_while_memory_is_slow_but_not_for_one_slow_pass():
    costs = FixedCosts({rows: max(1.0, rows / 4) for rows in SIZES}, 0.0)
    planner, sizes = Planner(Ensemble([Fixed("copy", {1: 0.8})]), costs), []
    for _ in range(3):
        planner.costs.note(4, 0, 20.0)
        sizes.append(len(planner.plan(Node(0), 0, 99).nodes))
    assert sizes[0] == 5 < 10 < sizes[-1]


def test_a_drafter_that_is_always_wrong_is_dropped():
    costs = FixedCosts({rows: 1 + 0.1 * rows for rows in SIZES}, 0.0)
    planner, sizes = Planner(Ensemble([Fixed("copy", {1: 0.9})]), costs), []
    for _ in range(60):
        tree = planner.plan(Node(0), 0, 99)
        sizes.append(len(tree.nodes))
        planner.commit(tree.nodes[:1], [2], costs.at(0).seconds(sizes[-1], 0))
    assert sizes[0] > 8
    assert sizes[-1] == 1


@pytest.mark.parametrize(("pinned", "calls"), [(False, 2), (True, 20)])
def test_a_slow_drafter_is_skipped_unless_it_is_pinned(monkeypatch, pinned, calls):
    asked = []

    class Slow(Fixed):
        costly = True

        def propose(self, nodes):
            asked.append(nodes)
            return super().propose(nodes)

    monkeypatch.setattr(time, "perf_counter", lambda: 5.0 * len(asked))  # five passes a call
    slow = Slow("head", {1: 0.5})
    planner = Planner(Ensemble([slow, Fixed("copy", {2: 0.1})]), FREE, [slow] * pinned)
    for _ in range(20):
        planner.commit(planner.plan(Node(0), 0, 1).nodes[:1], [1], 1.0)
    assert len(asked) == calls


def test_a_network_that_met_a_busy_moment_is_soon_thought_quick_again(engine):
    with engine._workspaces.lease(["head"], exit_layer=0) as (_, (head,)):
        member = DrafterStats(head)
        for _ in range(3):
            member._note_call(10.0)
        assert member.seconds == 10
        for _ in range(3):
            member.commit([1])
        assert head.network.fastest_call <= member.seconds < 1
