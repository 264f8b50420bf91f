"""llama.cpp's own server as a contender, timed by its own clock."""

import json
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPConnection
from tempfile import TemporaryFile
from typing import Any

from dssd.bench.records import Measurement
from dssd.errors import InputError
from dssd.progress import Progress

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # for weights that are not mapped


class LlamaCppEngine:
    def __init__(
        self,
        program: str,
        files: Mapping[str, str],
        context: int,
        setup: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        """`files` has the model's path under "model", and any draft model's under "draft"."""
        self._program, self._files, self._context, self._setup = program, files, context, setup
        self._settings: Mapping[str, Any] | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._key = secrets.token_hex(16)  # so that nothing else on this machine can use it

    def version(self) -> str:
        done = subprocess.run(
            [self._program, "--version"], capture_output=True, text=True, check=False
        )
        lines = (line for line in (done.stdout + done.stderr).splitlines() if "version" in line)
        return f"llama-server {next(lines, '').partition(':')[2].strip()}".strip()

    def _start(self, settings: Mapping[str, Any]) -> None:
        """A setting is one of the server's options, without its dashes."""
        if self._server:
            self._server.kill()
            self._server.wait()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        threads, on_gpu = self._setup["threads"], self._setup["device"] == "cuda"
        options = {"model": self._files["model"], "host": "127.0.0.1", "port": self._port}
        options |= {"threads": threads, "threads-batch": threads, "n-gpu-layers": 999 * on_gpu}
        options |= {"ctx-size": self._context, "parallel": 1, "cache-ram": 0, **settings}
        if "draft" in self._files:
            options["model-draft"] = self._files["draft"]
        command = [self._program, *(str(x) for k, v in options.items() for x in (f"--{k}", v))]
        variables = {**os.environ, **HUGE_PAGES, "LLAMA_API_KEY": self._key}
        with TemporaryFile() as log:
            self._server = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            while self._server.poll() is None:
                with suppress(OSError):
                    if self._ask("GET", "/health").get("status") == "ok":
                        self._settings = settings
                        return
                time.sleep(0.05)
            log.seek(0)
            said = log.read().decode(errors="replace").strip().splitlines()
        cause = next((line for line in said if "error" in line.lower()), "It gave no cause.")
        raise InputError(f"{self._program} did not start: {cause}")

    def _ask(self, method: str, path: str, body: Any = None) -> Any:
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def run(
        self, prompt: Any, ids: list[int], limit: int, settings: Mapping[str, Any]
    ) -> Measurement:
        if settings != self._settings:
            self._start(settings)
        sampling = dict(self._setup["sampling"])
        sampling |= {
            "repeat_penalty": sampling.pop("repetition_penalty"),
            "seed": sampling["seed"] % 2**31,
        }
        request = {"prompt": ids, "n_predict": limit, "cache_prompt": False, "return_tokens": True}
        answer = self._ask("POST", "/completion", request | sampling)
        if "error" in answer:
            raise InputError(f"llama-server refused a prompt: {answer['error'].get('message')}")
        timings = answer["timings"]
        first, rest = timings["prompt_ms"] / 1e3, timings["predicted_ms"] / 1e3
        return Measurement(answer["tokens"], first, rest, timings["predicted_n"] - 1)
