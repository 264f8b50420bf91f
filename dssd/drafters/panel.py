"""The drafters of one run: what each has said this round, and what that adds up to."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from dssd.drafters.copy import CopyDrafter
from dssd.drafters.judge import KINDS, NOISE, SEEN, Evidence, Judge
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.phrase import PhraseDrafter
from dssd.drafters.protocol import Draft, Drafter
from dssd.errors import InputError
from dssd.sampling import Sampler, noise
from dssd.tree import Node

MEMORY = 0.98  # how much of a running total each update keeps
PRIOR = 2.0  # the imagined right guesses that a drafter starts with
USUAL_CALL = 1.5  # of the fastest, on a quiet machine

Chance = tuple[int, float, str]  # a token, its chance after some node, and its source


class Account:
    """One drafter, what it has said this round, and how it has done in this run."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        built_in = isinstance(drafter, CopyDrafter | PhraseDrafter | NeuralDrafter)
        self.kind = drafter.sources[0] if built_in else None
        self.drafts: dict[Node, Sequence[Draft]] = {}
        self.beliefs = drafter.beliefs if isinstance(drafter, NeuralDrafter) else {}
        self.network = drafter.network if isinstance(drafter, NeuralDrafter) else None
        self.seconds = 0.0  # of a call
        self.spent = 0.0  # since `Panel.spending` last looked
        self.trust = 1.0  # right guesses over the number that its probabilities promised
        self._calls: deque[float] = deque([0.0] * 2, maxlen=5)  # so one slow call is not the end
        self._promised = self._kept = 0.0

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
        self._guesses: dict[Node, list[Chance]] = {}
        self._sampler, self._length, self._seen = Sampler(), 0, set[int]()

    def read_to(self, ids: Sequence[int]) -> None:
        """Neural drafters follow the prefill chunk by chunk, so that it can stop at any."""
        for account in self.accounts:
            if account.network:
                account.network.read_to(ids)

    def spending(self) -> tuple[tuple[str, float], ...]:
        """Each drafter's seconds since the last call, by its first source."""
        spent = tuple((each.drafter.sources[0], each.spent) for each in self.accounts)
        for account in self.accounts:
            account.spent = 0.0
        return spent

    def candidates(self, path: Sequence[Node]) -> list[Sequence[Draft]]:
        """What the head said at each of these nodes."""
        heads = (each.drafts for each in self.accounts if each.kind == "head")
        return [said.get(node, ()) for said in heads for node in path]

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
            account.commit(ids)

    def guesses(self, node: Node) -> list[Chance]:
        """What may follow a node. A token's source is whichever drafter gave it the most."""
        if node not in self._guesses:
            best: dict[int, Draft] = {}
            for account in self.accounts:
                if not account.drafter.costly and node not in account.drafts:
                    start = time.perf_counter()
                    (account.drafts[node],) = account.drafter.propose([node])
                    account.spent += time.perf_counter() - start
                for draft in account.drafts.get(node, ()):
                    if draft.token not in best or draft.probability > best[draft.token].probability:
                        best[int(draft.token)] = draft
            chances = self._weigh(node, list(best)) if best else []
            sources = [draft.source for draft in best.values()]
            self._guesses[node] = list(zip(best, chances, sources, strict=True))
        return self._guesses[node]

    def evidence(self, node: Node, tokens: Sequence[int]) -> Evidence:
        depth, temperature = len(node.path), self._sampler.temperature
        rows = [[0.0] * (len(tokens) + 1)] * (NOISE + 1)
        for account in self.accounts:
            if account.kind and (drafts := account.drafts.get(node)) is not None:
                beliefs = account.beliefs.get(node) or {
                    token: chance for token, chance, _ in drafts
                }
                chances = map(beliefs.get, tokens, repeat(0.0))
                rows[KINDS.index(account.kind)] = [*chances, account.trust]
        rows[SEEN] = [*map(self._seen.__contains__, tokens), depth]
        if temperature:
            keys = self._sampler.keys(self._length + depth)
            rows[NOISE] = [*(temperature * noise(keys, token) for token in tokens), temperature]
        return np.array(rows, np.float64)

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
