import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from tests.page.test_answer import LONG
from tests.tiny import REAL_MODEL


@pytest.fixture
def client(address):
    client = Client(address, verbose=False, analytics_enabled=False)
    yield client
    client.close()


def test_the_one_endpoint_streams_pieces_and_then_the_statistics(client, load):
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/generate"]
    turns, options = (
        [{"role": "user", "content": LONG}],
        {"temperature": 0.7, "seed": 1, "max_new_tokens": 90},
    )
    job = client.submit(turns, options | {"compare": True}, api_name="/generate")
    stats, messages = job.result()["stats"], job.outputs()
    expected = load(REAL_MODEL).generate(turns, drafters=(), **options)
    pieces = [piece for message in messages for piece in message["pieces"]]
    assert "".join(text for text, _ in pieces) == stats["text"] == expected.text
    assert {source for _, source in pieces} == set(stats["sources"]) > {"model"}
    assert (stats["ids"], stats["identical"]) == (expected.ids, True)
    assert sum(bool(message["pieces"]) for message in messages) > 1


def test_limits_are_refused_while_the_engine_is_busy(client, address):
    busy = Client(address, verbose=False, analytics_enabled=False)
    running = busy.submit("word " * 7000, {"compare": True}, api_name="/generate")
    next(running)
    for arguments, cause in (
        (["word " * 9000], "has 9,031 tokens, and the context of 8,192"),
        (["x" * 500_001], "500,001 characters"),
        ([" "], "empty"),
        (["hi", {"max_new_tokens": 2049}], "from 1 to 2048"),
        (["hi", {"top_p": 2}], "top_p"),
        (["hi", {"chat_template_kwargs": {"chat_template": "x"}}], "only true and false"),
        (["hi", {}, "./elsewhere"], "offers only"),
    ):
        with pytest.raises(AppError, match=cause):
            client.predict(*arguments, api_name="/generate")
    assert not running.done()
    running.cancel()
    assert client.predict("hi", {"max_new_tokens": 1}, api_name="/generate")["stats"]["tokens"] == 1
    busy.close()


def test_a_request_past_the_size_limit_is_refused(address):
    body = b" " * 48_000_001
    assert httpx.post(f"{address}/gradio_api/queue/join", content=body).status_code == 413
