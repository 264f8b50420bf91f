"""The round: draft, verify, commit. Plain decoding is the same round with a tree of one node."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from dssd.drafters.protocol import Draft
from dssd.drafters.tree import Node, Tree
from dssd.model.runner import Runner
from dssd.planning.planner import Planner
from dssd.records.parts import Origin
from dssd.sampling import Sampler


@dataclass(frozen=True)
class Outcome:
    ids: tuple[int, ...]
    sources: tuple[str, ...]
    tree: Tree
    candidates: Sequence[Sequence[Draft]] = ()  # the head's, for each id
    origins: tuple[Origin | None, ...] = ()
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0


def next_round(
    runner: Runner, planner: Planner, sampler: Sampler, text: Sequence[int], room: int
) -> Outcome:
    """From 1 to `room` tokens, for one pass. The runner has read all of `text` but its last."""
    ensemble, start = planner.ensemble, time.perf_counter()

    # Draft: a tree of what may follow, whose root is the text's last token.
    tree = planner.plan(Node(text[-1]), prefix=len(text) - 1, max_depth=room - 1)
    drafted = time.perf_counter()

    # Verify: one pass gives the model's own pick after every node.
    picks = runner.pick(tree.layout(), text, sampler)
    verified = time.perf_counter()
    path, last = tree.accept(picks)

    # Commit: the drafts that equal those picks, and the one pick that no draft had.
    ids, sources = (*path[-1].path, last), (*(node.source for node in path[1:]), "model")
    runner.keep([tree.slot(node) for node in path])
    kept = time.perf_counter()
    candidates, origins = ensemble.candidates(path), ensemble.origins(path)
    ensemble.observe(tree.nodes, path, runner.observation)
    planner.costs.note(len(tree.nodes), tree.prefix, verified - drafted)
    planner.commit(path, ids, kept - start)

    drafting = drafted - start + time.perf_counter() - kept
    return Outcome(ids, sources, tree, candidates, origins, drafting, verified - drafted)


def first_round(runner: Runner, planner: Planner, sampler: Sampler, prompt: list[int]) -> Outcome:
    """The token that the prefill gives. The runner has read the prompt."""
    token = runner.pick_after(prompt, sampler)
    ensemble, root, start = planner.ensemble, [Node(prompt[-1])], time.perf_counter()
    ensemble.start(prompt, sampler)
    ensemble.observe(root, root, runner.observation)
    ensemble.commit([token])
    runner.model.kernels.synchronize()
    return Outcome(
        (token,), ("model",), Tree([], len(prompt)), draft_seconds=time.perf_counter() - start
    )


def warm_up(runner: Runner, planner: Planner) -> None:
    """Compile the sampler and the drafters now, not inside a timed round."""
    first_round(runner, planner, Sampler(temperature=1.0), [0])
    planner.plan(Node(0), prefix=1, max_depth=1)
