"""Every kind of request through every interface: python -m benchmarks.corners PROMPTS.

The prompts are the file's own, joined and cut to length. The model has no end token here.
With --short, it times only the page and the APIs, on short greedy requests.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradio_client import Client
from openai import OpenAI
from playwright.sync_api import Page

from benchmarks.browser import Seen, timed_ask
from benchmarks.page import without_end
from dssd import Engine
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts
from tests.browser import chromium, demo, open_settings, served, set_length

SHORT = ((20, 16), (800, 16), (20, 128), (20, 512))
SIZES = (*SHORT, (7000, 16), (20, 2000))
SAMPLED = ((20, 16), (800, 16), (20, 2000))
KEYS = [f"key-{number}" for number in range(64)]  # /v1 reuses no other key's cache
FILTERED = {
    "temperature": 0.7,
    "seed": 0,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "stop": "THE VERY END",
}
COLUMNS = {"speedup": "{:.2f}x"} | dict.fromkeys(("command", "page", "api", "v1"), "{:.0%}")
COLUMNS |= dict.fromkeys(("page adds", "api adds", "v1 adds", "browser busy"), "{:.0f} ms")
SLOW = "speedup", "command"
NEXT_TURN = "Now put that more simply."


@dataclass(frozen=True)
class Case:
    name: str
    prompt: str
    options: dict[str, Any]
    repeats: int
    follows: bool = False  # the prompt and its answer come first, and a second turn is timed


def cases(engine: Engine, file: str, short: bool) -> Iterator[Case]:
    texts = [str(entry.prompt) for entry in read_prompts(file)][::-1]
    for number, (size, length) in enumerate(SHORT if short else SIZES):
        ids = engine.tokenizer.encode("\n\n".join(texts[7 * number :]), verbose=False)[:size]
        prompt, limit = engine.tokenizer.decode(ids), {"max_new_tokens": length}
        repeats = 5 if short and length < 500 else 3 if size + length < 1000 else 1
        yield Case(f"{size:,} + {length:,}, greedy", prompt, limit, repeats)
        if not short and (size, length) in SAMPLED:
            yield Case(f"{size:,} + {length:,}, sampled", prompt, limit | FILTERED, repeats)
        if (size, length) == (800, 16):
            yield Case("A follow-up to 800, + 128", prompt, {"max_new_tokens": 128}, 3, True)


class Clients:
    """Each gives the seconds from asking to the last token, by its own clock."""

    def __init__(self, engine: Engine, model: str, page: Page, api: Client, v1: str) -> None:
        self._engine, self._model, self._page, self._api = engine, model, page, api
        self._v1, self._keys = OpenAI(base_url=v1, api_key=KEYS[0]), cycle(KEYS)

    def turns(self, case: Case, answer: Any) -> Any:
        if not case.follows:
            return case.prompt
        said = case.prompt, answer(case.prompt, case.options | {"reuse_cache": False}), NEXT_TURN
        return [
            {"role": r, "content": c}
            for r, c in zip(("user", "assistant", "user"), said, strict=True)
        ]

    def python(self, case: Case, **more: Any) -> tuple[float, Any]:
        prompt = self.turns(case, lambda text, options: self._engine.generate(text, **options).text)
        start = time.perf_counter()
        run = self._engine.generate(prompt, reuse_cache=case.follows, **case.options | more)
        return time.perf_counter() - start, run

    def api(self, case: Case) -> float:
        def answer(prompt: Any, options: dict[str, Any]) -> Any:
            return self._api.predict(prompt, options, api_name="/generate")["stats"]["text"]

        prompt, start = self.turns(case, answer), time.perf_counter()
        answer(prompt, case.options | {"reuse_cache": case.follows})
        return time.perf_counter() - start

    def v1(self, case: Case) -> float:
        client = self._v1.with_options(api_key=next(self._keys))
        name = client.models.list().data[0].id

        def answer(prompt: Any, _: object) -> str:
            fields = {"temperature": 0} | case.options
            chunks = client.chat.completions.create(
                model=name,
                messages=[{"role": "user", "content": prompt}]
                if isinstance(prompt, str)
                else prompt,
                max_tokens=fields.pop("max_new_tokens"),
                stream=True,
                extra_body=fields,
            )
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

        prompt, start = self.turns(case, answer), time.perf_counter()
        answer(prompt, case.options)
        return time.perf_counter() - start

    def page(self, case: Case) -> Seen:
        set_length(self._page, case.options["max_new_tokens"])
        seen = timed_ask(self._page, case.prompt)
        return timed_ask(self._page, NEXT_TURN, "#follow-up") if case.follows else seen

    def command(self, case: Case) -> float:
        """From the first token on, since its start-up is a figure of its own."""
        options = [f"--{name.replace('_', '-')}={value}" for name, value in case.options.items()]
        command = [
            sys.executable,
            "-m",
            "dssd",
            "generate",
            "-m",
            self._model,
            *options,
            "--",
            case.prompt,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
            assert process.stdout
            times = [time.perf_counter() for _ in iter(lambda: process.stdout.read(65536), b"")]  # type: ignore[union-attr]
        return times[-1] - times[0]


def measure(clients: Clients, case: Case, short: bool) -> Iterator[tuple[str, float]]:
    seconds, run = clients.python(case)
    times = {"api": clients.api(case), "v1": clients.v1(case)}
    if "top_p" not in case.options:  # which the page lacks
        seen = clients.page(case)
        times["page"] = seen.last
        yield "browser busy", 1000 * seen.busy
    for name, taken in times.items():
        yield from ((name, seconds / taken), (f"{name} adds", 1000 * (taken - seconds)))
    time.sleep(0.7)  # for the page to come to rest
    if short:
        return
    if not case.follows:
        yield "command", run.stats["decode_seconds"] / clients.command(case)
    _, both = clients.python(case, compare=True)
    assert both.identical
    yield "speedup", both.speedup


def main(file: str, short: bool) -> None:
    with TemporaryDirectory() as folder, chromium() as browser:
        model = without_end(defaults.models()[0], Path(folder))
        keys = (f"--api-key={key}" for key in KEYS)
        with demo(model) as address, served("-m", model, *keys) as (v1, _):
            page = open_settings(browser, address)
            page.get_by_label("Compare with plain decoding").uncheck()
            engine = Engine.load(model)
            api = Client(address, verbose=False, analytics_enabled=False)
            clients = Clients(engine, model, page, api, v1)
            shown = {key: form for key, form in COLUMNS.items() if not short or key not in SLOW}
            print("| Prompt + answer |", " | ".join(shown), "|")
            for case in cases(engine, file, short):
                rows = [dict(measure(clients, case, short)) for _ in range(case.repeats)]
                found = {key: statistics.median(row[key] for row in rows) for key in rows[0]}
                cells = (form.format(found[k]) if k in found else "" for k, form in shown.items())
                print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], "--short" in sys.argv)
