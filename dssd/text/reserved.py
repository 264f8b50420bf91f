"""Spellings such as `<|im_end|>` stand for structure. The caller says what they mean in a text."""

import json
import re
import secrets
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from dssd.errors import InputError, quoted

Policy = str | Sequence[str]  # one of POLICIES, or the spellings to allow
POLICIES = ("ignore", "allow", "refuse")
_MARKER = re.compile(r"<\S+>|\[\S+\]")  # such as <think>, which is often not flagged as special


class Reserved:
    """A tokenizer's reserved spellings, and a twin of it that knows them by secret aliases alone.

    To the twin a spelling is ordinary text, and only its alias gives its id.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._backend = tokenizer.backend_tokenizer
        added, nonce = self._backend.get_added_tokens_decoder().items(), secrets.token_hex(16)
        self.aliases = {
            token.content: f"{nonce}-{id_}-"
            for id_, token in added
            if token.special or _MARKER.fullmatch(token.content)
        }
        self.special = {token.content for _, token in added if token.special}
        self._gap = f"{nonce}--"  # the alias of nothing
        self._swapped = self.aliases | {alias: spelling for spelling, alias in self.aliases.items()}
        self._swapped[self._gap] = ""
        signs = (spelling for spelling in self.aliases if not spelling[0].isalnum())
        self._starts = tuple({each[:end] for each in signs for end in range(1, len(each))})
        longest_first = "|".join(map(re.escape, sorted(self.aliases, key=len, reverse=True)))
        self._spelling = re.compile(longest_first or "(?!)")
        self._either = re.compile(f"{nonce}-\\d*-|{self._spelling.pattern}")

    def allowed(self, policy: Policy) -> Collection[str] | None:
        """The spellings that become their ids, the rest being refused. None ignores them all."""
        if isinstance(policy, str) and policy in POLICIES:
            return {"ignore": None, "allow": self.aliases, "refuse": ()}[policy]
        if isinstance(policy, str) or not isinstance(policy, Collection):
            offer = ", ".join(map(repr, POLICIES))
            raise InputError(
                f"reserved must be {offer} or a list of spellings, not {quoted(policy)}."
            )
        for spelling in policy:
            if not isinstance(spelling, str) or spelling not in self.aliases:
                raise InputError(
                    f"reserved lists {quoted(spelling)}, which this model does not reserve."
                )
        return policy

    def refuse_others(self, text: str, allowed: Collection[str], place: str) -> None:
        for match in self._spelling.finditer(text):
            if match[0] not in allowed:
                raise InputError(
                    f"{place} has the reserved token {match[0]} at offset {match.start()}."
                )

    def occur_in(self, text: str) -> bool:
        """As typed, or once a normaliser has changed the case or width of its letters. One that
        begins at the text's end counts too, since a template may put its rest next."""
        normalizer = self._backend.normalizer
        forms = text, normalizer.normalize_str(text) if normalizer else ""
        return any(map(self._spelling.search, forms)) or text.rstrip().endswith(self._starts)

    def hide(self, text: str, kept: Collection[str] = ()) -> str:
        """Spellings become aliases, but for the `kept`."""
        text = self._spelling.sub(lambda m: m[0] if m[0] in kept else self.aliases[m[0]], text)
        if (trimmed := text.rstrip()).endswith(self._starts):
            return trimmed + self._gap + text[len(trimmed) :]
        return text

    def swap(self, text: str) -> str:
        """Spellings become aliases, and aliases become spellings."""
        return self._either.sub(lambda match: self._swapped[match[0]], text)

    @cached_property
    def twin(self) -> Tokenizer:
        whole, aliases = json.loads(self._backend.to_str()), self.aliases
        for token in whole["added_tokens"]:
            if token["content"] in aliases:
                token.update(content=aliases[token["content"]], single_word=False)
        # The vocabulary may have them too, and would then find them by itself.
        model = whole["model"]
        if model["type"] == "Unigram":
            model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {aliases.get(piece, piece): n for piece, n in model["vocab"].items()}
            model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
        if "merges" in model:
            pairs = model["merges"]
            model["merges"] = [
                pair for pair in pairs if aliases.keys().isdisjoint([*pair, "".join(pair)])
            ]
        return Tokenizer.from_str(json.dumps(whole | {"truncation": None, "padding": None}))
