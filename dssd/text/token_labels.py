"""Describes single tokens, for the record of a run."""

import json
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any, Literal

from tokenizers.models import Unigram
from tokenizers.pre_tokenizers import ByteLevel

from dssd.records.parts import Token
from dssd.text.detokenizer import BROKEN, BYTE

# Printable bytes stand for themselves, and the others take the characters from U+0100 on, in order.
_BYTES = {each: ord(each) for each in ByteLevel.alphabet() if ord(each) < 256}
_BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted({*range(256)} - {*_BYTES.values()}))}


def _in_bytes(piece: str) -> str:
    """As SentencePiece spells bytes. Byte-level BPE has a printable character for each."""
    if BYTE.fullmatch(piece) or not set(piece) <= _BYTES.keys():
        return piece
    return "".join(f"<0x{_BYTES[character]:02X}>" for character in piece)


class TokenLabels:
    def __init__(self, tokenizer: Any, reserved: Collection[str]) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        self._reserved, self._unknown = reserved, getattr(backend.model, "unk_token", None)
        self._scores: dict[str, float] = {}
        if isinstance(backend.model, Unigram):
            model = json.loads(backend.to_str())["model"]
            self._scores = dict(model["vocab"])
            self._unknown = None if model["unk_id"] is None else model["vocab"][model["unk_id"]][0]
        self._lead = self._encode("a")  # a text's first token would lose its space
        self._lead_length = len(self._decode(self._lead))
        self.token, self._drops = cache(self._token), lru_cache(4096)(self._is_dropped)

    def dropped(self, text: str) -> str:
        """The characters of the text that leave no whole trace in its ids."""
        return "".join(each for each in dict.fromkeys(text) if self._drops(each))

    def _token(self, id_: int) -> Token:
        piece = self._backend.id_to_token(id_) or ""
        text = self._decode([*self._lead, id_])[self._lead_length :]
        kind: Literal["text", "reserved", "byte", "unknown"] = "text"
        if piece == self._unknown or not piece:
            kind = "unknown"
        elif piece in self._reserved:
            kind = "reserved"
        elif BROKEN in text or BYTE.fullmatch(piece):
            kind, text = "byte", _in_bytes(piece) if BROKEN in text else text
        return Token(id_, text, piece, kind, self._scores.get(piece))

    def _is_dropped(self, character: str) -> bool:
        if character.isspace() or character == BROKEN:
            return False
        back = self._decode(self._encode(character))
        return not back.strip() or BROKEN in back

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


def token_bytes(text: str) -> bytes:
    """Of a token with this `text`, which spells part of a character as its bytes."""
    if text and not BYTE.sub("", text):
        return bytes.fromhex("".join(BYTE.findall(text)))
    return text.encode()
