"""The round: draft, verify, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from dssd.drafters.planner import Planner
from dssd.model.runner import Runner
from dssd.sampling import Sampler
from dssd.tree import Node


@dataclass(frozen=True)
class Outcome:
    ids: tuple[int, ...]
    sources: tuple[str, ...]
    drafted: tuple[str, ...] = ()  # the source of every draft in the tree
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


def first_round(runner: Runner, planner: Planner, sampler: Sampler, prompt: list[int]) -> Outcome:
    """The token that the prefill gives. The runner has read the prompt."""
    token = runner.pick_after(prompt, sampler)
    start = time.perf_counter()
    planner.panel.start(prompt, sampler, token)
    runner.model.kernels.synchronize()
    return Outcome((token,), ("model",), draft_seconds=time.perf_counter() - start)


def warm_up(runner: Runner, planner: Planner) -> None:
    """Compile the sampler and the drafters now, not inside a timed round."""
    first_round(runner, planner, Sampler(temperature=1.0), [0])
    planner.plan(Node(0), prefix=1, max_depth=1)


def next_round(
    runner: Runner, planner: Planner, sampler: Sampler, text: Sequence[int], room: int
) -> Outcome:
    """From 1 to `room` tokens, for one pass. The runner has read all of `text` but its last."""
    start = time.perf_counter()
    tree = planner.plan(Node(text[-1]), prefix=len(text) - 1, max_depth=room - 1)
    drafted = time.perf_counter()

    picks = runner.pick(tree.layout(), text, sampler)
    verified = time.perf_counter()
    path, last = tree.accept(picks)

    ids = (*path[-1].path, last)
    runner.keep([tree.slot(node) for node in path])
    planner.costs.note(len(tree.nodes), tree.prefix, verified - drafted)
    planner.commit(path, ids, time.perf_counter() - start)
    return Outcome(
        ids,
        sources=(*(node.source for node in path[1:]), "model"),
        drafted=tuple(node.source for node in tree.nodes[1:]),
        draft_seconds=drafted - start,
        verify_seconds=verified - drafted,
    )
