"""Checks a prompt, and brings it into the one form that chat templates are given."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dssd.errors import InputError, quoted

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]

MAX_CHARACTERS = 500_000  # of a prompt or a prediction, unless the context could hold more
MAX_MESSAGES = 10_000
MAX_DEPTH = 32  # of lists and mappings within each other
TEXT_PARTS = ("text", "input_text", "output_text")


def check_unicode(name: str, text: str) -> None:
    if broken := re.search("[\ud800-\udfff]", text):
        raise InputError(f"The {name} is not valid Unicode at offset {broken.start()}.")


def check_size(name: str, value: Any, most: int) -> None:
    """Counts every string in the value, however deep. Anything else counts as one character."""
    size = 0
    for count, leaf in enumerate(_leaves(value, 0)):
        size += len(leaf) if isinstance(leaf, str) else 1
        if count > most:  # counting on would take long
            raise InputError(f"The {name} has more than the limit of {most:,} characters.")
    if size > most:
        raise InputError(f"The {name} has {size:,} characters, and the limit is {most:,}.")


def check_prompt_size(messages: Sequence[Message], options: Mapping[str, Any], most: int) -> None:
    """With the template's options, such as tools, which become part of the prompt."""
    check_size("list of roles", [message["role"] for message in messages], most)
    parts = [
        value if key == "content" else (key, value)
        for message in messages
        for key, value in message.items()
        if key != "role"
    ]
    check_size("prompt", [*parts, *options.items()], most)


def strings(value: Any) -> Iterator[str]:
    """All within lists and mappings, keys too."""
    return (leaf for leaf in _leaves(value, 0) if isinstance(leaf, str))


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """A copy with each of its `strings` changed."""
    if isinstance(value, Mapping):
        return {map_strings(change, key): map_strings(change, part) for key, part in value.items()}
    if isinstance(value, list | tuple | set):
        return [map_strings(change, part) for part in value]
    return change(value) if isinstance(value, str) else value


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if not (isinstance(value, Mapping | list | tuple | set) and value):
        yield value
    elif depth > MAX_DEPTH:
        raise InputError(f"The prompt has values nested more than {MAX_DEPTH} deep.")
    else:
        parts: Iterable[Any] = value
        if isinstance(value, Mapping):
            parts = (part for item in value.items() for part in item)
        for part in parts:
            yield from _leaves(part, depth + 1)


def is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and all(type(each) is int for each in prompt)


def as_messages(prompt: Any) -> list[Message]:
    """Each has a role and a content that are strings, and keeps whatever else it had."""
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        raise InputError(
            f"A prompt is a string or a list of messages, not {type(prompt).__name__}."
        )
    if len(given) > MAX_MESSAGES:
        raise InputError(
            f"The prompt has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}."
        )
    messages = [_as_message(message, number) for number, message in enumerate(given, 1)]
    if not any(each["content"].strip() or each.get("tool_calls") for each in messages):
        raise InputError("The prompt is empty.")
    return messages


def _as_message(message: Any, number: int) -> Message:
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list | tuple):
            content = "".join(_text_of(part, number) for part in content)
        if isinstance(content, str):
            check_unicode("prompt", content + message["role"])
            return {**message, "content": content}
    raise InputError(
        f"Message {number} needs a 'role', and a 'content' that is text or a list of text parts."
    )


def _text_of(part: Any, number: int) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") in TEXT_PARTS:
        part = part.get("text", part)
    if not isinstance(part, str):
        kind = part.get("type", part) if isinstance(part, Mapping) else part
        raise InputError(f"Message {number} has a part that is not text: {quoted(kind)}.")
    return part


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """The system message goes first, in place of any that the prompt has."""
    if system is None:
        return prompt
    turns = (message for message in as_messages(prompt) if message["role"] != "system")
    return [{"role": "system", "content": system}, *turns]
