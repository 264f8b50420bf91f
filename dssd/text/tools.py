"""A request's tools: how the model is told of them, and the grammar of a call that is required."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dssd.errors import InputError, quoted
from dssd.text.grammar import MAX_CHARACTERS, json_rule, read_schema
from dssd.text.messages import Message, check_size

MAX_TOOLS = 128
type CallForm = Literal["template", "tags", "json", "required"]
INSTRUCTION = (
    "You can use these tools, each given with the JSON schema of its arguments:\n{tools}\n"
    'To call one, answer with {{"name": its name, "arguments": its arguments}}.'
)


@dataclass(frozen=True)
class Tools:
    listed: Sequence[Mapping[str, Any]]  # in OpenAI's form, which templates take too
    required: Sequence[str]  # one of these must be called, if there are any
    may_call: bool
    parallel: bool

    @staticmethod
    def parse(tools: Any, choice: Any, parallel: bool) -> "Tools | None":
        if not tools and choice in (None, "auto", "none"):
            return None
        if not tools:
            raise InputError(f"tool_choice is {quoted(choice)}, and there are no tools.")
        if not (isinstance(tools, list | tuple) and 0 < len(tools) <= MAX_TOOLS):
            raise InputError(
                f"tools must be a list of 1 to {MAX_TOOLS} tools, not {quoted(tools)}.", "tools"
            )
        check_size("list of tools", tools, 5 * MAX_CHARACTERS)
        names = [_name(tool, "Each of the tools") for tool in tools]
        if choice in (None, "auto", "none", "required"):
            return Tools(tools, names * (choice == "required"), choice != "none", parallel)
        if (
            name := _name(choice, "tool_choice, unless 'auto', 'none' or 'required',")
        ) not in names:
            raise InputError(f"tool_choice names {quoted(name)}, which is none of the tools.")
        return Tools(tools, [name], True, parallel)

    def call_form(self, tokenizer: Any) -> CallForm | None:
        """How its calls will be written. None if there are to be none."""
        template = str(tokenizer.chat_template)
        if self.required or not self.may_call:
            return "required" if self.required else None
        if getattr(tokenizer, "response_template", None):
            return "template"
        if "<tool_call>" in template and "<function=" not in template:
            return "tags"
        if '"parameters"' in template and "ipython" in template:
            return "json"
        raise InputError(
            "This model has no form for calling tools that DSSD can read, so tool_choice cannot be "
            "'auto'. Pass 'required' or name a tool, which works on any model."
        )

    def grammar(self) -> str:
        """Of one call. Each tool's schema is a rule of its own, so that its `$ref`s still hold."""
        functions = (tool["function"] for tool in self.listed)
        calls, rules = [], []
        for number, each in enumerate(f for f in functions if f["name"] in self.required):
            given = each.get("parameters") or {"additionalProperties": False}
            schema = read_schema(given, f"schema of the tool {quoted(each['name'])}")
            rules.append(f"tool_{number}: {json_rule({'type': 'object', **schema})}")
            opening = f'{{"name": {json.dumps(each["name"])}, "arguments": '
            calls.append(f'{json.dumps(opening)} tool_{number} "}}"')
        return "\n".join([f"start: {' | '.join(calls)}", *rules])

    def written_into(self, messages: Sequence[Message]) -> list[Message]:
        """For a template that knows no tools: they, and any earlier calls, become plain text."""
        functions = "\n".join(_as_json(tool["function"]) for tool in self.listed)
        turns = [dict(message) for message in messages]
        for turn in turns:
            calls = (call.get("function", call) for call in _calls(turn.pop("tool_calls", None)))
            turn["content"] = "\n".join(filter(None, [turn["content"], *map(_as_json, calls)]))
            if turn["role"] == "tool":
                turn |= {"role": "user", "content": f"The tool's result: {turn['content']}"}
        if self.may_call:
            first = turns[0]
            first["content"] = f"{INSTRUCTION.format(tools=functions)}\n\n{first['content']}"
        return list(turns)


def _name(tool: Any, what: str) -> str:
    function = isinstance(tool, Mapping) and tool.get("type") == "function" and tool.get("function")
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise InputError(
            f'{what} must be as in {{"type": "function", "function": {{"name": ...}}}}, '
            f"not {quoted(tool)}."
        )
    return name


def _calls(given: Any) -> list[Any]:
    if not (
        isinstance(given or [], list) and all(isinstance(each, Mapping) for each in given or [])
    ):
        raise InputError(f"tool_calls must be a list of calls, not {quoted(given)}.")
    return list(given or [])


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
