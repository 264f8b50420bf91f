"""Schemas, tools, penalties and logprobs, on a model that writes at random."""

import json
from collections import Counter

import jsonschema
import pytest
import torch

from dssd import InputError
from dssd.records.saved import from_json, to_json
from tests.tiny import PROMPT, Scripted, in_transformers, save_model

END = 2
SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"the cat": SHORT, "sat": {"type": "boolean"}, "é": {"enum": ["red", "ran"]}},
        "required": ["the cat", "é"],
    },
    {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 4},
    {
        "$defs": {"mat": {"type": "object", "properties": {"on": SHORT}, "required": ["on"]}},
        "anyOf": [{"$ref": "#/$defs/mat"}, {"const": "日本語 one"}],
    },
]


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.fixture(scope="module")
def ending(load, tmp_path_factory, pack):
    folder = save_model(tmp_path_factory.mktemp("ending"), generation={"eos_token_id": END})
    return load(folder, pack=pack)


@pytest.mark.parametrize("number", range(len(SCHEMAS)))
@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 1.5, "top_k": 9}, {"temperature": 1, "top_p": 0.9}]
)
def test_an_answer_fits_its_schema_and_is_that_of_constrained_plain_decoding(
    ending, number, sampling
):
    for seed in range(3 if sampling else 1):
        run = ending.generate(
            PROMPT, json_schema=SCHEMAS[number], seed=seed, compare=True, **sampling
        )
        assert (run.identical, run.finish_reason) == (True, "stop")
        jsonschema.validate(json.loads(run.text), SCHEMAS[number])


def test_what_is_forced_is_drafted_and_what_is_forbidden_takes_no_row(ending):
    run = ending.generate(PROMPT, json_schema=SCHEMAS[0], temperature=1, seed=0)
    assert run.stats["by_source"]["grammar"] > 4
    constraint = ending.requests.grammars.constraint(
        ending.stream("a", json_schema=SCHEMAS[0]).request.grammar
    )
    answer = []
    for round_ in run.rounds:
        paths = [[]]
        for node in round_.tree:
            assert constraint.allowed(answer + paths[node.parent])[node.id]
            paths.append([*paths[node.parent], node.id])
        answer += round_.ids
    without = ending.generate(
        PROMPT, json_schema=SCHEMAS[0], temperature=1, seed=0, drafters="copy"
    )
    assert (without.ids, "grammar" in without.sources) == (run.ids, False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "https://example.invalid/a"}}, "schema cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "schema cannot be used"),
        ({"json_schema": {"enum": ["x" * 1000] * 101}}, "the limit is 100,000"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"tools": [tool("a")]}, "no form for calling tools"),
        ({"tools": [tool("a")], "tool_choice": tool("b")}, "'b', which is none"),
        ({"tools": [{"name": "a"}]}, "Each of the tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"logprobs": 21}, "logprobs must be"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_followed_is_refused_at_once(ending, options, cause):
    with pytest.raises(InputError, match=cause):
        ending.stream(PROMPT, **options)


def test_a_required_tool_is_called_with_arguments_that_fit(ending):
    parameters = {
        "$defs": {"s": SHORT},
        "properties": {"a": {"$ref": "#/$defs/s"}},
        "required": ["a"],
    }
    tools, names = [tool('say "é"', parameters), tool("wait")], set()
    for choice in (*tools, "required"):
        run = ending.generate("one", tools=tools, tool_choice=choice, max_new_tokens=80)
        ((name, arguments),) = from_json(to_json(run).encode()).tool_calls
        jsonschema.validate(json.loads(arguments), {"const": {}} if name == "wait" else parameters)
        names.add(name)
        assert run.content == ""
    assert names == {'say "é"', "wait"}


def test_penalties_count_the_answer_alone_and_logprobs_are_the_models_own(engine, folder):
    options = {"frequency_penalty": 0.7, "presence_penalty": -1.5, "max_new_tokens": 40}
    answer = engine.generate(PROMPT, drafters=(), **options).ids
    run = engine.generate(PROMPT, drafters=[Scripted(answer, decoys=1)], logprobs=3, **options)
    assert (run.ids, len(set(answer)) < len(answer)) == (answer, True)
    logits = in_transformers(folder)(torch.tensor([run.prompt_ids + answer])).logits[0, -41:-1]
    for at, (row, (own, top)) in enumerate(zip(logits, run.logprobs, strict=True)):
        expected = row.log_softmax(0)
        assert own.logprob == pytest.approx(float(expected[answer[at]]), abs=1e-3)
        assert [each.id for each in top] == expected.topk(3).indices.tolist()
        for token, count in Counter(answer[:at]).items():
            row[token] -= 0.7 * count - 1.5
        assert row.argmax() == answer[at]


def test_ignore_eos_goes_on_to_the_end_of_the_context(load, tmp_path, answer):
    engine = load(save_model(tmp_path, generation={"eos_token_id": answer[1]}), max_context=60)
    assert engine.generate(PROMPT).ids == answer[:2]
    run = engine.generate(PROMPT, ignore_eos=True, max_new_tokens=None)
    assert (run.ids[:20], run.finish_reason) == (answer[:20], "context")


def test_a_raw_text_and_its_ids_are_continued_alike(engine):
    raw = engine.generate("one two", raw=True, max_new_tokens=9)
    assert raw.prompt_ids == engine.tokenizer.encode("one two")
    assert engine.generate(raw.prompt_ids, max_new_tokens=9).text == raw.text
    with pytest.raises(InputError, match="token -1"):
        engine.generate([5, -1])
