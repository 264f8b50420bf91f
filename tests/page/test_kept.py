"""What the browser keeps, and which conversation a follow-up continues."""

from playwright.sync_api import expect

from tests.browser import ask, finish, set_length
from tests.page.test_answer import LONG

# Withholds what follows the answer until the next request, as a long comparison would.
PAUSE = """() => {
    const { live } = document.querySelector(".results");
    const actions = ["set", "add", "end", "finish"];
    live.answered = (record) => {
        for (const name of actions) live[name] = () => {};
        live.begin = (follows) => {
            for (const name of [...actions, "begin"]) delete live[name];
            live.begin(follows);
        };
        delete live.answered;
        live.answered(record);
    };
}"""


def test_runs_prompt_and_settings_outlive_a_reload_until_they_are_cleared(page):
    page.get_by_label("Template arguments").fill('{"enable_thinking": false}')
    page.locator("#exit-layer").get_by_label("2").check()
    for number, prompt in enumerate(("Name a colour.", "Name a river."), 1):
        ask(page, prompt)
        finish(page, number)
    text = page.locator(".dssd-text").text_content()
    page.reload()
    expect(page.locator(".dssd-text")).to_have_text(text)
    expect(page.locator(".stat-ok")).to_be_visible()
    expect(page.locator("#prompt textarea")).to_have_value("Name a river.")
    page.click("#generate")  # with the settings still folded away
    finish(page, 3)
    expect(page.locator(".legend .key-head")).to_have_text("Exit head (layer 2)")
    expect(page.locator(".settings")).to_contain_text("max_new_tokens=48")

    page.get_by_label("Remove 2. Name a river.").click()
    page.locator(".run-list .choose").last.click()
    expect(page.locator(".asked summary")).to_contain_text("Name a colour.")
    page.reload()
    expect(page.locator(".run-list span")).to_have_text(["2. Name a river.", "1. Name a colour."])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Clear all").click()
    expect(page.locator(".run-status")).to_contain_text("Recorded on")
    expect(page.locator("#prompt textarea")).to_have_value("")
    expect(page.locator(".run-list li")).to_have_count(0)


def test_a_run_that_does_not_fit_is_said_so_and_none_is_dropped_for_it(recorded):
    recorded.evaluate("""async () => {
        const { viewer } = document.querySelector(".results");
        const view = await viewer.call("recorded", 0);
        const padded = (size) => ({ ...view, saved: view.saved.padEnd(size) });
        for (const size of [1e6, 99.5e6]) viewer.open(padded(size));
    }""")
    expect(recorded.locator(".storage-problem")).to_contain_text("100 MB of runs at most")
    recorded.reload()
    expect(recorded.locator(".run-list li")).to_have_count(1)


def test_an_answer_outlives_its_comparison_and_is_the_one_that_is_followed_up(page):
    ask(page, "Name a colour.")
    finish(page)
    page.evaluate(PAUSE)
    ask(page, LONG)
    page.wait_for_function("document.querySelector('.results').live.run.answered")
    ask(page, "Shorter.", "#follow-up")
    finish(page, 3)
    expect(page.locator(".turns p").first).to_contain_text(LONG)
    page.locator(".run-list .choose").nth(1).click()
    expect(page.locator(".asked summary")).to_contain_text(LONG)
    expect(page.locator(".results .stat-label")).to_have_text(
        ["DSSD tokens/s", "Tokens per verification"]
    )


def test_there_is_no_follow_up_to_an_unfinished_answer_and_a_refused_one_may_be_repeated(page):
    ask(page, "Name a colour.")
    finish(page)
    ask(page, " ", "#follow-up")
    expect(page.get_by_role("alert")).to_have_text("The prompt is empty.")
    expect(page.locator(".asked summary")).to_contain_text("Name a colour.")
    expect(page.locator("#follow-up")).to_be_enabled()
    set_length(page, 2000)
    ask(page, LONG)
    expect(page.locator(".run-status")).to_have_text("Writing")
    expect(page.locator("#follow-up")).to_be_disabled()
    page.click("#stop")
    expect(page.locator(".run-status")).to_contain_text("Stopped")
    expect(page.locator("#follow-up")).to_be_disabled()
