"""Reads the prompts that `dssd bench` and `dssd train` are given."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dssd.errors import InputError
from dssd.text.prompt import Prompt, as_messages

JSON_LINES = (".jsonl", ".ndjson", ".json")
# Spec-Bench counts MT-Bench's eight categories as one task.
CONVERSATION = (
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
)


@dataclass(frozen=True)
class Entry:
    prompt: Prompt
    task: str = "prompts"
    place: str = ""  # the file and line, for messages

    @property
    def hash(self) -> str:
        """The same however the prompt was saved: as text or messages, with any spacing."""
        turns = [[turn["role"], turn["content"].split()] for turn in as_messages(self.prompt)]
        return hashlib.sha256(json.dumps(turns).encode()).hexdigest()[:16]


def read_prompts(file: str | os.PathLike[str]) -> list[Entry]:
    """JSON Lines if the file's name says so, or else one prompt a line."""
    path = Path(file).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path.name}, line {line}: this is not UTF-8 text.") from error

    entries = []
    for number, line_text in enumerate(text.split("\n"), 1):
        if line_text.strip():
            place = f"{path.name}, line {number}"
            try:
                if path.suffix.lower() in JSON_LINES:
                    entries.append(_entry(json.loads(line_text), place))
                else:
                    entries.append(Entry(line_text.strip(), place=place))
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}"
                raise InputError(f"{place}: each line must be one JSON object. {cause}.") from error
            except InputError as error:
                raise InputError(f"{place}: {error}") from error
    if not entries:
        raise InputError(f"{path} holds no prompts.")
    return entries


def _entry(fields: Any, place: str) -> Entry:
    if not isinstance(fields, dict) or not {"prompt", "messages", "turns"} & set(fields):
        raise InputError("A line needs 'prompt', 'messages' or 'turns'.")
    task = str(fields.get("category") or fields.get("task") or Entry.task)
    prompt = fields.get("messages") or fields.get("prompt") or ""
    if not prompt and (turns := fields.get("turns")):
        prompt = turns[0] if isinstance(turns, list) else turns
        task = "conversation" if task in CONVERSATION else task
    messages = as_messages(prompt)
    if len(messages) > 1 and messages[-1]["role"] == "assistant":  # a logged answer
        prompt = messages[:-1]
    return Entry(prompt, task, place)
