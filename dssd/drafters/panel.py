"""The drafters of one run: what each has said this round, and what that adds up to."""

import statistics
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.judge import KINDS, Evidence, Judge
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.protocol import Draft, Drafter
from dssd.errors import InputError
from dssd.sampling import Sampler
from dssd.tree import Node

MEMORY = 0.98  # how much of a running total each update keeps
PRIOR = 2.0  # the imagined right guesses that a drafter starts with

Guess = tuple[int, float, str]  # a token, its chance after some node, and its source


class Account:
    """One drafter, what it has said this round, and how it has done in this run."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        built_in = isinstance(drafter, CopyDrafter | PhraseDrafter | NeuralDrafter)
        self.kind = drafter.sources[0] if built_in else None
        self.drafts: dict[Node, Sequence[Draft]] = {}
        self.trust = 1.0  # right guesses over the number that its probabilities promised
        self._calls: deque[float] = deque([0.0] * 2, maxlen=5)  # so one slow call is not the end
        self._promised = self._kept = 0.0

    @property
    def seconds(self) -> float:
        return statistics.median(self._calls)

    def ask(self, nodes: Sequence[Node]) -> None:
        start = time.perf_counter()
        self.drafts.update(zip(nodes, self.drafter.propose(nodes), strict=True))
        self._calls.append(time.perf_counter() - start)

    def settle(self, node: Node, pick: int) -> None:
        """Every guess at a node that was reached can be marked, also those left out of the tree."""
        self._promised *= MEMORY
        self._kept *= MEMORY
        for draft in self.drafts.get(node, ()):
            self._promised += draft.probability
            self._kept += draft.token == pick
        self.trust = (self._kept + PRIOR) / (self._promised + PRIOR)


class Panel:
    def __init__(self, drafters: Sequence[Drafter], judge: Judge | None, vocabulary: int) -> None:
        self.accounts = [Account(d) for d in sorted(drafters, key=lambda d: d.costly)]
        known = judge and all(account.kind in judge.kinds for account in self.accounts)
        self._judge, self._vocabulary = judge if known else None, vocabulary
        self._guesses: dict[Node, list[Guess]] = {}
        self._sampler, self._length, self._seen = Sampler(), 0, set[int]()

    def start(self, prompt_ids: Sequence[int], sampler: Sampler, first: int) -> None:
        self._sampler, self._length, self._seen = sampler, len(prompt_ids), set(prompt_ids)
        for account in self.accounts:
            account.drafter.start(prompt_ids, sampler)
        self.commit([first])

    def ask(self, account: Account, nodes: Sequence[Node]) -> None:
        account.ask(nodes)
        for node in nodes:
            self._guesses.pop(node, None)

    def settle(self, path: Sequence[Node], picks: Sequence[int]) -> None:
        for account in self.accounts:
            for node, pick in zip(path, picks, strict=True):
                account.settle(node, pick)

    def commit(self, ids: Sequence[int]) -> None:
        self._length += len(ids)
        self._seen.update(ids)
        self._guesses.clear()
        for account in self.accounts:
            account.drafts.clear()
            account.drafter.commit(ids)

    def guesses(self, node: Node) -> list[Guess]:
        """What may follow a node. A token's source is whichever drafter gave it the most."""
        if node not in self._guesses:
            best: dict[int, Draft] = {}
            for account in self.accounts:
                if not account.drafter.costly and node not in account.drafts:
                    account.ask([node])
                for draft in account.drafts.get(node, ()):
                    if draft.token not in best or draft.probability > best[draft.token].probability:
                        best[int(draft.token)] = draft
            chances = self._weigh(node, list(best)) if best else []
            self._guesses[node] = [
                (token, chance, draft.source)
                for (token, draft), chance in zip(best.items(), chances, strict=True)
            ]
        return self._guesses[node]

    def evidence(self, node: Node, tokens: Sequence[int]) -> Evidence:
        chances, trusts = np.zeros((len(KINDS), len(tokens))), np.zeros(len(KINDS))
        for account in self.accounts:
            drafter, drafts = account.drafter, account.drafts.get(node)
            if account.kind and drafts is not None:
                beliefs = drafter.beliefs.get(node) if isinstance(drafter, NeuralDrafter) else None
                beliefs = beliefs or {draft.token: draft.probability for draft in drafts}
                kind = KINDS.index(account.kind)
                chances[kind], trusts[kind] = [beliefs.get(t, 0.0) for t in tokens], account.trust
        copied = chances[KINDS.index("copy")] > 0  # it may be from the prediction
        seen = np.array([token in self._seen for token in tokens], float)
        seen[copied] = 1
        depth, noise = len(node.path), np.zeros(len(tokens))
        if temperature := float(self._sampler.temperature):
            noise = temperature * self._sampler.noise(self._length + depth, np.array(tokens))
        return Evidence(chances.T.copy(), trusts, seen, noise, temperature, depth)

    def _weigh(self, node: Node, tokens: Sequence[int]) -> list[float]:
        """Without a judge, each drafter shares out what the ones before it left."""
        if self._judge:
            return self._judge.chances(self.evidence(node, tokens))
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise InputError(f"A drafter proposed {token}, which is no token's id.")
        chances, left = dict.fromkeys(tokens, 0.0), 1.0
        for account in self.accounts:
            if drafts := account.drafts.get(node):
                claimed = sum(draft.probability for draft in drafts)
                share = left * min(account.trust, 0.99 / max(claimed, 1e-9))
                for draft in drafts:
                    chances[int(draft.token)] += share * draft.probability
                left -= share * claimed
        return list(chances.values())
