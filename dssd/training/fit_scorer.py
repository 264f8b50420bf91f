"""Fits the scorer: the real drafters draft along held-out answers, whose picks are known."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from dssd.drafters.protocol import Drafter
from dssd.drafters.tree import Node
from dssd.kernels.layout import chain
from dssd.kernels.protocol import Floats
from dssd.model.runner import MAX_TREE, Runner
from dssd.pack.scorer import FEATURES, KINDS, Evidence, Scorer, features
from dssd.planning.ensemble import Ensemble
from dssd.sampling import Sampler
from dssd.training.corpus import Text
from dssd.training.corpus_sampler import ANSWER
from dssd.training.trainable_head import TrainableHead

TEMPERATURES = (0.0, 0.0, 0.0, 0.7, 1.0)
DEEPEST = 4
UNITS, BATCH, RATE, DECAY = 32, 512, 0.02, 0.02
EPOCHS, MOST_STEPS = 12, 1500
SUBSETS = 3  # copies of each case with drafters left out, as the user or the planner may do


@dataclass(frozen=True)
class Case:
    evidence: Evidence
    proposed: NDArray[np.bool_]  # [tokens, KINDS]
    right: NDArray[np.bool_]  # [tokens]


def _recall(runner: Runner, trainable: TrainableHead, text: Text, places: list[int]) -> Floats:
    """The logits at these places, from the text's states. The runner holds those for the head."""
    runner.model.kernels.fill(runner.finals, text.final.float().numpy())
    for layer in trainable.head.from_middle:
        states = text.exits.get(layer, torch.zeros_like(text.final))
        runner.model.kernels.fill(runner.exits[layer], states.float().numpy())
    with torch.no_grad():
        states = text.final[places].float().to(trainable.device)
        return trainable.logits(states, slice(None)).cpu().numpy()


def _reread(runner: Runner, text: Text, places: list[int]) -> Floats:
    """The same, for a text that was written without states."""
    ids, starts = text.ids.tolist(), range(0, len(text.ids), MAX_TREE)
    passes = [runner.verify(chain(ids[at : at + MAX_TREE], at)) for at in starts]
    return np.concatenate(passes)[places]


def collect_cases(
    runner: Runner,
    drafters: Sequence[Drafter],
    trainable: TrainableHead | None,
    text: Text,
    seed: int,
) -> Iterator[Case]:
    ids, answers = text.ids.tolist(), (text.roles == ANSWER).tolist()
    places = [at for at in range(1, len(ids) - 1) if answers[at] and answers[at + 1]]
    if not places:
        return
    found = _recall(runner, trainable, text, places) if trainable else _reread(runner, text, places)
    logits = dict(zip(places, found, strict=True))
    sampler = Sampler(temperature=TEMPERATURES[seed % len(TEMPERATURES)], seed=seed)
    ensemble, root = Ensemble(drafters), places[0]
    ensemble.start(ids[:root], sampler)
    ensemble.commit([ids[root]])
    node = Node(ids[root])
    for at, following in zip(places, [*places[1:], len(ids) - 1], strict=True):
        for member in ensemble.members:
            ensemble.ask(member, [node])
        tokens = [token for token, _, _ in ensemble.drafts(node)]
        pick = sampler.pick(logits[at], ids[: at + 1])
        if tokens:
            proposed = np.zeros((len(tokens), len(KINDS)), bool)
            for member in ensemble.members:
                rows = [tokens.index(draft.token) for draft in member.drafts[node]]
                proposed[rows, KINDS.index(str(member.kind))] = True
            yield Case(ensemble.evidence(node, tokens), proposed, np.array(tokens) == pick)
        ensemble.settle([node], [pick])
        if following == at + 1 and ids[following] in tokens and len(node.path) < DEEPEST:
            node = node.child(ids[following])
        else:
            ensemble.commit(ids[root + 1 : following + 1])
            root, node = following, Node(ids[following])


def _without_some(case: Case, rng: random.Random) -> Case:
    kept = np.array([rng.random() < (0.85 if kind == "copy" else 0.6) for kind in KINDS])
    rows = case.proposed[:, kept].any(axis=1)
    evidence = case.evidence.compress(np.append(rows, True), axis=1)
    evidence[: len(KINDS)] *= kept[:, None]
    return Case(evidence, case.proposed[rows], case.right[rows])


@torch.enable_grad()
def fit_scorer(cases: Sequence[Case], kinds: Sequence[str]) -> Scorer:
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    fewer = (_without_some(case, rng) for case in cases for _ in range(SUBSETS))
    cases = [*cases, *(case for case in fewer if len(case.right))]
    most = max(len(case.right) for case in cases)
    found = np.zeros((len(cases), most, FEATURES), np.float32)
    for row, case in zip(found, cases, strict=True):
        row[: len(case.right)] = features(case.evidence)
    inputs = torch.from_numpy(found)
    # The last choice is "none of these".
    answers = torch.tensor([case.right.argmax() if case.right.any() else most for case in cases])

    inner = (torch.randn(FEATURES, UNITS, generator=generator) / FEATURES**0.5).requires_grad_()
    outer = (torch.randn(UNITS, generator=generator) / UNITS**0.5).requires_grad_()
    steps = min(MOST_STEPS, 100 + EPOCHS * len(cases) // BATCH)
    optimizer = torch.optim.AdamW([inner, outer], RATE, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randint(len(cases), (BATCH,), generator=generator)
        x = inputs[rows]
        scores = ((x @ inner).relu() @ outer).masked_fill(x[..., -1] == 0, -1e4)
        optimizer.zero_grad()
        F.cross_entropy(F.pad(scores, (0, 1)), answers[rows]).backward()
        optimizer.step()
        schedule.step()
    return Scorer(tuple(kinds), inner.detach().numpy(), outer.detach().numpy())
