"""The page by the browser's clock: its speed beside Python's, its traffic, and its smoothness."""

import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from playwright.sync_api import Page

import static
from benchmarks.browser import timed_ask
from dssd import Engine
from dssd.model.checkpoint import Checkpoint
from dssd.pack import shipped
from dssd.serving import defaults
from tests.browser import ask, chromium, demo, finish, open_settings, set_length

REPEATS, NEW_TOKENS, RUNS = 5, 128, 200
SCRUB = """async () => {
    const [scrub, times] = [document.querySelector(".results .scrub"), []];
    scrub.scrollIntoView();
    for (let step = 0; step < 200; step++) {
        const start = performance.now();
        scrub.value = Math.abs(1000 - 10 * step);
        scrub.dispatchEvent(new Event("input"));
        await new Promise(requestAnimationFrame);
        times.push(performance.now() - start);
    }
    return times.sort((a, b) => a - b);
}"""
SELECT = """async (runs) => {
    const { viewer } = document.querySelector(".results");
    const [select, times] = [viewer.find(".run-select"), []];
    const view = await viewer.call("recorded", 4);
    for (let n = 0; n < runs; n++) viewer.open({ ...view, saved: view.saved + " ".repeat(n) });
    for (let step = 0; step < 21; step++) {
        await new Promise(requestAnimationFrame);
        const start = performance.now();
        select.selectedIndex = 9 * step;
        select.dispatchEvent(new Event("change"));
        await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
        times.push(performance.now() - start);
    }
    return times.sort((a, b) => a - b)[10];
}"""
PLAY = """() => new Promise((done) => {
    const [lanes, ends] = [[...document.querySelectorAll(".results .lane")], []];
    document.querySelector(".results .play").click();
    const start = performance.now();
    const look = () => {
        lanes.forEach((lane, at) => {
            if (lane.matches(".finished")) ends[at] ??= (performance.now() - start) / 1000;
        });
        lanes.every((_, at) => ends[at]) ? done(ends) : requestAnimationFrame(look);
    };
    requestAnimationFrame(look);
})"""


def without_end(model: str, folder: Path) -> str:
    """The same weights with no end token, so that an answer has the length that was asked for."""
    checkpoint = Checkpoint(model)
    _ = checkpoint.weights  # which downloads them
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to((checkpoint.folder.path / name).resolve())
    (folder / "generation_config.json").write_text('{"eos_token_id": null}')
    tokenizer = checkpoint.tokenizer  # after a space, its marker no longer counts as a turn's end
    tokenizer.chat_template = tokenizer.chat_template.replace(end := tokenizer.eos_token, f" {end}")
    tokenizer.eos_token = None
    tokenizer.save_pretrained(folder)
    return str(folder)


def python_rate(engine: Engine, prompt: str) -> float:
    """By the caller's clock, from the first token to the last."""
    stream = engine.stream(prompt, max_new_tokens=NEW_TOKENS, reuse_cache=False)
    next(stream)
    start = time.perf_counter()
    return sum(len(round_.ids) for round_ in stream) / (time.perf_counter() - start)


def speed(page: Page, engine: Engine) -> None:
    print("| Example | Browser | Python | Share |\n|---|---|---|---|")
    set_length(page, NEW_TOKENS)
    for name, example in static.examples().items():
        pairs = []
        for _ in range(REPEATS):
            seen = timed_ask(page, example["prompt"])
            time.sleep(0.7)
            pairs.append(
                (seen.tokens / (seen.last - seen.first), python_rate(engine, example["prompt"]))
            )
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        share = statistics.median(browser / python for browser, python in pairs)
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {share:.0%} |", flush=True)


def traffic(page: Page) -> None:
    session, sizes = page.context.new_cdp_session(page), list[int]()
    session.send("Network.enable")
    session.on("Network.dataReceived", lambda event: sizes.append(event["dataLength"]))
    for tokens in (125, 500, 2000):
        set_length(page, tokens)
        sizes.clear()
        runs = page.locator(".run-list li").count()
        ask(page, "Write a long story about a journey by sea.")
        finish(page, runs + 1)
        print(f"{tokens:,} tokens: {sum(sizes) / tokens:,.0f} bytes each", flush=True)


def main() -> None:
    with chromium() as browser:
        model = defaults.models()[0]
        with demo(model) as address:
            page = open_settings(browser, address)
            timelines: Any = json.loads(
                page.get_attribute(".results .replay-data", "data-replay") or ""
            )
            for (name, line), played in zip(timelines.items(), page.evaluate(PLAY), strict=True):
                print(f"The {name} lane: measured {line[-1][0]:.3f} s, played {played:.3f} s")
            page.get_by_label("Compare with plain decoding").uncheck()
            speed(page, Engine.load(model))
        with (
            TemporaryDirectory() as folder,
            demo(without_end(shipped.SMALLEST_MODEL, Path(folder))) as address,
        ):
            traffic(page := open_settings(browser, address))
            frames = page.evaluate(SCRUB)
            print(f"Scrubbing, a frame: median {frames[100]:.0f} ms, p95 {frames[189]:.0f} ms")
            print(f"Choosing among {RUNS} runs: {page.evaluate(SELECT, RUNS):.0f} ms")


if __name__ == "__main__":
    main()
