"""Takes the tool calls out of an answer as it comes. What is no well-formed call stays text."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from dssd.records.parts import ToolCall
from dssd.text.tools import CallForm, Tools

TAG, PYTHON_TAG = "<tool_call>", "<|python_tag|>"
_OPENING, _CLOSING = re.compile(r"\s*<tool_call>\s*"), re.compile(r"\s*(?:</tool_call>|$)")


class CallReader(Protocol):
    def feed(self, text: str) -> str:
        """The further text that is sure to be no part of a call."""

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The rest of the text, and the calls."""


def _as_call(value: Any, tools: Tools) -> ToolCall | None:
    with suppress(ValueError, RecursionError, AttributeError, LookupError):
        found = json.loads(value) if isinstance(value, str) else value
        found = found.get("function", found)
        arguments = found.get("arguments", found.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        known = any(tool["function"]["name"] == found["name"] for tool in tools.listed)
        if known and isinstance(arguments, dict):
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return ToolCall(found["name"], text.encode().decode())
    return None


class _Tagged:
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the text."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held = tools, ""

    def feed(self, text: str) -> str:
        held = self._held + text
        starts = (at for at in range(len(held) + 1) if TAG.startswith(held[at : at + len(TAG)]))
        shown = held[: next(starts)].rstrip()
        self._held = held[len(shown) :]
        return shown

    def finish(self) -> tuple[str, list[ToolCall]]:
        text, held, calls = "", self._held, list[ToolCall]()
        while opening := _OPENING.search(held):
            end, call = opening.end(), None
            with suppress(ValueError, RecursionError):  # by its JSON, whose strings may hold tags
                value, after = json.JSONDecoder().raw_decode(held, end)
                if (closing := _CLOSING.match(held, after)) and (
                    call := _as_call(value, self._tools)
                ):
                    calls.append(call)
                    end = closing.end()
            text, held = text + held[: opening.start() if call else end], held[end:]
        return text + (held if held.strip() or not calls else ""), calls


class _Whole:
    """The whole answer is one JSON object, as Llama 3 writes a call, and as a required one is."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._held, self._is_text = tools, "", False

    def feed(self, text: str) -> str:
        self._held += text
        start = self._held.lstrip()
        self._is_text |= not (start.startswith(("{", PYTHON_TAG)) or PYTHON_TAG.startswith(start))
        shown, self._held = (self._held, "") if self._is_text else ("", self._held)
        return shown

    def finish(self) -> tuple[str, list[ToolCall]]:
        call = _as_call(self._held.strip().removeprefix(PYTHON_TAG), self._tools)
        return ("", [call]) if call else (self._held, [])


class _Templated:
    """By the response template that came with the model."""

    def __init__(self, tools: Tools, tokenizer: Any, prompt_ids: Sequence[int]) -> None:
        prefix = tokenizer.decode(list(prompt_ids))
        self._parser = tokenizer.get_response_parser(prefix=prefix, tools=list(tools.listed))
        self._tools, self._unread, self._failed = tools, "", False

    def feed(self, text: str) -> str:
        self._unread += text
        try:
            return "" if self._failed else self._content(self._parser.feed(text))
        except ValueError:
            self._failed = True
            return ""

    def finish(self) -> tuple[str, list[ToolCall]]:
        with suppress(ValueError):
            if not self._failed:
                message, events = self._parser.finalize()
                calls = [_as_call(each, self._tools) for each in message.get("tool_calls") or ()]
                if all(calls):
                    return self._content(events), list(filter(None, calls))
        return self._unread, []

    def _content(self, events: Sequence[Any]) -> str:
        chunks = (e for e in events if e["type"] == "region_chunk" and e["field"] == "content")
        text = "".join(each["text"] for each in chunks)
        self._unread = self._unread.partition(text)[2] if text else self._unread
        return text


def call_reader(
    form: CallForm, tools: Tools, tokenizer: Any, prompt_ids: Sequence[int]
) -> CallReader:
    if form == "template":
        return _Templated(tools, tokenizer, prompt_ids)
    return _Tagged(tools) if form == "tags" else _Whole(tools)
