"""Time to the first token, peak memory, and the page's figures beside Python's."""

import statistics
import subprocess
import sys
import time
import tomllib

import psutil
from playwright.sync_api import Browser, Page

import static
from benchmarks.browser import ask, chromium, demo, set_length
from dssd import Engine, defaults

MODEL, REPEATS, NEW_TOKENS = defaults.models()[0], 3, 128
EXAMPLES = tomllib.loads(static.read("examples.toml"))
COMMAND = [sys.executable, "-m", "dssd", "generate"]


def open_page(browser: Browser, address: str) -> Page:
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.goto(address)
    return page


def launch_command() -> float:
    start = time.perf_counter()
    with subprocess.Popen([*COMMAND, "Why is the sky blue?"], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        process.kill()
        return time.perf_counter() - start


def launch_page(browser: Browser) -> float:
    start = time.perf_counter()
    with demo(MODEL) as address, open_page(browser, address) as page:
        ask(page, "Why is the sky blue?")
        page.wait_for_selector(".dssd-text .tok")
        return time.perf_counter() - start


def memory() -> float:
    """Of the command line, from its launch to the end of a comparison on a long prompt."""
    prompt = " ".join(f"{number:03}" for number in range(250))  # 1,000 tokens
    command = [*COMMAND, prompt, "--compare", "-n", str(NEW_TOKENS)]
    peak = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    return peak / 1e6


def compare_with_python(browser: Browser) -> None:
    engine = Engine.load(MODEL)
    print(
        "| Example | Speedup card | Python | Page tokens/s | Python tokens/s |\n" + "|---" * 5 + "|"
    )
    with demo(MODEL) as address, open_page(browser, address) as page:
        page.get_by_role("button", name="Settings").click()
        set_length(page, NEW_TOKENS)
        for name, example in EXAMPLES.items():
            prompt, figures = example["prompt"], []
            for _ in range(REPEATS):
                ask(page, prompt)
                page.wait_for_function("!document.querySelector('.stat')", polling=250)
                page.wait_for_function("document.querySelector('.stat')", polling=250)
                card, rate = page.locator(".stat-value").all_text_contents()[:2]
                time.sleep(0.5)
                run = engine.generate(prompt, max_new_tokens=NEW_TOKENS, compare=True)
                figures.append(
                    (float(card[:-1]), run.speedup, float(rate), run.decode_tokens_per_s)
                )
            medians = map(statistics.median, zip(*figures, strict=True))
            print("| {} | {:.2f}x | {:.2f}x | {:.0f} | {:.0f} |".format(name, *medians), flush=True)


def main() -> None:
    print(f"Peak memory: {max(memory() for _ in range(REPEATS)):,.0f} MB")
    print(
        f"First token, command: {statistics.median(launch_command() for _ in range(REPEATS)):.1f} s"
    )
    with chromium() as browser:
        seconds = statistics.median(launch_page(browser) for _ in range(REPEATS))
        print(f"First token, page: {seconds:.1f} s", flush=True)
        compare_with_python(browser)


if __name__ == "__main__":
    main()
