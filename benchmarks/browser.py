"""Times a request by the browser's own clock."""

from typing import NamedTuple

from playwright.sync_api import Page

from tests.browser import finish

# Notes the click, the first and last frames that add to the answer, and the tokens between those.
STOPWATCH = """(button) => {
    window.stopwatch?.disconnect();
    const seen = (window.seen = { first: 0, last: 0, tokens: 0 });
    let start;
    const press = () => (start = performance.now());
    document.querySelector(button).addEventListener("click", press, true);
    window.stopwatch = new MutationObserver((changes) => {
        const added = changes.filter(({ target }) => target.matches(".dssd-text"))
            .flatMap(({ addedNodes }) => [...addedNodes])
            .flatMap((round) => [...round.querySelectorAll(".tok")]);
        if (!added.length) return;
        seen.last = (performance.now() - start) / 1000;
        if (seen.first) seen.tokens += added.length;
        seen.first ||= seen.last;
    });
    stopwatch.observe(document.querySelector(".results"), { childList: true, subtree: true });
}"""


class Seen(NamedTuple):
    first: float  # seconds after the click
    last: float
    tokens: int
    busy: float  # seconds of the page's main thread, until the finished run is on show


def timed_ask(page: Page, prompt: str, button: str = "#generate") -> Seen:
    runs = page.locator(".run-list li").count()
    page.locator("#prompt textarea").fill(prompt)
    page.evaluate(STOPWATCH, button)
    page.wait_for_timeout(400)  # for the typing to be drawn
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")  # which counts from 0
    page.click(button)
    finish(page, runs + 1)
    metrics = {m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]}
    session.detach()
    return Seen(**page.evaluate("seen"), busy=metrics["TaskDuration"])
