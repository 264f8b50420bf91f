"""Turns a prompt into ids."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from dssd.errors import ContextFullError, InputError
from dssd.text import template
from dssd.text.messages import (
    MAX_CHARACTERS,
    Message,
    Prompt,
    as_messages,
    check_prompt_size,
    check_size,
    check_unicode,
    map_strings,
    strings,
)
from dssd.text.reserved import Policy, Reserved

TEMPLATE_DATA = ("tools", "documents")  # the template's options that hold other people's text


def check_room(tokens: int, context: int) -> None:
    if tokens >= context:
        raise ContextFullError(
            f"The prompt has {tokens:,} tokens, and the context of {context:,} "
            "must hold both it and the answer."
        )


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
        raw: bool = False,
    ) -> list[int]:
        """A `raw` text goes without the template."""
        messages, options = as_messages(prompt), dict(template_kwargs or {})
        allowed = self.reserved.allowed(reserved)
        check_prompt_size(messages, options, self._longest)
        check_unicode("prompt", "".join(strings([messages, options])))
        if raw and (options or not isinstance(prompt, str)):
            raise InputError("A raw prompt is one plain text, with no turns, tools or template.")
        templated = self._has_template(options) and not raw
        if not templated and not (
            isinstance(prompt, str) and options.keys().isdisjoint(TEMPLATE_DATA)
        ):
            raise InputError(
                "This model has no chat template, so it takes one plain text, and no system "
                "prompt, tools or further turns."
            )

        data = {name: options[name] for name in TEMPLATE_DATA if name in options}
        typed = any(map(self.reserved.occur_in, strings([messages, data])))
        if allowed is not None:
            self._refuse_others(messages, data, allowed)
        if typed:
            # The swap after the template undoes this one, and hides the template's own markers.
            messages = [self._hide(message, allowed) for message in messages]
            options |= map_strings(partial(self.reserved.hide, kept=allowed or ()), data)
        text = self._render(messages, options) if templated else messages[0]["content"]
        ids = self._ids(self.reserved.swap(text) if typed else text, typed, whole=not templated)
        if self._context is not None:
            check_room(len(ids), self._context)
        return ids

    def encode_prediction(self, text: str) -> list[int]:
        """As the model would write it, so with no template. Models end their lines with LF."""
        check_size("prediction", text, self._longest)
        check_unicode("prediction", text)
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        return self._ids(text, self.reserved.occur_in(text), whole=False)

    def knows_tools(self, options: Mapping[str, Any]) -> bool:
        """Whether the template would tell the model of the tools among these options."""
        turn = [{"role": "user", "content": "?"}]
        try:
            template.check_nothing_is_dropped(self._tokenizer, turn, options)
        except InputError:
            return False
        return True

    def is_continued(self, template_kwargs: Mapping[str, Any] | None) -> bool:
        """Whether the answer goes on with the prompt's last text, and does not begin a turn."""
        options = template_kwargs or {}
        return bool(options.get("continue_final_message")) or not self._has_template(options)

    def _has_template(self, options: Mapping[str, Any]) -> bool:
        return bool(self._tokenizer.chat_template or options.get("chat_template"))

    def _render(self, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
        template.check_options(self._tokenizer, options)
        text = template.render(self._tokenizer, messages, options)
        if options or list(messages) != [{"role": "user", "content": messages[0]["content"]}]:
            template.check_nothing_is_dropped(self._tokenizer, messages, options)
        return text

    def _refuse_others(
        self, messages: Sequence[Message], data: Mapping[str, Any], allowed: Collection[str]
    ) -> None:
        places: dict[str, Any] = {f"Message {n}": each for n, each in enumerate(messages, 1)}
        if len(messages) == 1:
            places = {"The prompt": messages[0]}
        places |= {f"One of the {name}": value for name, value in data.items()}
        for place, value in places.items():
            for text in strings(value):
                self.reserved.refuse_others(text, allowed, place)

    def _hide(self, message: Message, allowed: Collection[str] | None) -> Message:
        hidden: dict[str, Any] = map_strings(
            partial(self.reserved.hide, kept=allowed or ()), message
        )
        if allowed is None and message["role"] == "assistant":
            hidden["content"] = self.reserved.hide(message["content"], self._answer_markers)
        return hidden

    @cached_property
    def _answer_markers(self) -> set[str]:
        """Those that a model writes within its turn, such as <think>, for the template to see."""
        frame = "".join(template.around_turns(self._tokenizer, "user", "assistant", "user"))
        return {
            spelling
            for spelling in self.reserved.aliases
            if "think" in spelling.lower()
            or not (spelling in self.reserved.special or spelling in frame)
        }

    def _ids(self, text: str, aliased: bool, whole: bool) -> list[int]:
        if aliased:
            return list(self.reserved.twin.encode(text, add_special_tokens=whole).ids)
        return list(self._tokenizer.encode(text, add_special_tokens=whole, verbose=False))
