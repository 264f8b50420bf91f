"""A real server, driven by the `openai` package."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pydantic
import pytest
from starlette.testclient import TestClient

from dssd import Engine
from dssd.cli import main
from dssd.serving.job import Job, JobRequest
from dssd.serving.openai.app import make_app
from dssd.serving.worker import MAX_WAITING, Worker
from tests.browser import served
from tests.test_docs import ROOT, blocks
from tests.tiny import REAL_MODEL

ASKED = [{"role": "user", "content": "Why is the sky blue?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


@pytest.fixture(scope="module")
def address():
    with served("-m", REAL_MODEL, "--api-key=first", "--api-key=second") as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(address):
    return openai.OpenAI(base_url=address, api_key="first", max_retries=0)


@pytest.fixture(scope="module")
def python():
    return Engine.load(REAL_MODEL).generate


def chat(client, messages=ASKED, **more):
    return client.chat.completions.create(
        model=REAL_MODEL, messages=messages, **{"max_tokens": 12} | more
    )


def test_choices_whole_and_streamed_are_the_answers_of_python(client, python):
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "top_p": 0.9, "stop": ["."]}
    runs = [
        python(ASKED, max_new_tokens=12, temperature=1, seed=s, logprobs=2, **options)
        for s in (7, 8)
    ]
    options |= {"seed": 7, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    with client.chat.completions.stream(
        model=REAL_MODEL,
        messages=ASKED,
        max_tokens=12,
        stream_options={"include_usage": True},
        **options,
    ) as stream:
        assert len(list(stream)) > 6
        streamed = stream.current_completion_snapshot
    for answer in (whole, streamed):
        for choice, run in zip(answer.choices, runs, strict=True):
            assert (choice.message.content, choice.finish_reason) == (run.text, run.finish_reason)
            tokens = choice.logprobs.content
            assert [each.logprob for each in tokens] == [own.logprob for own, _ in run.logprobs]
            assert {len(each.top_logprobs) for each in tokens} == {2}
        assert answer.usage.prompt_tokens == len(runs[0].prompt_ids)
        assert answer.usage.completion_tokens == sum(len(run.ids) for run in runs)
    assert sum(whole.dssd["by_source"].values()) == whole.usage.completion_tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_continue_texts_and_ids(client, python):
    run = python("Once upon a", raw=True, max_new_tokens=6)
    common = {"model": REAL_MODEL, "max_tokens": 6, "temperature": 0}
    both = client.completions.create(prompt=["Once upon a", "One, two,"], echo=True, **common)
    assert (both.choices[0].text, both.choices[1].index) == (f"Once upon a{run.text}", 1)
    chunks = list(
        client.completions.create(prompt=run.prompt_ids, logprobs=1, stream=True, **common)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == run.text
    assert "".join(t for chunk in chunks for t in chunk.choices[0].logprobs.tokens) == run.text
    assert [model.id for model in client.models.list()] == [client.models.retrieve(REAL_MODEL).id]


def test_the_manuals_example_runs(address, capsys):
    (code,) = blocks(ROOT / "docs/serving.md", "python")
    exec(code.replace("http://127.0.0.1:8000/v1", address).replace("unused", "first"), names := {})
    assert names["answer"].choices[0].message.content in capsys.readouterr().out


def test_a_prediction_is_drafted_and_counted(client):
    text = chat(client, temperature=0, max_tokens=30).choices[0].message.content
    prediction = {"type": "content", "content": [{"type": "text", "text": f"{text} zebra quilt"}]}
    answer = chat(client, temperature=0, max_tokens=30, prediction=prediction)
    details = answer.usage.completion_tokens_details
    assert (answer.choices[0].message.content, details.accepted_prediction_tokens) == (text, 30)
    assert (details.rejected_prediction_tokens >= 2, answer.dssd["tau"] > 2) == (True, True)


def test_a_schema_and_a_required_tool_work_end_to_end(client):
    class Place(pydantic.BaseModel):
        country: str = pydantic.Field(max_length=20)
        has_coast: bool

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    parsed = client.chat.completions.parse(
        model=REAL_MODEL, messages=messages, response_format=Place, seed=0
    )
    assert isinstance(parsed.choices[0].message.parsed, Place)
    options = {"tools": [WEATHER], "tool_choice": "required", "temperature": 0, "max_tokens": 60}
    (choice,) = chat(client, messages, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Paris"},
    )
    deltas = [chunk.choices[0].delta for chunk in chat(client, messages, stream=True, **options)]
    assert deltas[-1].tool_calls[0].function.arguments == call.function.arguments
    messages += choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain, 11 C"}
    assert (
        chat(client, messages, **options | {"tool_choice": "none", "max_tokens": 9})
        .choices[0]
        .message.content
    )


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"temperature": "hot", "stream": True}, 400, "'param': 'temperature'"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 1.5}, 400, "n must"),
        ({"tools": [WEATHER]}, 400, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template_kwargs"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, 400, "context_length_exceeded"),
        ({"messages": None}, 400, "messages is required"),
        ({"model": "other"}, 404, "model_not_found"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_has_its_status_and_names_the_cause(address, fields, status, named):
    body, key = (
        json.dumps({"messages": ASKED, "user": "x"} | fields),
        {"Authorization": "Bearer first"},
    )
    answer = httpx.post(f"{address}/chat/completions", content=body, headers=key)
    assert (answer.status_code, named in str(answer.json()["error"])) == (status, True)


def test_side_requests_evict_no_conversation_and_keys_share_none(client):
    def cached(caller, messages):
        return chat(caller, messages, max_tokens=3).usage.prompt_tokens_details.cached_tokens

    first = [{"role": "user", "content": "Tell me about the tides of the North Sea. " * 3}]
    second = [*first, {"role": "assistant", "content": "They"}, {"role": "user", "content": "More"}]
    cached(client, first)
    cached(client, [{"role": "user", "content": "Give this chat a title."}])
    assert cached(client.with_options(api_key="second"), second) == 0
    assert cached(client, second) > 50


def test_clients_that_leave_free_the_engine_and_harm_no_other(client, address, python):
    endless = {"messages": ASKED, "ignore_eos": True}

    def ask(number):
        if number % 3:
            return chat(client, seed=number, max_tokens=6).choices[0].message.content
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(
                f"{address}/chat/completions",
                json=endless,
                timeout=0.3,
                headers=client.auth_headers,
            )

    with chat(client, stream=True, max_tokens=None, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    start = time.monotonic()
    with ThreadPoolExecutor(9) as pool:
        answers = list(pool.map(ask, range(9)))
    assert time.monotonic() - start < 40  # an endless answer takes minutes
    for number, answer in enumerate(answers):
        assert (
            not number % 3
            or answer == python(ASKED, temperature=1, seed=number, max_new_tokens=6).text
        )


class Stuck:
    setup = None

    def ready(self, model): ...

    def load(self, model, progress):
        threading.Event().wait()


def test_other_sites_wrong_keys_and_a_full_queue_are_refused():
    worker = Worker(Stuck(), ["m"], 600, max_tokens=None)
    open_, keyed = (
        TestClient(make_app(worker, keys), "http://localhost:8000") for keys in ([], ["k"])
    )
    for caller, headers, status in (
        (open_, {}, 200),
        (open_, {"Origin": "http://localhost:8000"}, 200),
        (open_, {"Origin": "https://site.invalid"}, 403),
        (open_, {"Origin": "null"}, 403),
        (open_, {"Host": "site.invalid", "Origin": "http://site.invalid"}, 403),
        (keyed, {}, 401),
        (keyed, {"Authorization": "Bearer K"}, 401),
        (keyed, {"Authorization": "Bearer k", "Host": "box.invalid"}, 200),
    ):
        assert caller.get("/v1/models", headers=headers).status_code == status
    assert keyed.get("/health").json() == {"status": "ok"}
    for body, status in ((b"[" * 10**5, 400), (b"\xff", 400), (b" " * 9_000_000, 413)):
        assert open_.post("/v1/completions", content=body).status_code == status
    for _ in range(MAX_WAITING + 1):
        worker.submit(Job(JobRequest("m", "hi")))
    assert open_.post("/v1/completions", json={"prompt": "hi", "stream": True}).status_code == 429


def test_another_host_needs_a_key(capsys):
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert "needs an --api-key" in capsys.readouterr().err
