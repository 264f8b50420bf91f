"""Rebuilds a tokenizer from a GGUF file's keys, to give the ids of its source checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from dssd.errors import InputError, quoted

_CONTRACTIONS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD_START, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA_3 = rf"{_CONTRACTIONS}|{_WORD_START}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN_2 = _LLAMA_3.replace("{1,3}", "")
_CASED = rf"{_WORD_START}{_UPPER}*{_LOWER}+|{_WORD_START}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT_4O = rf"(?:{_CASED}){_CONTRACTIONS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_DIGITS = "digits"  # each by itself, and then as GPT-2
# A file only names how its text is cut before merging. None is GPT-2's own way.
SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt")),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _DIGITS),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "smaug-bpe", "dbrx"), _LLAMA_3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN_2),
    "tekken": _TEKKEN,
    "gpt-4o": _GPT_4O,
}
COMPOSED = ("qwen2", "deepseek-r1-qwen", "olmo", "mpt")  # these first bring a text into NFC
WITH_BOS = ("llama3", "llama-v3", "llama-bpe", "tekken")  # unless the file says otherwise


def read_tokenizer(name: str, keys: Mapping[str, Any]) -> Any:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama") or "tokens" not in own:
        raise InputError(f"{name} has a {quoted(kind)} tokenizer. Supported: gpt2, llama.")
    pieces = own["tokens"]
    types = own.get("token_type") or [TokenType.NORMAL] * len(pieces)
    used = [
        (id_, *each)
        for id_, each in enumerate(zip(pieces, types, strict=True))
        if each[1] != TokenType.UNUSED
    ]
    vocabulary = {piece: id_ for id_, piece, _ in reversed(used)}
    backend = (
        _byte_level(name, own, vocabulary) if kind == "gpt2" else _sentencepiece(own, vocabulary)
    )
    # Phi-3's markers swallow the space after them, which llama.cpp knows by the model's name.
    strips = kind == "llama" and keys.get("general.architecture") == "phi3"
    backend.add_tokens(
        [
            AddedToken(
                piece,
                special=type_ != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and piece not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for _, piece, type_ in used
            if type_ in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        ]
    )

    roles = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
    ids = {ours: own[key] for theirs, ours in roles.items() if (key := f"{theirs}_token_id") in own}
    usual = {"bos": kind == "llama" or own.get("pre") in WITH_BOS}
    added = {
        role: id_ for role, id_ in ids.items() if own.get(f"add_{role}_token", usual.get(role))
    }
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * ("bos" in added) + ["$A"] + ["eos"] * ("eos" in added),
        special_tokens=[
            {"id": role, "ids": [id_], "tokens": [pieces[id_]]} for role, id_ in added.items()
        ],
    )
    templates = {"default": keys.get("tokenizer.chat_template")}
    templates |= {
        n: keys[f"tokenizer.chat_template.{n}"] for n in keys.get("tokenizer.chat_templates", ())
    }
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=templates if len(templates) > 1 else templates["default"],
        **{
            f"{role}_token": pieces[id_]
            for role, id_ in ids.items()
            if types[id_] != TokenType.NORMAL
        },
    )


def _byte_level(name: str, own: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (pre := own.get("pre")) not in SPLITS:
        raise InputError(
            f"{name} has the pre-tokenizer {quoted(pre)}. Supported: {', '.join(SPLITS)}."
        )
    split, merges = SPLITS[pre], [tuple(pair.split(" ")) for pair in own["merges"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split in (_LLAMA_3, _TEKKEN)))
    steps: list[Any] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split in (None, _DIGITS))
    ]
    if split == _DIGITS:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif split:
        steps.insert(0, pre_tokenizers.Split(Regex(split), "isolated"))
    if pre in COMPOSED:
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return backend


def _sentencepiece(own: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    """Its BPE has no list of merges: any two pieces merge, in order of the result's score."""
    scores: Sequence[float] = own["scores"]
    merges = sorted(
        (-scores[id_], id_, vocabulary[piece[:cut]], piece[:cut], piece[cut:])
        for piece, id_ in vocabulary.items()
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    )
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    pairs = [merge[-2:] for merge in merges]
    backend = Tokenizer(
        models.BPE(vocabulary, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    spaced = bool(own.get("add_space_prefix", True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if spaced else "never", split=False
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(spaced))])
    return backend
