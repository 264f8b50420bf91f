"""The drafters of one run, and how what they say about a node becomes one probability a token.

The pack's scorer weighs the drafters that it was fitted with. Any other drafter takes a share
first, as large as its record in this run justifies, and the scorer's probabilities fill the rest.
Say the scorer gives "fox" 0.6, and another drafter, with a weight of 0.25, is sure of "cat":

    "cat": 0.25 * 1.0 = 0.25        "fox": (1 - 0.25) * 0.6 = 0.45
"""

import time
from collections import deque
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.custom import CheckedDrafter
from dssd.drafters.grammar import GrammarDrafter
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.protocol import Draft, Drafter, Verified
from dssd.drafters.tree import Node
from dssd.model.runner import Observation
from dssd.pack.scorer import KINDS, NOISE, SEEN, Evidence, Scorer
from dssd.records.parts import Origin
from dssd.sampling import Sampler, noise

MEMORY = 0.98  # how much of a running total each update keeps
USUAL_CALL = 1.5  # of the fastest, on a quiet machine


class RunningRatio:
    """Of what was kept to what was promised, lately. It starts from imagined amounts of both."""

    def __init__(self, kept: float, promised: float) -> None:
        self._prior, self._kept, self._promised = (kept, promised), 0.0, 0.0
        self.value = kept / promised

    def add(self, kept: float, promised: float) -> None:
        self._kept, self._promised = MEMORY * self._kept + kept, MEMORY * self._promised + promised
        self.value = (self._kept + self._prior[0]) / (self._promised + self._prior[1])


