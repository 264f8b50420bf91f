"""Drafts what followed the last times that the text ended this way: prompt lookup.

After "the red fox ran, and the red", the last two tokens have come before, so it drafts "fox".
"""

from collections.abc import Sequence

from dssd.drafters.protocol import SOURCES, Draft
from dssd.drafters.tree import Node
from dssd.records.parts import Origin
from dssd.sampling import Sampler

# For each length of match, longest first: a token that followed it `count` times out of `total`
# gets count / (total + doubt). The doubts are fitted to answers that the models wrote.
DOUBT = {12: 0.1, 8: 0.25, 5: 0.45, 3: 0.8, 2: 1.4, 1: 4.5}
RUNNER_UP_DOUBT = 7.0  # for a match that is not the longest
LONGEST = max(DOUBT)
FOLLOWERS = 4  # kept for each n-gram, so that the work per token is bounded


class _Followers:
    """The tokens that have followed one n-gram, with how often and where last."""

    __slots__ = ("counts", "places", "total")

    def __init__(self, token: int, place: int) -> None:
        self.counts, self.places, self.total = {token: 1}, {token: place}, 1

    def add(self, token: int, place: int) -> None:
        if token not in self.counts and len(self.counts) == FOLLOWERS:
            rarest = min(self.counts, key=self.counts.__getitem__)
            del self.counts[rarest], self.places[rarest]
        self.counts[token], self.places[token] = self.counts.get(token, 0) + 1, place
        self.total += 1


class CopyDrafter:
    sources: tuple[str, ...] = SOURCES["copy"]
    costly = False

    def __init__(self, prediction: Sequence[int] = ()) -> None:
        self._prediction = prediction
        self.start([], Sampler())

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None:
        # By the hash of an n-gram. Most come once, and then have a place instead of an object.
        self._index: dict[int, int | _Followers] = {}
        self._text: list[int] = []  # the prompt, the prediction and the answer, end to end
        self._tail: tuple[int, ...] = ()
        self._prompt_length = len(prompt_ids)
        self.commit(prompt_ids)
        tail = self._tail
        self.commit(self._prediction)  # as if it had been the answer once before
        self._tail = tail

    def commit(self, ids: Sequence[int]) -> None:
        index, tail, text = self._index, self._tail, self._text
        for place, token in enumerate(ids, len(text)):
            for length in DOUBT:
                if length <= len(tail):
                    if (followers := index.get(key := hash(tail[-length:]))) is None:
                        index[key] = place
                        continue
                    if not isinstance(followers, _Followers):
                        index[key] = followers = _Followers(text[followers], followers)
                    followers.add(token, place)
            text.append(token)
            tail = (*tail, token)[-LONGEST:]
        self._tail = tail

    def origin(self, node: Node) -> Origin | None:
        """Where it found this node of the current round: the newest of its longest matches."""
        tail = self._tail + node.path[:-1]
        for matched in DOUBT:
            if (found := self._followers(tail, matched)) and node.token in found.places:
                place = found.places[node.token]
                most = min(LONGEST, len(tail), place)
                while matched < most and self._text[place - matched - 1] == tail[-matched - 1]:
                    matched += 1
                if (after := place - self._prompt_length) < 0:
                    return Origin("prompt", place, matched)
                if after < len(self._prediction):
                    return Origin("prediction", after, matched)
                return Origin("answer", after - len(self._prediction), matched)
        return None

    def _followers(self, tail: tuple[int, ...], length: int) -> _Followers | None:
        found = self._index.get(hash(tail[-length:])) if length <= len(tail) else None
        return _Followers(self._text[found], found) if isinstance(found, int) else found

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        return [self._after(self._tail + node.path) for node in nodes]

    def _after(self, tail: tuple[int, ...]) -> list[Draft]:
        """The longest match speaks first. Shorter ones share the probability that it leaves."""
        probabilities: dict[int, float] = {}
        left, matches = 1.0, 0
        for length, doubt in DOUBT.items():
            followers = self._followers(tail, length)
            if followers and followers.total > matches:  # else it has nothing to add
                weight = left / (followers.total + (RUNNER_UP_DOUBT if matches else doubt))
                matches = followers.total
                for token, count in followers.counts.items():
                    probabilities[token] = probabilities.get(token, 0) + weight * count
                left -= weight * matches
        return [Draft(token, probability, "copy") for token, probability in probabilities.items()]
