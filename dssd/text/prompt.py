"""Turns a prompt into ids."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from dssd.errors import InputError
from dssd.text.reserved import Policy, Reserved

Message = Mapping[str, str]
Prompt = str | Sequence[Message]

MAX_CHARACTERS = 500_000  # of a prompt or a prediction, unless the context could hold more
MAX_MESSAGES = 10_000


def check_unicode(name: str, text: str) -> None:
    if broken := re.search("[\ud800-\udfff]", text):
        raise InputError(f"The {name} is not valid Unicode at offset {broken.start()}.")


def check_size(name: str, texts: Sequence[str], most: int) -> None:
    if (size := sum(map(len, texts))) > most:
        raise InputError(f"The {name} has {size:,} characters, and the limit is {most:,}.")


def as_messages(prompt: Prompt) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, Sequence) or isinstance(messages, bytes):
        raise InputError(
            f"A prompt is a string or a list of messages, not {type(prompt).__name__}."
        )
    if len(messages) > MAX_MESSAGES:
        raise InputError(
            f"The prompt has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}."
        )
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"Message {number} needs a 'role' and a 'content', both strings.")
        check_unicode("prompt", message["content"] + message["role"])
    if not any(message["content"].strip() for message in messages):
        raise InputError("The prompt is empty.")
    return list(messages)


class PromptEncoder:
    """It changes nothing in the tokenizer, so any thread may use it."""

    def __init__(self, tokenizer: Any, context: int | None = None) -> None:
        self._tokenizer, self.reserved = tokenizer, Reserved(tokenizer)
        self._context, self._longest = context, max(MAX_CHARACTERS, 16 * (context or 0))

    def encode(
        self,
        prompt: Prompt,
        template_kwargs: Mapping[str, Any] | None = None,
        reserved: Policy = "ignore",
    ) -> list[int]:
        messages, allowed = as_messages(prompt), self.reserved.allowed(reserved)
        check_size("prompt", [m["content"] for m in messages], self._longest)
        check_size("list of roles", [m["role"] for m in messages], self._longest)
        templated = bool(self._tokenizer.chat_template)
        if not templated and not isinstance(prompt, str):
            raise InputError(
                "This model has no chat template, so it takes one plain text, and no system "
                "prompt or further turns."
            )
        if allowed is not None:
            for number, message in enumerate(messages, 1):
                place = f"Message {number}" if len(messages) > 1 else "The prompt"
                for text in (message["content"], message["role"]):
                    self.reserved.refuse_others(text, allowed, place)

        typed = any(self.reserved.occur_in(f"{m['role']} {m['content']}") for m in messages)
        if typed and allowed is None:
            # The swap after the template undoes this one, and hides the template's own markers.
            swap = self.reserved.swap
            messages = [
                {**m, "role": swap(m["role"]), "content": swap(m["content"])} for m in messages
            ]
        text = self.render(messages, template_kwargs or {}) if templated else messages[0]["content"]
        ids = self._ids(self.reserved.swap(text) if typed else text, typed, whole=not templated)
        if self._context is not None and len(ids) >= self._context:
            raise InputError(
                f"The prompt has {len(ids):,} tokens, and the context of {self._context:,} "
                "must hold both it and the answer."
            )
        return ids

    def encode_prediction(self, text: str) -> list[int]:
        """As the model would write it, so with no template. Models end their lines with LF."""
        check_size("prediction", [text], self._longest)
        check_unicode("prediction", text)
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        return self._ids(text, self.reserved.occur_in(text), whole=False)

    def render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refused the prompt: {error}") from error
        return text

    def _ids(self, text: str, aliased: bool, whole: bool) -> list[int]:
        if aliased:
            return list(self.reserved.twin.encode(text, add_special_tokens=whole).ids)
        return list(self._tokenizer.encode(text, add_special_tokens=whole, verbose=False))
