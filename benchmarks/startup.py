"""Time from a launch to the first token, and peak memory."""

import statistics
import subprocess
import sys
import time

import psutil
from playwright.sync_api import Browser, Page

from dssd.serving import defaults
from tests.browser import ask, chromium, demo

MODEL, REPEATS, NEW_TOKENS = defaults.models()[0], 3, 128
COMMAND = [sys.executable, "-m", "dssd", "generate"]
WATCH_RACE = """(function look() {
    if (document.querySelector(".opening .scrub")?.value > 0
        && document.querySelector(".opening .play").textContent === "Pause")
        window.moved = performance.now();
    else requestAnimationFrame(look);
})()"""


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
        page.wait_for_selector(".dssd-text:has(.cursor) .tok")
        return time.perf_counter() - start


def first_movement(browser: Browser) -> tuple[float, float]:
    """Seconds from asking for the page until its load event, and until its race plays. The server
    has just started, and is loading the model."""
    with demo(MODEL) as address, browser.new_page() as page:
        page.add_init_script(WATCH_RACE)
        page.goto(address)
        moved = page.wait_for_function("window.moved", polling=200).json_value()
        loaded = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventEnd")
        return loaded / 1000, moved / 1000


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


def main() -> None:
    print(f"Peak memory: {max(memory() for _ in range(REPEATS)):,.0f} MB")
    print(
        f"First token, command: {statistics.median(launch_command() for _ in range(REPEATS)):.1f} s"
    )
    with chromium() as browser:
        seconds = statistics.median(launch_page(browser) for _ in range(REPEATS))
        print(f"First token, page: {seconds:.1f} s", flush=True)
        times = zip(*(first_movement(browser) for _ in range(REPEATS)), strict=True)
        print("Load event: {:.1f} s. Race moving: {:.1f} s".format(*map(statistics.median, times)))


if __name__ == "__main__":
    main()
