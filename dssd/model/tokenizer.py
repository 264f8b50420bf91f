"""Loads a model's tokenizer, and compares it with others."""

import hashlib
import json
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from dssd.errors import InputError
from dssd.model.folder import Folder
from dssd.text.template import GAP, around_turns, render

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
OLDER_VOCABULARIES = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")
TEMPLATE = "chat_template.jinja"
MOST_ADDED = 16  # tokens that a fine-tune is looked at without, to recognise its base


def words_file(folder: Folder) -> str | None:
    return next((file for file in ("tokenizer.json", *OLDER_VOCABULARIES) if file in folder), None)


def load_tokenizer(folder: Folder) -> Any:
    """transformers names no file in its errors, and makes an empty tokenizer from none at all."""
    if (words := words_file(folder)) is None:
        raise InputError(f"{folder.name} has no tokenizer.json.")
    if words == "vocab.json" and "merges.txt" not in folder:
        raise InputError(f"{folder.name} has neither tokenizer.json nor merges.txt.")
    for file in SETTINGS:
        folder.json(file)
    with folder.reading(TEMPLATE):
        if TEMPLATE in folder and not (folder.path / TEMPLATE).read_text("utf-8").strip():
            raise ValueError("It is empty.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("It has no words.")
    except Exception:
        if words.endswith(".json"):
            folder.json(words)
        with folder.reading(
            f"{words} with {'merges.txt' if words == 'vocab.json' else SETTINGS[0]}"
        ):
            raise
    if tokenizer.chat_template:
        _check_syntax(folder, tokenizer)
    return tokenizer


def _check_syntax(folder: Folder, tokenizer: Any) -> None:
    try:
        render(tokenizer, [{"role": "user", "content": GAP}], {})
    except InputError as error:
        if isinstance(error.__cause__, TemplateSyntaxError):
            with folder.reading(TEMPLATE if TEMPLATE in folder else SETTINGS[0]):
                raise error.__cause__ from None


def end_ids(tokenizer: Any) -> set[int]:
    """The tokenizer's end token, and the special token with which its template ends an answer."""
    ends = {tokenizer.eos_token_id} - {None}
    if tokenizer.chat_template and len(parts := around_turns(tokenizer, "user", "assistant")) > 2:
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
        ends |= {id_ for id_, each in added if each.special and parts[-1].startswith(each.content)}
    return ends


def same_words(first: Any, second: Any) -> bool:
    """Whether all tokens have the same ids in both, but for those that either has added."""
    added = {*first.get_added_vocab().values(), *second.get_added_vocab().values()}
    return all(id_ in added for _, id_ in first.get_vocab().items() ^ second.get_vocab().items())


def vocabulary_hash(tokenizer: Any, size: float = float("inf")) -> str:
    """Of the tokens whose ids are below `size`."""
    vocabulary = sorted(each for each in tokenizer.get_vocab().items() if each[1] < size)
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def extends(tokenizer: Any, base_hash: str, base_size: int) -> bool:
    """Whether this is the tokenizer with that hash, with or without tokens added at its end."""
    added = sorted(tokenizer.get_added_vocab().values(), reverse=True)
    sizes = (float("inf"), *(id_ for id_ in added if id_ == base_size), *added[:MOST_ADDED])
    return any(vocabulary_hash(tokenizer, size) == base_hash for size in sizes)
