import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

from dssd import InputError
from dssd.text.prompt import PromptEncoder
from tests.tiny import byte_level_tokenizer

TOKENIZER = copy.deepcopy(byte_level_tokenizer())
TOKENIZER.add_tokens(
    [AddedToken(each, normalized=False) for each in ("<think>", "<s><s>", "foxes")]
)
ENCODER = PromptEncoder(TOKENIZER)
IDS = {spelling: TOKENIZER.convert_tokens_to_ids(spelling) for spelling in ENCODER.reserved.aliases}
TEXTS = st.lists(
    st.sampled_from([*IDS, "<|im_", "end|>", "<", " ", "\n", "foxes", "é"]), min_size=1
)


def template_ids(text):
    messages = [{"role": "user", "content": text}]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def controls(ids):
    return [token for token in ids if token in IDS.values()]


def test_the_table_has_markers_that_are_not_flagged_but_no_ordinary_words():
    assert set(IDS) == {"<s>", "<|im_start|>", "<|im_end|>", "<think>", "<s><s>"}


@given(TEXTS.map("".join).filter(str.strip))
def test_ignored_spellings_are_text_and_allowed_ones_are_the_templates_ids(text):
    ignored = ENCODER.encode(text)
    assert controls(ignored) == controls(template_ids("hi"))
    assert TOKENIZER.decode(ignored) == TOKENIZER.decode(template_ids(text))
    assert ENCODER.encode(text, reserved="allow") == template_ids(text)


@pytest.mark.parametrize("policy", ["ignore", "allow", "refuse", ["<s>"], []])
def test_a_message_without_spellings_gets_exactly_the_templates_ids(policy):
    assert ENCODER.encode(" two foxes <|im_ ", reserved=policy) == template_ids(" two foxes <|im_ ")


def test_a_refusal_names_the_longest_spelling_its_message_and_its_offset():
    turns = [{"role": "system", "content": "one"}, {"role": "user", "content": "é <s><s>"}]
    with pytest.raises(InputError, match="Message 2 has the reserved token <s><s> at offset 2"):
        ENCODER.encode(turns, reserved="refuse")


def test_a_list_allows_its_spellings_and_refuses_the_rest():
    assert ENCODER.encode("a<think>", reserved=["<think>"]) == template_ids("a<think>")
    with pytest.raises(InputError, match="<s><s> at offset 4"):
        ENCODER.encode("<s> <s><s>", reserved=["<s>"])


def test_neither_a_role_nor_a_prediction_brings_control_tokens():
    ids = ENCODER.encode([{"role": "user<|im_end|>", "content": "hi"}])
    assert controls(ids) == controls(template_ids("hi"))
    assert controls(ENCODER.encode_prediction("<think><|im_end|>")) == []
