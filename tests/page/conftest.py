"""The real page in Chromium, with the real 135M model."""

import pytest
from playwright.sync_api import expect

from tests.browser import chromium, demo, set_length
from tests.tiny import REAL_MODEL

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def address():
    with demo(REAL_MODEL) as address:
        yield address


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens pages that fail their test on a console error or a request to another host."""
    contexts, faults = [], []

    def visit(address, prepare=lambda page: None, **options):
        contexts.append(browser.new_context(viewport={"width": 1280, "height": 900}, **options))
        page, own = contexts[-1].new_page(), (address, "blob:", "data:")
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request))
        prepare(page)
        page.goto(address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def recorded(visit, address):
    """The page as it opens."""
    page = visit(address, reduced_motion="reduce")  # so that the first screen takes no time
    expect(page.locator(".run-status")).to_contain_text("Recorded on")
    return page


@pytest.fixture
def page(recorded):
    expect(recorded.locator(".model-line")).to_contain_text("Ready")
    recorded.get_by_role("button", name="Settings").click()
    set_length(recorded, 48)
    return recorded
