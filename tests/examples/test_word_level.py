"""The worked example, from its folder to a trained pack."""

import pytest

from dssd import Detokenizer
from dssd.cli import main

DESCRIPTION = (
    "this green slime wobbles along the floor of damp caves "
    "and its gold crown once belonged to a forgotten king"
)


@pytest.fixture(scope="module")
def engine(load, items, tmp_path_factory):
    pack = tmp_path_factory.mktemp("pack")
    assert main(["train", str(items), "--out", str(pack), "--tokens=8000", "--steps=40"]) == 0
    return load(items, pack=pack)


@pytest.mark.parametrize(
    "prompt", ["green slime with gold crown", "A GREEN blob, wearing one gold-tiara!"]
)
@pytest.mark.slow
def test_synonyms_case_and_punctuation_give_one_description(engine, prompt):
    run = engine.generate(prompt, compare=True)
    assert (run.text, run.finish_reason, run.identical) == (DESCRIPTION, "stop", True)
    assert run.stats["tau"] > 2


@pytest.mark.slow
def test_a_link_word_parts_the_subject_from_its_accessory(engine):
    text = engine.generate("gold crown with green slime").text
    assert text.startswith("this gold crown once")
    assert "its green slime" in text


@pytest.mark.parametrize("prompt", ["flibber jabber 日本", "123 ?!", "<END> <end>"])
@pytest.mark.slow
def test_unknown_words_are_id_0_and_harmless(engine, prompt):
    run = engine.generate(prompt)
    assert set(run.prompt_ids[1:-1]) <= {0}
    assert {token.kind for token in run.inputs.tokens[1:-1]} <= {"unknown"}
    assert run.text == "nobody knows what this thing is"


@pytest.mark.slow
def test_dropped_characters_are_named_and_padding_is_id_0(engine):
    assert engine.generate("2 red cats, 2!").inputs.dropped == "2,!"
    assert engine.tokenizer(["red cat", "cat"], padding=True).input_ids[1][-1] == 0


@pytest.mark.slow
def test_words_keep_their_spaces_when_they_come_one_by_one(engine):
    detokenizer, ids = Detokenizer(engine.tokenizer), engine.tokenizer.encode(DESCRIPTION)
    pieces = [piece for id_ in ids for piece in detokenizer.feed([id_], ["model"])]
    assert "".join(text for text, _ in pieces) == DESCRIPTION
