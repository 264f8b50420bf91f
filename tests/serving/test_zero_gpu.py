"""The real `spaces` package, with a scheduler of our own on loopback and the CPU for a GPU."""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from playwright.sync_api import expect

from dssd import InputError
from dssd.model.checkpoint import Checkpoint
from dssd.serving.backend import Offer
from tests.browser import ask, chromium, demo

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15), reason="spaces has no 3.15 build")

# Its patches of PyTorch need a CUDA build, so they alone are left out.
WITHOUT_CUDA = """
import sys, unittest.mock
nothing = {f"{name}.return_value": 0 for name in ("pack", "size", "is_in_bad_fork")}
sys.modules["spaces.zero.torch.patching"] = unittest.mock.Mock(**nothing)
import app
app.main()
"""


class Scheduler(BaseHTTPRequestHandler):
    def do_POST(self):
        url, status = urlsplit(self.path), 200
        self.server.calls.append((url.path, dict(parse_qsl(url.query))))
        answer = {"idle": self.server.idle, "nvidiaIndex": 0, "nvidiaUUID": "", "allowToken": "t"}
        if url.path == "/schedule" and self.server.out_of_quota:
            status, answer = 429, {"left": 3, "wait": 60}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture(scope="module")
def space(items, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Scheduler) as scheduler:
        scheduler.calls, scheduler.idle, scheduler.out_of_quota = [], True, False
        threading.Thread(target=scheduler.serve_forever, daemon=True).start()
        home = tmp_path_factory.mktemp("space")
        settings = {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{scheduler.server_port}",
            "DSSD_HOME": str(home),
        }
        with demo(str(items), ["-c", WITHOUT_CUDA], settings) as address:
            yield address, scheduler, home
        scheduler.shutdown()


def test_a_comparison_is_one_call_in_a_fork_whose_duration_follows_the_request(space):
    address, scheduler, home = space
    client = Client(address, verbose=False, headers={"X-IP-Token": "visitor"})

    def calls(path):
        return [query for called, query in scheduler.calls if called == path]

    for length, idle in ((2000, True), (2000, True), (30, False)):
        scheduler.idle, options = idle, {"max_new_tokens": length, "compare": True}
        stats = client.predict("red cat", options, api_name="/generate")["stats"]
        assert (stats["text"][:18], stats["identical"]) == ("this red cat hunts", True)
    first, second, third = (int(query["durationSeconds"]) for query in calls("/schedule"))
    assert first > second > third
    assert {query["token"] for query in calls("/schedule")} == {"visitor"}
    assert len({query["pid"] for query in calls("/allow")}) == 2  # the first fork served twice
    assert len(list(home.glob("costs/*.json"))) == 1

    with pytest.raises(AppError, match="top_p"):
        client.predict("red cat", {"top_p": 2}, api_name="/generate")
    with pytest.raises(AppError, match="no exit head"):
        client.predict("red cat", {"drafters": ["head"]}, api_name="/generate")
    assert len(calls("/schedule")) == 3  # so they cost no quota
    client.close()


def test_a_visitor_out_of_quota_is_told_so_and_offered_the_recordings(space):
    address, scheduler, _ = space
    scheduler.out_of_quota = True
    with chromium() as browser:
        page = browser.new_page()
        page.goto(address)
        ask(page, "red cat")
        expect(page.get_by_role("alert")).to_contain_text("ZeroGPU quota exceeded", timeout=60_000)
        page.get_by_role("button", name="Explore a recorded run").click()
        expect(page.locator(".run-status")).to_contain_text("Recorded on")


def test_what_would_not_fit_an_anonymous_visitors_quota_is_refused_with_what_does(
    items, monkeypatch
):
    from dssd.serving.zero_gpu import ZeroGpu

    monkeypatch.setattr(Checkpoint, "weight_bytes", 3_422_000_000)  # the 1.7B model's
    loaded = (backend := ZeroGpu(None, Offer(), 600)).load(str(items))

    def duration(length):
        options = {"max_new_tokens": length, "compare": True}
        return backend.duration(str(items), loaded.requests.build("red cat", options))

    with pytest.raises(InputError, match=r"A length of \d+ fits, and more once") as caught:
        duration(1024)
    assert 1.5 * duration(int(re.search(r"length of (\d+)", str(caught.value))[1])) <= 120
    loaded.compiled = True
    assert 1.5 * duration(2048) <= 120
