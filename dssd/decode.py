"""The round: draft, verify, commit."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from dssd.drafters.planner import Planner
from dssd.drafters.protocol import Draft
from dssd.model.runner import Runner
from dssd.sampling import Sampler
from dssd.tree import Node, Tree


@dataclass(frozen=True)
class Outcome:
    ids: tuple[int, ...]
    sources: tuple[str, ...]
    tree: Tree
    candidates: Sequence[Sequence[Draft]] = ()  # the head's, for each id
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


def first_round(runner: Runner, planner: Planner, sampler: Sampler, prompt: list[int]) -> Outcome:
    """The token that the prefill gives. The runner has read the prompt."""
    token = runner.pick_after(prompt, sampler)
    start = time.perf_counter()
    planner.panel.start(prompt, sampler, token)
    runner.model.kernels.synchronize()
    return Outcome(
        (token,), ("model",), Tree([], len(prompt)), draft_seconds=time.perf_counter() - start
    )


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

    ids, candidates = (*path[-1].path, last), planner.panel.candidates(path)
    runner.keep([tree.slot(node) for node in path])
    kept = time.perf_counter()
    planner.costs.note(len(tree.nodes), tree.prefix, verified - drafted)
    planner.commit(path, ids, kept - start)
    return Outcome(
        ids,
        sources=(*(node.source for node in path[1:]), "model"),
        tree=tree,
        candidates=candidates,
        draft_seconds=drafted - start + time.perf_counter() - kept,
        verify_seconds=verified - drafted,
    )
