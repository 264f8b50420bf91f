"""Starts the real page and a browser, and works its controls. The benchmarks use it too."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import psutil
from playwright.sync_api import Browser, Page, sync_playwright


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on PATH, or else Playwright's own."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        subprocess.run([sys.executable, "-m", "playwright", "install", "chromium"], check=True)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextmanager
def demo(
    model: str, command: Sequence[str] = ("-m", "dssd", "demo"), settings: Mapping[str, str] = {}
) -> Iterator[str]:
    """Run `dssd demo` on a free port, and give its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {**os.environ, "DSSD_MODEL": model, "GRADIO_SERVER_PORT": str(port), **settings}
    server = psutil.Popen([sys.executable, *command], env=variables)
    try:
        while True:
            try:
                socket.create_connection(("127.0.0.1", port)).close()
                break
            except ConnectionError:
                if server.poll() is not None:
                    raise RuntimeError("The demo did not start.") from None
                time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in (*server.children(recursive=True), server) if server.poll() is None else ():
            process.kill()
        server.wait()


@contextmanager
def served(*arguments: str) -> Iterator[tuple[str, psutil.Popen]]:
    """Run `dssd serve` on a free port, and give its address and process once it is ready."""
    command = [sys.executable, "-m", "dssd", "serve", "--port=0", *arguments]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield (
                next(line for line in server.stderr if line.startswith("Serving")).split()[-1],
                server,
            )
        finally:
            server.kill()


def open_settings(browser: Browser, address: str) -> Page:
    """A page whose model is ready."""
    page = browser.new_page()
    page.goto(address)
    page.wait_for_selector(".model-line .ready", timeout=300_000)
    page.get_by_role("button", name="Settings").click()
    return page


def set_length(page: Page, tokens: int) -> None:
    """The settings may only just have opened, so it types until the slider has followed."""
    for _ in range(20):
        page.get_by_label("number input for Length").fill(str(tokens))
        page.wait_for_timeout(250)
        if page.get_by_label("range slider for Length").input_value() == str(tokens):
            return
    raise RuntimeError("The page does not keep the length.")


def ask(page: Page, prompt: str, button: str = "#generate") -> None:
    page.locator("#prompt textarea").fill(prompt)
    page.click(button)


def finish(page: Page, runs: int = 1) -> None:
    """Wait until the visitor has so many finished runs. Polling seldom leaves the cores free."""
    listed = f"document.querySelectorAll('.run-list li').length >= {runs}"
    page.wait_for_function(listed, polling=100, timeout=120_000)
