"""Turns ids into text as they come, with constant work per token."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

BROKEN = "\N{REPLACEMENT CHARACTER}"
WINDOW = 4  # tokens: a character has at most four bytes, so no token looks further back
BYTE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's spelling


class Detokenizer[Source]:
    """A token's text depends on its neighbours, so it is read off a short window of ids.

    Tokens that end inside a character wait for the rest of it, and a piece takes the source of its
    first token. A source is whatever the caller marks tokens with.
    """

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        """`after` is a text that the tokens continue, so the first keeps its leading space."""
        self._tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._window: list[int] = []
        self._taken = 0  # how many characters of the window's text have been dealt with
        self._open = False  # whether the window ends inside a character
        self._held = ""
        self._waiting: list[Source] = []  # the sources of the tokens behind what is held
        before: list[Any] = list(after[-WINDOW:])
        self.feed(before, before)
        self.flush()

    def feed(self, ids: Sequence[int], sources: Sequence[Source]) -> list[tuple[str, Source]]:
        pieces: list[tuple[str, Source]] = []
        for token, source in zip(ids, sources, strict=True):
            spelling = self._tokenizer.id_to_token(token)
            if spelling is None:  # a model may have more outputs than its tokenizer has tokens
                continue
            self._waiting.append(source)
            byte = BYTE.fullmatch(spelling)
            if byte and self._decode([token]) == BROKEN:
                self._add_byte(bytes.fromhex(byte[1]))
            else:
                self._add_token(token)
            if not self._open and not self._bytes.getstate()[0]:
                pieces += self._release()
            elif len(self._waiting) >= WINDOW and self._held:
                pieces += self._release()
                self._waiting.append(source)
        return pieces

    def flush(self) -> list[tuple[str, Source]]:
        """What is still waiting. An unfinished character becomes U+FFFD."""
        self._close_window()
        self._held += self._bytes.decode(b"", final=True)
        return self._release()

    def _add_token(self, token: int) -> None:
        self._held += self._bytes.decode(b"", final=True)
        self._window.append(token)
        text = self._decode(self._window)
        self._open = text.endswith(BROKEN)
        self._held += text[self._taken : len(text) - self._open]
        if len(self._window) >= 2 * WINDOW:
            del self._window[:-WINDOW]
            text = self._decode(self._window)
        self._taken = len(text) - self._open

    def _add_byte(self, byte: bytes) -> None:
        """SentencePiece's byte tokens bypass the window, where a stray one spoils a whole run."""
        self._close_window()
        self._held += self._bytes.decode(byte)
        if not self._window:  # the next token is not the text's first, and must keep its space
            self._window = self._tokenizer.encode("a", add_special_tokens=False).ids
            self._taken = len(self._decode(self._window))

    def _close_window(self) -> None:
        self._held += BROKEN * self._open
        self._taken += self._open
        self._open = False

    def _release(self) -> list[tuple[str, Source]]:
        pieces = [(self._held, self._waiting[0])] if self._held else []
        self._held, self._waiting = "", []
        return pieces

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
