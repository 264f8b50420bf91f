"""The real server in this process, where what Gradio keeps and fetches can be seen."""

import gc
import json
import re
import socket
import time
from collections import Counter

import httpx
import pytest
from gradio import processing_utils, routes
from gradio_client import Client
from gradio_client.exceptions import AppError, ValidationError

import app
from dssd.serving import gradio_internals
from dssd.serving.body_limits import MAX_VALUES, has_too_many_values
from dssd.serving.engine_cache import EngineCache
from dssd.serving.worker import Worker

SHORT = {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradio_internals, "SWEEP_SECONDS", 0.05)
        worker = Worker(EngineCache(device="cpu"), [str(folder)], 600)
        page = app.launch(worker, port)
        yield page
        page.close(verbose=False)


@pytest.fixture
def client(server):
    client = Client(server.local_url, verbose=False, analytics_enabled=False)
    yield client
    client.close()


def tab(server, session, prompt):
    """Presses Generate, reads nothing, and closes."""
    event = next(each for each in server.fns.values() if each.name == "answer")
    data = [None, prompt, *(each.value for each in event.inputs[2:])]
    data[5] = 3  # the length
    with httpx.Client(base_url=f"{server.local_url}gradio_api") as http:
        with http.stream("GET", f"/heartbeat/{session}") as beat:
            beats = beat.iter_lines()
            next(beats)
            body = {"data": data, "fn_index": event._id, "session_hash": session}
            http.post("/queue/join", json=body).raise_for_status()
            while server._queue.event_ids_to_events:
                time.sleep(0.01)
        return http.get("/deep_link", params={"session_hash": session}).status_code


@pytest.mark.filterwarnings("ignore")  # or pytest would keep one for each tab
def test_nothing_of_a_closed_tab_stays(server, monkeypatch):
    monkeypatch.setenv("GRADIO_HEARTBEAT_INTERVAL", "0.05")

    def census():
        while server._queue.pending_messages_per_session:
            time.sleep(0.05)
        gc.collect()
        return Counter(type(each).__name__ for each in gc.get_objects())

    assert tab(server, "first", "one") == 404
    before = census()
    for number in range(20):
        tab(server, f"tab{number}", "-".join(["my", "secret", "x" * 500_000 * (number % 2)]))
    grown = {name for name, more in (census() - before).items() if more >= 20}
    assert grown <= {"TimerHandle", "Context"}  # cancelled timers, until they are due
    held = gc.get_referents(*gc.get_objects())
    held += gc.get_referents(*(each for each in held if type(each) in (dict, tuple)))
    assert not any(type(each) is str and re.search("my.secret.(x|$)", each) for each in held)


def test_no_url_is_fetched_for_a_visitor(server, client, monkeypatch):
    fetched = []

    async def fetch(*arguments, **_):
        fetched.append(arguments)
        raise RuntimeError

    monkeypatch.setattr(routes, "secure_url_stream_response", fetch)
    monkeypatch.setattr(processing_utils, "async_ssrf_protected_download", fetch)
    url = f"{server.local_url}config"
    for route in ("file=", "file%3D", "file/", "proxy="):
        assert httpx.get(f"{server.local_url}gradio_api/{route}{url}").status_code == 404
    file = {"path": url, "meta": {"_type": "gradio.FileData"}}
    address = f"{server.local_url}gradio_api/call/generate"
    event = httpx.post(address, json={"data": [[file], {}, None]}).json()["event_id"]
    assert "needs a 'role'" in httpx.get(f"{address}/{event}").text
    assert fetched == []


def test_one_clients_requests_queue_and_one_can_be_cancelled_alone(client):
    options = [{"max_new_tokens": 400}] * 3 + [SHORT] * 47
    jobs = [client.submit(f"one {n}", each, api_name="/generate") for n, each in enumerate(options)]
    next(jobs[2])
    jobs.pop(2).cancel()
    assert [job.result(60)["stats"]["tokens"] for job in jobs] == [400] * 2 + [3] * 47


def test_a_short_name_and_a_large_seed_give_what_python_gives(server, client, folder, engine):
    options = {"max_new_tokens": 20, "temperature": 1, "seed": 2**64}
    expected = engine.generate("one", **options).ids
    stats = client.predict("one", options, folder.name, api_name="/generate")["stats"]
    assert (stats["ids"], stats["seed"]) == (expected, 2**64)
    address = f"{server.local_url}gradio_api/call/generate"
    event = httpx.post(address, json={"data": ["one", options, None]}).json()["event_id"]
    assert f'"seed": {2**64}' in httpx.get(f"{address}/{event}").text


def test_huge_requests_get_short_messages(client):
    with pytest.raises(ValidationError, match="may have 10,000 messages"):
        client.predict([{"role": "user", "content": "a"}] * 100_000, api_name="/generate")
    with pytest.raises(AppError, match=r"^seed must be .{20,200}$"):
        client.predict("one", {"seed": "x" * 4_000_000}, api_name="/generate")


@pytest.mark.parametrize("text", [",", '"', "\\", '\\",[', "{"])
def test_values_are_counted_outside_strings_only(text):
    assert not has_too_many_values(json.dumps([text * 2 * MAX_VALUES, text]).encode())
    assert has_too_many_values(json.dumps([text, *[0] * MAX_VALUES]).encode())
