"""Starts the real page and a browser, for benchmarks and tests alike."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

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
def demo(model: str) -> Iterator[str]:
    """Run `dssd demo` on a free port, and give its address once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"DSSD_MODEL": model, "GRADIO_SERVER_PORT": str(port)}
    server = subprocess.Popen([sys.executable, "-m", "dssd", "demo"], env=os.environ | settings)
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
        server.kill()
        server.wait()


def set_length(page: Page, tokens: int) -> None:
    """The settings may only just have opened, so it types until the slider has followed."""
    for _ in range(20):
        page.get_by_label("number input for Length").fill(str(tokens))
        page.wait_for_timeout(250)
        if page.get_by_label("range slider for Length").input_value() == str(tokens):
            return
    raise RuntimeError("The page does not keep the length.")


def ask(page: Page, prompt: str) -> None:
    page.locator("#prompt textarea").fill(prompt)
    page.click("#generate")
