"""Turns the body of an OpenAI request into the engine's prompts and options.

It only renames: the engine checks each value, so Python and the API agree.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dssd.errors import InputError, check_number, quoted
from dssd.serving.openai.errors import ApiError
from dssd.text.messages import as_messages, is_ids

MAX_CHOICES = 128
# These have the same name and meaning in the engine. The second line is beyond OpenAI's.
SAME = (
    *("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos", "drafters", "exit_layer"),
)
SAME_IN_CHAT = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
# These cannot change an answer.
HARMLESS = (
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
# DSSD lacks these, and takes each only with the value that turns it off.
LACKED = {"logit_bias": {}, "modalities": ["text"], "verbosity": "medium", "suffix": ""}


@dataclass(frozen=True)
class Completion:
    """All that one request asks for. It has `n` choices for each prompt."""

    chat: bool
    model: Any
    prompts: list[Any]
    options: Mapping[str, Any]
    n: int
    stream: bool
    stream_usage: bool
    echo: bool


def parse(body: Any, chat: bool) -> Completion:
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    fields = _Fields({k: v for k, v in body.items() if v is not None and k not in HARMLESS})
    same = SAME + SAME_IN_CHAT * chat
    options = {"temperature": 1.0} | {name: fields.pop(name) for name in same if name in fields}
    older = fields.number("max_tokens", least=1)
    options["max_new_tokens"] = fields.number("max_completion_tokens", least=1) or older
    options["json_schema"] = _schema(fields.typed("response_format", dict, {"type": "text"}))
    options["prediction"] = _prediction(fields.typed("prediction", dict, {}))
    n, echo = fields.number("n", least=1, most=MAX_CHOICES) or 1, False
    if chat:
        prompts, top = (
            [_messages(fields.typed("messages", list))],
            fields.number("top_logprobs", 0, 20),
        )
        if fields.typed("logprobs", bool, False):
            options["logprobs"] = top or 0
        elif top:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    else:
        prompts, echo = (
            _prompts(fields.typed("prompt", str | list)),
            fields.typed("echo", bool, False),
        )
        # Its caller writes any template itself, so the markers are meant.
        options |= {"raw": True, "reserved": "allow", "logprobs": fields.number("logprobs", 0, 20)}
        if echo and (options["logprobs"] is not None or is_ids(prompts[0])):
            raise ApiError("DSSD lacks echo with logprobs or with a prompt of ids.", param="echo")
    if n * len(prompts) > MAX_CHOICES:
        raise ApiError(f"A request may have at most {MAX_CHOICES} choices in all.", param="n")
    usage = bool(fields.typed("stream_options", dict, {}).get("include_usage"))
    model, stream = fields.typed("model", str, ""), fields.typed("stream", bool, False)
    for name, value in fields.items():
        if value != (LACKED | {"best_of": n}).get(name):
            raise ApiError(
                f"DSSD lacks {quoted(name)}, which may change the answer.", param=name[:60]
            )
    return Completion(chat, model, prompts, options, n, stream, usage, echo)


class _Fields(dict[str, Any]):
    """Each is taken out as it is read, so those that are left are unknown."""

    def typed(self, name: str, kind: Any, default: Any = None) -> Any:
        if not isinstance(value := self.pop(name, default), kind):
            fault = "is required" if value is None else f"cannot be {quoted(value)}"
            raise ApiError(f"{name} {fault}.", param=name)
        return value

    def number(self, name: str, least: int, most: float = float("inf")) -> Any:
        try:
            if (value := self.pop(name, None)) is not None:
                check_number(name, value, int, least, most)
        except InputError as error:
            raise ApiError(str(error), param=name) from error
        return value


def _schema(given: Mapping[str, Any]) -> Any:
    kind, named = given.get("type"), given.get("json_schema")
    if kind in ("text", "json_object"):
        return given.get("schema", {"type": "object"}) if kind == "json_object" else None
    if kind == "json_schema" and isinstance(named, dict) and isinstance(named.get("schema"), dict):
        return named["schema"]
    raise ApiError(
        "response_format needs the type 'text' or 'json_object', or 'json_schema' with a schema.",
        param="response_format",
    )


def _prediction(given: Mapping[str, Any]) -> str | None:
    content: Any = given.get("content", "") if given.get("type", "content") == "content" else None
    with suppress(TypeError, LookupError):
        return content if isinstance(content, str) else "".join(part["text"] for part in content)
    raise ApiError("prediction needs the type 'content', and text as that.", param="prediction")


def _prompts(given: Any) -> list[Any]:
    prompts = [given] if isinstance(given, str) or is_ids(given) else given
    if not (
        prompts and (all(isinstance(each, str) for each in prompts) or all(map(is_ids, prompts)))
    ):
        raise ApiError(
            "prompt must be a text or a list of ids, or a list of those.", param="prompt"
        )
    return list(prompts)


def _messages(given: list[Any]) -> list[dict[str, Any]]:
    """In the form that chat templates take: with a call's arguments as an object."""
    try:
        messages = [{k: v for k, v in each.items() if v is not None} for each in as_messages(given)]
    except InputError as error:
        raise ApiError(str(error), param="messages") from error
    for message in messages:
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        if message["role"] not in ("system", "user", "assistant", "tool"):
            raise ApiError(f"There is no role {quoted(message['role'])}.", param="messages")
        with suppress(ValueError, TypeError, LookupError, RecursionError):  # it then stays as it is
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages
