"""Guesses that the text goes on as it did the last times that it ended this way."""

from collections.abc import Sequence

from dssd.drafters.protocol import Draft
from dssd.sampling import Sampler
from dssd.tree import Node

# For each length of match, longest first: a token that followed it `count` times out of `total`
# gets count / (total + doubt). The doubts are fitted to answers that the models wrote.
DOUBT = {12: 0.1, 8: 0.25, 5: 0.45, 3: 0.8, 2: 1.4, 1: 4.5}
RUNNER_UP_DOUBT = 7.0  # for a match that is not the longest
LONGEST = max(DOUBT)
FOLLOWERS = 4  # kept for each n-gram, so that the work per token is bounded


class _Followers:
    __slots__ = ("counts", "total")

    def __init__(self, first: int) -> None:
        self.counts, self.total = {first: 1}, 1

    def add(self, token: int) -> None:
        if token not in self.counts and len(self.counts) == FOLLOWERS:
            del self.counts[min(self.counts, key=self.counts.__getitem__)]
        self.counts[token] = self.counts.get(token, 0) + 1
        self.total += 1


class CopyDrafter:
    sources: tuple[str, ...] = ("copy",)
    costly = False

    def __init__(self, prediction: Sequence[int] = ()) -> None:
        self._prediction = prediction
        # By the hash of an n-gram. Most come once, and then have a token in place of an object.
        self._index: dict[int, int | _Followers] = {}
        self._tail: tuple[int, ...] = ()

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        self._index, self._tail = {}, ()
        self.commit(prompt_ids)
        tail = self._tail
        self.commit(self._prediction)  # as if it had been the answer once before
        self._tail = tail

    def commit(self, ids: Sequence[int]) -> None:
        index, tail = self._index, self._tail
        for token in ids:
            for length in DOUBT:
                if length <= len(tail):
                    if (followers := index.get(key := hash(tail[-length:]))) is None:
                        index[key] = token
                        continue
                    if not isinstance(followers, _Followers):
                        index[key] = followers = _Followers(followers)
                    followers.add(token)
            tail = (*tail, token)[-LONGEST:]
        self._tail = tail

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        return [self._after(self._tail + node.path) for node in nodes]

    def _after(self, tail: tuple[int, ...]) -> list[Draft]:
        """The longest match speaks first. Shorter ones share the probability that it leaves."""
        chances: dict[int, float] = {}
        left, matches = 1.0, 0
        for length, doubt in DOUBT.items():
            followers = self._index.get(hash(tail[-length:])) if length <= len(tail) else None
            if followers is None:
                continue
            if not isinstance(followers, _Followers):
                followers = _Followers(followers)
            if followers.total > matches:  # else it has nothing to add
                weight = left / (followers.total + (RUNNER_UP_DOUBT if matches else doubt))
                matches = followers.total
                for token, count in followers.counts.items():
                    chances[token] = chances.get(token, 0) + weight * count
                left -= weight * matches
        return [Draft(token, chance, "copy") for token, chance in chances.items()]