class DrafterStats:
    """One drafter, what it has said this round, and how it has done in this run."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        built_in = isinstance(drafter, CopyDrafter | PhraseDrafter | NeuralDrafter)
        self.kind = drafter.sources[0] if built_in else None
        self.drafts: dict[Node, Sequence[Draft]] = {}
        self.distributions = drafter.distributions if isinstance(drafter, NeuralDrafter) else {}
        self.network = drafter.network if isinstance(drafter, NeuralDrafter) else None
        self.seconds = 0.0  # of a call
        self.spent = 0.0  # since `Ensemble.spending` last looked
        # Right drafts, over the number that its probabilities promised.
        self.trust = RunningRatio(2.0, 2.0)
        # What its probabilities are multiplied by, where the scorer does not weigh them.
        self.weight = self.trust
        self._calls: deque[float] = deque([0.0] * 2, maxlen=5)  # so one slow call is not the end

    def ask(self, nodes: Sequence[Node]) -> None:
        start = time.perf_counter()
        self.drafts.update(zip(nodes, self.drafter.propose(nodes), strict=True))
        seconds = time.perf_counter() - start
        self.spent += seconds
        self._note_call(seconds)
        if self.network:
            self.network.fastest_call = min(self.network.fastest_call, seconds)

    def commit(self, ids: Sequence[int]) -> None:
        start = time.perf_counter()
        if self.network and not self.drafts:  # or a busy moment would silence it for the whole run
            self._note_call(min(self.seconds, USUAL_CALL * self.network.fastest_call))
        self.drafts.clear()
        self.drafter.commit(ids)
        self.spent += time.perf_counter() - start

    def _note_call(self, seconds: float) -> None:
        self._calls.append(seconds)
        self.seconds = sorted(self._calls)[len(self._calls) // 2]


class Ensemble:
    def __init__(self, drafters: Sequence[Drafter], scorer: Scorer | None = None) -> None:
        self.members = [DrafterStats(d) for d in sorted(drafters, key=lambda d: d.costly)]
        self._known = [m for m in self.members if m.kind in (scorer.kinds if scorer else KINDS)]
        self._scorer = scorer if self._known else None
        self._unscored = [m for m in self.members if not (self._scorer and m in self._known)]
        for member in self._unscored if self._scorer else ():
            # It starts low and moves fast, so that a bad drafter costs the good ones few rows.
            member.weight = RunningRatio(0.15, 0.5)
        self._observers = [
            (member, member.drafter, member.drafter.observes)
            for member in self.members
            if isinstance(member.drafter, CheckedDrafter) and member.drafter.observes
        ]
        self._merged: dict[Node, list[Draft]] = {}
        self._grammar = [m for m in self.members if isinstance(m.drafter, GrammarDrafter)]
        self._sampler, self._length, self._seen = Sampler(), 0, set[int]()
        self._answer: list[int] = []

    # What the planner asks.

    def drafts(self, node: Node) -> list[Draft]:
        """What may follow a node. A token's source is whichever drafter gave it the most."""
        if node not in self._merged:
            for member in self.members:
                if not member.drafter.costly and node not in member.drafts:
                    start = time.perf_counter()
                    (member.drafts[node],) = member.drafter.propose([node])
                    self._drop_forbidden(member, node)
                    member.spent += time.perf_counter() - start
            self._merged[node] = self._merge(node)
        return self._merged[node]

    def ask(self, member: DrafterStats, nodes: Sequence[Node]) -> None:
        """A costly drafter speaks only when it is asked."""
        member.ask(nodes)
        for node in nodes:
            self._drop_forbidden(member, node)
            self._merged.pop(node, None)

    def _drop_forbidden(self, member: DrafterStats, node: Node) -> None:
        """And end tokens, after which a schema has no state."""
        if (constraint := self._sampler.constraint) and (drafts := member.drafts[node]):
            allowed, ends = constraint.allowed([*self._answer, *node.path]), constraint.end_ids
            member.drafts[node] = [d for d in drafts if allowed[d.token] and d.token not in ends]

    def _merge(self, node: Node) -> list[Draft]:
        for member in self._grammar:
            if forced := [draft for draft in member.drafts.get(node, ()) if draft.probability == 1]:
                return forced
        best: dict[int, tuple[float, str]] = {}
        for member in self.members:
            weight = 1.0 if member.weight is member.trust else member.weight.value
            for token, probability, source in member.drafts.get(node, ()):
                if token not in best or weight * probability > best[token][0]:
                    best[token] = weight * probability, source

        merged, left = dict.fromkeys(best, 0.0), 1.0
        for member in self._unscored:  # each shares out what the ones before it left
            if drafts := member.drafts.get(node):
                claimed = sum(draft.probability for draft in drafts)
                weight = member.weight.value
                if weight > 1:  # it raises the odds, or a few hits would make every draft certain
                    weight /= 1 + (weight - 1) * claimed
                share = left * min(weight, 0.99 / max(claimed, 1e-9))
                for draft in drafts:
                    merged[draft.token] += share * draft.probability
                left -= share * claimed
        if self._scorer:
            known = (draft.token for each in self._known for draft in each.drafts.get(node, ()))
            if tokens := list(dict.fromkeys(known) if self._unscored else best):
                scored = self._scorer.probabilities(self.evidence(node, tokens))
                for token, probability in zip(tokens, scored, strict=True):
                    merged[token] += left * probability
        return [Draft(token, merged[token], source) for token, (_, source) in best.items()]

    def evidence(self, node: Node, tokens: Sequence[int]) -> Evidence:
        """What the scorer is told about these tokens."""
        depth, temperature = len(node.path), self._sampler.temperature
        rows = [[0.0] * (len(tokens) + 1)] * (NOISE + 1)
        for member in self._known:
            if member.kind and (drafts := member.drafts.get(node)) is not None:
                given = member.distributions.get(node) or {token: p for token, p, _ in drafts}
                probabilities = map(given.get, tokens, repeat(0.0))
                rows[KINDS.index(member.kind)] = [*probabilities, member.trust.value]
        rows[SEEN] = [*map(self._seen.__contains__, tokens), depth]
        if temperature:
            keys = self._sampler.keys(self._length + depth)
            rows[NOISE] = [*(temperature * noise(keys, token) for token in tokens), temperature]
        return np.array(rows, np.float64)

    # What the drafters are told.

    def read_to(self, ids: Sequence[int]) -> None:
        """Neural drafters follow the prefill chunk by chunk, so that it can stop at any."""
        for member in self.members:
            if member.network:
                member.network.read_to(ids)

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._sampler, self._length, self._seen = sampler, len(prompt_ids), set(prompt_ids)
        self._answer = []
        for member in self.members:
            member.drafter.start(prompt_ids, sampler)

    def observes(self) -> tuple[int, tuple[int, ...]]:
        """The top logits and the layers that any drafter asks to see."""
        asked = [observes for _, _, observes in self._observers]
        layers = sorted({layer for each in asked for layer in each.layers})
        return max((each.top_logits for each in asked), default=0), tuple(layers)

    def observe(
        self, nodes: Sequence[Node], path: Sequence[Node], seen: Observation | None
    ) -> None:
        for member, drafter, _ in self._observers if seen else ():
            assert seen
            start = time.perf_counter()
            drafter.observe(Verified(nodes, [nodes.index(node) for node in path], *seen))
            member.spent += time.perf_counter() - start

    def settle(self, path: Sequence[Node], picks: Sequence[int]) -> None:
        """Every draft at a node that was reached can be marked, also those left out of the tree."""
        for member in self.members:
            for node, pick in zip(path, picks, strict=True):
                drafts = member.drafts.get(node, ())
                promised = sum(draft.probability for draft in drafts)
                given = [draft.probability for draft in drafts if draft.token == pick]
                if member.weight is not member.trust:
                    # It is credited with its own part of the probability that the pick had.
                    had = self._merge(node) if given else ()
                    whole = sum(draft.probability for draft in had if draft.token == pick)
                    own = member.weight.value * sum(given)
                    member.weight.add(min(1.0, own / max(whole, 1e-9)), promised)
                member.trust.add(len(given), promised)

    def commit(self, ids: Sequence[int]) -> None:
        self._length += len(ids)
        self._seen.update(ids)
        self._answer += ids
        self._merged.clear()
        for member in self.members:
            member.commit(ids)

    # What a round's record takes, before the commit.

    def candidates(self, path: Sequence[Node]) -> list[Sequence[Draft]]:
        """What the head said at each of these nodes."""
        heads = (each.drafts for each in self.members if each.kind == "head")
        return [said.get(node, ()) for said in heads for node in path]

    def origins(self, path: Sequence[Node]) -> tuple[Origin | None, ...]:
        """Where each token of the round was copied from, if any was."""
        if not any(node.source == "copy" for node in path):
            return ()
        copy = next((m.drafter for m in self.members if isinstance(m.drafter, CopyDrafter)), None)
        return *(copy.origin(n) if copy and n.source == "copy" else None for n in path[1:]), None

    def spending(self) -> tuple[tuple[str, float], ...]:
        """Each drafter's seconds since the last call, by its first source."""
        spent = tuple((each.drafter.sources[0], each.spent) for each in self.members)
        for member in self.members:
            member.spent = 0.0
        return spent
