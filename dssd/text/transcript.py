"""Decides where an answer ends, and which of its text may be shown by now."""

from collections.abc import Collection, Sequence
from typing import Any

from dssd.generation import Piece
from dssd.text.detokenizer import Detokenizer


class Transcript:
    """Takes tokens one at a time, so it stops at the same one however they were grouped."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int], stops: Sequence[str]) -> None:
        self._detokenizer, self._end_ids, self._stops = Detokenizer(tokenizer), end_ids, stops
        self._held: list[Piece] = []  # text that may turn out to begin a stop string
        self.stopped = False

    def feed(self, ids: Sequence[int], sources: Sequence[str]) -> tuple[int, list[Piece]]:
        """How many of the tokens belong to the answer, and the pieces that are safe to show."""
        pieces: list[Piece] = []
        for count, (token, source) in enumerate(zip(ids, sources, strict=True), 1):
            if token in self._end_ids:
                pieces += self.flush()
                self.stopped = True
            else:
                pieces += self._screen(self._detokenizer.feed([token], [source]))
            if self.stopped:
                return count, pieces
        return len(ids), pieces

    def flush(self) -> list[Piece]:
        if self.stopped:
            return []
        pieces = self._screen(self._detokenizer.flush())
        pieces, self._held = pieces + self._held, []
        return pieces

    def _screen(self, new: list[Piece]) -> list[Piece]:
        self._held += new
        text = "".join(part for part, _ in self._held)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            shown = self._take(min(found))
            self._held, self.stopped = [], True
            return shown
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        return self._take(next(starts, len(text)))

    def _take(self, characters: int) -> list[Piece]:
        taken = []
        while characters:
            text, source = self._held.pop(0)
            if len(text) > characters:
                self._held.insert(0, (text[characters:], source))
            taken.append((text[:characters], source))
            characters -= len(taken[-1][0])
        return taken
