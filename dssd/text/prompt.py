"""Turns a prompt into ids. What a message spells, such as `<|im_end|>`, stays ordinary text."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from dssd.errors import InputError

Message = Mapping[str, str]
Prompt = str | Sequence[Message]


def _check_unicode(name: str, text: str) -> None:
    if broken := re.search("[\ud800-\udfff]", text):
        raise InputError(f"The {name} is not valid Unicode at offset {broken.start()}.")


def as_messages(prompt: Prompt) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(
            f"A prompt is a string or a list of messages, not {type(prompt).__name__}."
        )
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"Message {number} needs a 'role' and a 'content', both strings.")
        _check_unicode("prompt", message["content"])
    if not any(message["content"].strip() for message in messages):
        raise InputError("The prompt is empty.")
    return list(messages)


class PromptEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._reserved = {token.content: (id_, token) for id_, token in added if token.special}
        longest_first = sorted(self._reserved, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._nonce = secrets.token_hex(16)  # makes stand-ins that no prompt can contain

    def encode(self, prompt: Prompt, template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        messages, options = as_messages(prompt), template_kwargs or {}
        if not self._tokenizer.chat_template:
            if not isinstance(prompt, str):
                raise InputError("This model has no chat template, so its prompt must be a string.")
            return list(self._tokenizer.encode(prompt, split_special_tokens=True))
        if not any(self._spellings.search(message["content"]) for message in messages):
            text = self.render(messages, options)
            return list(self._tokenizer.encode(text, add_special_tokens=False))

        # Hide the messages' spellings from the template. Then give the template's own markers
        # aliases, and encode with a tokenizer that knows the markers by those alone.
        hidden = [{**m, "content": self._to_aliases(m["content"])} for m in messages]
        aliases = {self._alias(spelling): spelling for spelling in self._reserved}
        text = re.sub(
            f"{self._nonce}-\\d+-|{self._spellings.pattern}",
            lambda match: aliases.get(match[0]) or self._alias(match[0]),
            self.render(hidden, options),
        )
        backend, true_ids = self._aliased
        return [
            true_ids.get(id_, id_) for id_ in backend.encode(text, add_special_tokens=False).ids
        ]

    def encode_prediction(self, text: str) -> list[int]:
        """As the model would write it, so with no template. Models end their lines with LF."""
        _check_unicode("prediction", text)
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        encode = self._tokenizer.encode
        return list(encode(text, add_special_tokens=False, split_special_tokens=True))

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refused the prompt: {error}") from error
        return text

    def _alias(self, spelling: str) -> str:
        return f"{self._nonce}-{self._reserved[spelling][0]}-"

    def _to_aliases(self, text: str) -> str:
        return self._spellings.sub(lambda match: self._alias(match[0]), text)

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.encode_special_tokens = True
        true_ids = {}
        for spelling, (id_, token) in self._reserved.items():
            alias = self._alias(spelling)
            edges = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": token.normalized}
            backend.add_tokens([AddedToken(alias, **edges)])
            true_ids[backend.encode(alias, add_special_tokens=False).ids[0]] = id_
        return backend, true_ids
