"""Reads the prompts that `dssd bench` and `dssd train` are given."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dssd.errors import InputError
from dssd.files import read_text
from dssd.text.messages import Message, Prompt, as_messages, strings, with_system
from dssd.text.table import plain_name, read_table

JSON, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
# Where a record may have its prompt. The first of these that it has counts.
CHATS = ("messages", "conversations", "conversation")
TEXTS = ("prompt", "turns", "instruction", "question", "query", "problem", "input", "inputs")
COLUMNS = (*CHATS, *TEXTS, "user_prompt", "prompt_text", "user_message", "message", "text", "user")
WRAPPERS = ("data", "rows", "prompts", "examples", "questions", "instances", "train")
ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
ROLES |= {"model": "assistant", "ai": "assistant"}
# Spec-Bench counts MT-Bench's eight categories as one task.
CONVERSATION = (
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
)
_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined may have several byte order marks


@dataclass(frozen=True)
class Entry:
    prompt: Prompt
    task: str = "prompts"
    place: str = ""  # the file and line, for messages

    @property
    def hash(self) -> str:
        """The same however the prompt was saved: as text or messages, with any spacing."""
        return _hash(as_messages(self.prompt))

    @property
    def hashes(self) -> set[str]:
        """With and without its system message, which does not make it a new prompt."""
        return {self.hash, _hash([m for m in as_messages(self.prompt) if m["role"] != "system"])}


def _hash(messages: list[Message]) -> str:
    turns = [[turn["role"], turn["content"].split()] for turn in messages]
    return hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:16]


def read_prompts(file: str | os.PathLike[str]) -> list[Entry]:
    """JSON or a table if the file's name says so, or else one prompt a line."""
    path, entries = Path(file).expanduser(), []
    text, suffix = read_text(path, path.name), path.suffix.lower()
    lines = ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1))
    records: Iterator[tuple[str, Any]] = (each for each in lines if each[1])
    if suffix in JSON:
        records = _json_records(text, path.name)
    elif table := read_table(text, path.name, COLUMNS, certain=suffix in TABLES):
        records = table
    for where, record in records:
        place = f"{path.name}, {where}"
        try:
            entries.append(_entry(record, place))
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    if not entries:
        raise InputError(f"{path} holds no prompts.")
    return entries


def _json_records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    """A file is JSON values one after another: a record on each line, or one list of them."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise InputError(f"{name}, line {line}: this JSON is nested too deeply.") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: this is not JSON. {error}.") from error
        if isinstance(value, dict) and value.keys().isdisjoint((*CHATS, *TEXTS)):
            value = next(
                (value[key] for key in WRAPPERS if isinstance(value.get(key), list)), value
            )
        if isinstance(value, list) and not any(map(_is_turn, value[:1])):
            yield from ((f"line {line}, item {n}", each) for n, each in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _is_turn(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def _entry(record: Any, place: str) -> Entry:
    fields = _fields(record)
    key = next((key for key in (*CHATS, *TEXTS) if fields.get(key)), None)
    if key is None:
        if fields.keys().isdisjoint((*CHATS, *TEXTS)):
            raise InputError("It needs a 'prompt', 'messages', 'conversations' or 'instruction'.")
        raise InputError("The prompt is empty.")
    prompt, task = fields[key], str(fields.get("category") or fields.get("task") or Entry.task)
    if key == "turns":
        prompt = prompt[0] if isinstance(prompt, list) else prompt
        task = "conversation" if task in CONVERSATION else task
    if isinstance(prompt, list):
        prompt = as_messages([*map(_turn, prompt)])
        while len(prompt) > 1 and prompt[-1]["role"] == "assistant":  # a logged answer
            prompt.pop()
    elif isinstance(prompt, str) and key != "prompt":
        prompt = _with_context(prompt, key, fields)
    as_messages(prompt)
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str) and system.strip():
        prompt = with_system(prompt, system)
    for _ in strings(prompt):  # which refuses what is nested too deeply to be sent anywhere
        pass
    return Entry(prompt, task, place)


def _fields(record: Any) -> Mapping[str, Any]:
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = {plain_name(key): value for key, value in record.items()}
    # A request in OpenAI's batch files, or a row from the Hub's dataset viewer.
    inner = fields.get("body") or fields.get("row")
    return (
        fields | {plain_name(k): v for k, v in inner.items()} if isinstance(inner, dict) else fields
    )


def _turn(turn: Any) -> Any:
    """As a message, from ShareGPT's form or with names in any letter case."""
    if not isinstance(turn, dict):
        return turn
    names = {"from": "role", "value": "content"}
    message = {names.get(key.lower(), key.lower()): value for key, value in turn.items()}
    if isinstance(role := message.get("role"), str):
        message["role"] = ROLES.get(role := role.strip().lower(), role)
    return message


def _with_context(text: str, key: str, fields: Mapping[str, Any]) -> Prompt:
    """Instruction data keeps the text to work on, and any earlier turns, beside the instruction."""
    parts = (fields.get(name) for name in ("input", "context") if name != key)
    text = "\n\n".join([text, *(part for part in parts if isinstance(part, str) and part.strip())])
    if not (history := fields.get("history")):
        return text
    if not (
        isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history)
    ):
        raise InputError("Its 'history' must be a list of [question, answer] pairs.")
    turns = [*(said for pair in history for said in pair), text]
    return [{"role": ("user", "assistant")[n % 2], "content": said} for n, said in enumerate(turns)]
