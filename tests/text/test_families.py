"""The engine and the Detokenizer with SentencePiece's Unigram, held to `sentencepiece` itself."""

import io
import random
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dssd import Detokenizer
from dssd.model.runner import Runner
from tests.tiny import PROSE, save_model

WORDS = [*PROSE.split(), "ｆｏｘ", "ﬁt", "🦊", "Ω", "cats,", "42", "a@@b"]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)


def trained(byte_fallback):
    rng, file = random.Random(0), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(PROSE.split(), k=9)) for _ in range(200)),
        model_writer=file,
        vocab_size=45 + 256 * byte_fallback,
        hard_vocab_limit=False,
        byte_fallback=byte_fallback,
        user_defined_symbols=["@@"],
        minloglevel=2,
    )
    proto = ModelProto.FromString(file.getvalue())
    backend = Tokenizer(
        models.Unigram([(p.piece, p.score) for p in proto.pieces], 0, byte_fallback)
    )
    backend.normalizer = normalizers.Sequence(
        [
            normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap),
            normalizers.Replace(Regex(" +"), " "),
        ]
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.add_tokens([AddedToken("@@", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=backend), file.getvalue()


def t5():
    proto = Path(hf_hub_download("google-t5/t5-small", "spiece.model")).read_bytes()
    return AutoTokenizer.from_pretrained("google-t5/t5-small"), proto


@pytest.fixture(scope="module", params=["unknown", "byte fallback", "t5"])
def family(request, load, tmp_path_factory):
    tokenizer, proto = t5() if request.param == "t5" else trained(request.param != "unknown")
    folder = save_model(
        tmp_path_factory.mktemp("model"), vocab_size=len(tokenizer), tokenizer=tokenizer
    )
    return load(folder), sentencepiece.SentencePieceProcessor(model_proto=proto), request.param


@given(text=TEXTS, size=st.integers(1, 5))
def test_ids_scores_and_text_are_those_of_sentencepiece(family, text, size):
    engine, theirs, name = family
    tokens, ids = engine.stream(text).request.inputs.tokens, theirs.encode(text)
    assert [token.id for token in tokens] == ids + [theirs.eos_id()] * (name == "t5")
    for token, id_ in zip(tokens, ids, strict=False):
        kind = "unknown" if theirs.is_unknown(id_) else "byte" if theirs.is_byte(id_) else "text"
        assert (token.piece, token.kind) == (theirs.id_to_piece(id_), kind)
        assert token.score == pytest.approx(theirs.get_score(id_))

    detokenizer = Detokenizer(engine.tokenizer)
    chunks = [ids[at : at + size] for at in range(0, len(ids), size)]
    pieces = [
        piece for chunk in chunks for piece in detokenizer.feed(chunk, ["model"] * len(chunk))
    ]
    joined = "".join(part for part, _ in pieces + detokenizer.flush())
    assert joined.replace("<unk>", " ⁇ ") == theirs.decode(ids)


def test_a_run_has_the_text_of_its_ids(family):
    engine, _, name = family
    run = engine.generate("the red fox", max_new_tokens=60, compare=True, temperature=1, seed=1)
    assert run.identical
    decode = partial(engine.tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    whole = decode(run.prompt_ids + run.ids).removeprefix(decode(run.prompt_ids))
    # Beside a stray byte, the whole decode gives up on valid ones too.
    assert run.text == whole or (name == "byte fallback" and "\ufffd" in whole)
    assert run.text == run.ar.text


@pytest.mark.parametrize("typed", ["a</s>b", "a＜/s＞b"], ids=["plain", "full width"])
def test_a_control_piece_of_the_vocabulary_stays_text(family, typed):
    engine, theirs, name = family
    assert engine.stream(typed).request.prompt_ids.count(theirs.eos_id()) == (name == "t5")
    allowed = engine.stream("a</s>b", reserved="allow").request.prompt_ids
    assert allowed.count(theirs.eos_id()) == 1 + (name == "t5")


def test_what_the_normaliser_removes_is_reported(family):
    assert family[0].stream("a\x01 fox").request.inputs.dropped == "\x01"


def test_a_continued_text_keeps_the_space_before_its_first_word(family, monkeypatch):
    engine, theirs, _ = family
    monkeypatch.setattr(Runner, "pick_after", lambda *_: theirs.encode("on")[0])
    assert engine.generate("the cat", max_new_tokens=1).text.startswith(" ")
