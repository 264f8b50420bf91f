"""Applies a model's chat template, and finds out what the template does with a conversation."""

import inspect
import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dssd.errors import InputError, first_line, quoted
from dssd.text.messages import Message

# Of the arguments of `apply_chat_template`, these shape the text. The others shape its result.
TEXT_ARGUMENTS = {"tools", "documents", "chat_template"}
TEXT_ARGUMENTS |= {"add_generation_prompt", "continue_final_message"}
GAP = "\0"  # stands for a turn's content


def render(tokenizer: Any, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
    settings = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return str(tokenizer.apply_chat_template(list(messages), tokenize=False, **settings))
    except Exception as error:  # a template is a program, and can raise anything
        cause = first_line(error)
        raise InputError(f"The model's chat template refused the prompt: {cause}") from error


def parse_options(text: str) -> dict[str, Any] | None:
    """The template's arguments, as they are typed into a command or the page."""
    with suppress(ValueError, RecursionError):
        if isinstance(options := json.loads(text.strip() or "null"), dict | None):
            return options
    raise InputError(
        'The template arguments must be a JSON object, such as {"enable_thinking": false}, '
        f"not {quoted(text)}."
    )


def check_options(tokenizer: Any, options: Mapping[str, Any]) -> None:
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters if options else ()
    for name in options:
        if name in arguments and name not in TEXT_ARGUMENTS:
            raise InputError(f"chat_template_kwargs cannot set {quoted(name)}.")


def around_turns(tokenizer: Any, *roles: str) -> list[str]:
    """What the template writes before, between and after such turns. Nothing, if it refuses."""
    turns = [{"role": role, "content": GAP} for role in roles]
    with suppress(InputError):
        return render(tokenizer, turns, {"add_generation_prompt": False}).split(GAP)
    return []


def check_nothing_is_dropped(
    tokenizer: Any, messages: Sequence[Message], options: Mapping[str, Any]
) -> None:
    """A template skips what it does not know, without a word. So each part gets a number at its
    end, and the numbers are looked for in the text."""
    nonce, parts = str(secrets.randbits(64)), list[str]()

    def mark(text: str, part: str) -> str:
        parts.append(part)
        return f"{text}{nonce}{len(parts):07}"

    def mark_names(value: Any, part: str) -> Any:
        if isinstance(value, list | tuple):
            return [mark_names(each, part) for each in value]
        if not isinstance(value, Mapping):
            return value
        if "function" in value:
            return {**value, "function": mark_names(value["function"], part)}
        key = next((key for key in ("name", "text") if isinstance(value.get(key), str)), None)
        return {**value, key: mark(value[key], part)} if key else value

    marked = [dict(message) for message in messages]
    for number, message in enumerate(marked, 1):
        if calls := message.get("tool_calls"):  # many templates then leave the content out
            message["tool_calls"] = mark_names(calls, f"the tool_calls of message {number}")
        elif message["content"].strip():
            about = f"message {number}, whose role is {quoted(message['role'])}"
            message["content"] = mark(message["content"], about)
    lists = {name: mark_names(options.get(name), f"the {name}") for name in ("tools", "documents")}
    text = render(tokenizer, marked, {**options, **lists, "continue_final_message": False})
    found = {after[:7] for after in text.split(nonce)[1:]}
    for index, part in enumerate(parts, 1):
        if f"{index:07}" not in found:
            raise InputError(f"The model's chat template would leave out {part}.")
