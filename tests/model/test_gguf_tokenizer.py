"""Tokenizers rebuilt from a file's keys, held to those that transformers gives their sources."""

import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaTokenizer, Qwen2Tokenizer

from dssd.model.gguf.tokenizer import read_tokenizer
from tests.tiny import PROSE

PARTS = [*PROSE.split(), " ", "  ", "\n", "\n\n", "1.", "1234", "'S", "e\u0301", "🦊", "!?"]
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=12).map("".join)
CORPUS = [PROSE, " ".join(PARTS), "".join(PARTS)] * 20


def rebuilt(**keys):
    return read_tokenizer("file", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})


def byte_level_keys():
    """Its merges cross every boundary, so a wrong cut gives other ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*CORPUS, *PARTS * 99], trainer)
    model = json.loads(backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {"model": "gpt2", "tokens": tokens, "merges": list(map(" ".join, model["merges"]))}


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    file, folder = io.BytesIO(), tmp_path_factory.mktemp("llama")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROSE] * 20),
        model_writer=file,
        model_type="bpe",
        vocab_size=330,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    pieces = ModelProto.FromString(file.getvalue()).pieces
    ours = rebuilt(
        model="llama",
        tokens=[each.piece for each in pieces],
        scores=[each.score for each in pieces],
        token_type=[TokenType(each.type) for each in pieces],
        bos_token_id=1,
    )
    return ours, LlamaTokenizer.from_pretrained(folder, add_bos_token=True)


@pytest.fixture(scope="module")
def qwen_2():
    keys = byte_level_keys()
    vocabulary = {token: id_ for id_, token in enumerate(keys["tokens"])}
    merges = [tuple(pair.split(" ")) for pair in keys["merges"]]
    return rebuilt(pre="qwen2", **keys), Qwen2Tokenizer(vocab=vocabulary, merges=merges)


@given(TEXTS)
def test_ids_and_text_are_those_of_the_source(llama_2, qwen_2, text):
    for ours, theirs in (llama_2, qwen_2):
        assert (ids := ours.encode(text)) == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids)


def test_llama_3_cuts_numbers_in_threes_and_keeps_a_lists_line_breaks():
    cut = rebuilt(pre="llama-bpe", **byte_level_keys()).backend_tokenizer.pre_tokenizer
    text = "Steps:\n\n1. It'S 1234"
    pieces = [text[start:end] for _, (start, end) in cut.pre_tokenize_str(text)]
    assert pieces == ["Steps", ":\n\n", "1", ".", " It", "'S", " ", "123", "4"]
