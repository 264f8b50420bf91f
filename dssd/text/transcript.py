"""Decides where an answer ends, and which of its text may be shown by now."""

from collections.abc import Collection, Sequence
from typing import Any

from dssd.text.detokenizer import Detokenizer

Part = tuple[str, int]  # text, and the index in the answer of its first token


class Transcript:
    """Takes tokens one at a time, so it stops at the same one however they were grouped."""

    def __init__(
        self,
        tokenizer: Any,
        end_ids: Collection[int],
        stops: Sequence[str],
        after: Sequence[int] = (),
        ignore_eos: bool = False,
    ) -> None:
        """With `ignore_eos`, an end token shows nothing and ends nothing."""
        self._detokenizer = Detokenizer[int](tokenizer, after)
        self._end_ids, self._stops, self._tokens = end_ids, stops, 0
        self._held: list[Part] = []  # text that may turn out to begin a stop string
        self.stopped, self._ignore_eos = False, ignore_eos

    def feed(self, ids: Sequence[int]) -> tuple[int, list[Part]]:
        """How many of the tokens belong to the answer, and the parts that are safe to show."""
        parts: list[Part] = []
        for count, token in enumerate(ids, 1):
            if token not in self._end_ids:
                parts += self._screen(self._detokenizer.feed([token], [self._tokens]))
            elif not self._ignore_eos:
                parts += self.flush()
                self.stopped = True
            self._tokens += 1
            if self.stopped:
                return count, parts
        return len(ids), parts

    def flush(self) -> list[Part]:
        if self.stopped:
            return []
        parts = self._screen(self._detokenizer.flush())
        parts, self._held = parts + self._held, []
        return parts

    def _screen(self, new: list[Part]) -> list[Part]:
        if not self._stops:
            return new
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

    def _take(self, characters: int) -> list[Part]:
        taken = []
        while characters:
            text, token = self._held.pop(0)
            if len(text) > characters:
                self._held.insert(0, (text[characters:], token))
            taken.append((text[:characters], token))
            characters -= len(taken[-1][0])
        return taken
