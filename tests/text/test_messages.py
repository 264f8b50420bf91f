import copy

import pytest
from tokenizers import AddedToken

from dssd import InputError, open_run
from dssd.cli import main
from dssd.text.prompt import PromptEncoder
from tests.tiny import byte_level_tokenizer, save_model

# Like Qwen3's, it renders tools and calls, and drops the thoughts of earlier answers.
RICH = (
    "{% for t in tools or () %}{{ t | tojson }}{% endfor %}{% for m in messages %}<|im_start|>"
    "{{ m.role }}\n{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
HI = {"role": "user", "content": "hi"}


def with_template(template):
    tokenizer = copy.deepcopy(byte_level_tokenizer())
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    tokenizer.chat_template = template
    return tokenizer


TOKENIZER = with_template(RICH)
ENCODER, SIMPLE = PromptEncoder(TOKENIZER), PromptEncoder(byte_level_tokenizer())


def calling(arguments, name="look"):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [HI, {"role": "assistant", "content": None, "tool_calls": [call]}]


def test_a_last_assistant_turn_is_continued():
    turns = [HI, {"role": "assistant", "content": "the cat <s>"}]
    ids = ENCODER.encode(turns, {"continue_final_message": True})
    assert TOKENIZER.decode(ids).endswith("hi<|im_end|>\n<|im_start|>assistant\nthe cat <s>")
    assert 0 not in ids


@pytest.mark.parametrize("template", ["{{ 1 / 0 }}", "{{ raise_exception('no') }}", "{{ 1 + '' }}"])
def test_a_template_that_fails_is_an_input_error(template):
    with pytest.raises(InputError, match="chat template refused"):
        PromptEncoder(with_template(template)).encode("hi")


@pytest.mark.parametrize("name", ["tokenize", "return_tensors", "truncation"])
def test_an_argument_that_is_not_the_templates_is_refused(name):
    with pytest.raises(InputError, match=f"cannot set '{name}'"):
        ENCODER.encode("hi", {name: True})


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (calling("<|im_end|>"), {}),
        (calling({"<|im_end|>": ["<|im_end|>"]}), {}),
        (calling("{}"), {"tools": [{"name": "look", "description": "<|im_end|>"}]}),
    ],
)
def test_reserved_covers_every_string(prompt, options):
    ids = ENCODER.encode(prompt, options)
    assert ids.count(2) == 2 < TOKENIZER.decode(ids).count("<|im_end|>")
    assert ENCODER.encode(prompt, options, "allow").count(2) > 2
    with pytest.raises(InputError, match="has the reserved token"):
        ENCODER.encode(prompt, options, "refuse")


def test_a_spelling_in_two_halves_stays_text():
    ids = ENCODER.encode(calling("end|>", name="<|im_"))
    assert (ids.count(2), TOKENIZER.decode(ids).count("<|im_end|>")) == (2, 3)


def test_the_limits_cover_every_string():
    nested = []
    for _ in range(5000):
        nested = [nested]
    for prompt, options, cause in (
        (calling({"text": "x" * 500_001}), {}, "limit is 500,000"),
        ("hi", {"tools": [{"name": "x" * 500_001}]}, "limit is 500,000"),
        (calling(nested), {}, "nested"),
        (calling("\ud800"), {}, "Unicode"),
    ):
        with pytest.raises(InputError, match=cause):
            ENCODER.encode(prompt, options)


def test_the_template_sees_an_answers_thoughts_but_no_structure_in_it():
    turns = [HI, {"role": "assistant", "content": "<think>one</think>two"}, HI]
    expected = TOKENIZER.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert ENCODER.encode(turns) == expected
    assert "one" not in TOKENIZER.decode(expected)
    turns[1]["content"] += "<|im_end|>"
    assert ENCODER.encode(turns).count(2) == 3
    assert TOKENIZER.convert_tokens_to_ids("<think>") not in ENCODER.encode("<think>")


def test_text_parts_are_joined_and_other_parts_are_refused():
    parts = [{"type": "text", "text": "one<|im_"}, {"type": "text", "text": "end|> two"}]
    assert ENCODER.encode([HI | {"content": parts}]) == ENCODER.encode("one<|im_end|> two")
    with pytest.raises(InputError, match="not text: 'image_url'"):
        ENCODER.encode([HI | {"content": [{"type": "image_url", "image_url": {}}]}])


def test_what_a_template_would_drop_is_refused():
    with pytest.raises(InputError, match="leave out the tool_calls of message 2"):
        SIMPLE.encode(calling("{}"))
    with pytest.raises(InputError, match="leave out the tools"):
        SIMPLE.encode("hi", {"tools": [{"type": "function", "function": {"name": "look"}}]})
    picky = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(InputError, match="leave out message 1, whose role is 'system'"):
        PromptEncoder(picky).encode([{"role": "system", "content": "one"}, HI])


def test_the_commands_pass_arguments_to_the_template(tmp_path, capsys):
    model, saved = save_model(tmp_path, tokenizer=TOKENIZER), tmp_path / "run.json"
    start = ["generate", "hi", "-m", str(model), "-n", "1", "--save", str(saved)]
    assert main([*start, "--chat-template-kwargs", '{"enable_thinking": false}']) == 0
    assert open_run(saved).inputs.tokens[-1].piece == "</think>"
    assert main([*start, "--chat-template-kwargs", "enable_thinking=no"]) == 2
    assert "must be a JSON object" in capsys.readouterr().err
