import json
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from tests.browser import ask, finish, set_length
from tests.tiny import REAL_MODEL

COPY = "Copied from context"
LONG = "Write a very long essay on the history of navigation."


def test_an_example_streams_in_colour_and_ends_with_its_figures(page, load):
    page.get_by_role("button", name="Word problem").click()
    finish(page)
    expect(page.locator(".stat-ok")).to_contain_text("✓ identical")
    prompt = page.locator("#prompt textarea").input_value()
    expected = load(REAL_MODEL).generate(prompt, max_new_tokens=48, drafters=())
    assert page.locator(".dssd-text").text_content() == expected.text
    expect(page.locator(".results .stat")).to_have_count(5)
    expect(page.locator(".results .stat-main")).to_contain_text(f"{expected.stats['passes']} → ")
    expect(page.locator(".legend li")).to_have_text(
        [COPY, "Exit head (layer 0)", "Head top-4 candidate", "Common phrase", "Full model"]
    )
    expect(page.locator(".share-bar")).to_be_visible()
    expect(page.locator(".cursor")).to_have_count(0)

    token = page.locator(".dssd-text .tok-copy").first
    assert token.get_attribute("title").startswith("Copied from context")
    expect(token).to_have_css("text-decoration-line", "underline")
    page.get_by_role("switch", name="Colours").press("Space")
    expect(token).to_have_css("text-decoration-line", "none")


def test_the_replay_plays_pauses_and_scrubs_both_lanes_on_one_clock(page):
    ask(page, LONG)
    finish(page)
    timelines = json.loads(page.locator(".results .replay-data").get_attribute("data-replay"))
    end = max(timeline[-1][0] for timeline in timelines.values())
    page.locator(".results .scrub").fill("400")
    for name, timeline in timelines.items():
        shown = page.locator(f".results [data-lane={name}] .tok:not([hidden])").all_text_contents()
        assert shown == [text for seconds, text, _ in timeline if seconds <= 0.4 * end]

    page.clock.install()
    page.clock.pause_at("2100-01-01")
    page.locator(".pace").select_option("0.25")
    page.locator(".results .play").press("Enter")
    page.clock.run_for(round(end * 1000))
    page.locator(".results .play").press("Enter")
    page.clock.run_for(1000)
    assert int(page.locator(".results .scrub").input_value()) == pytest.approx(650, abs=25)
    page.locator(".results .play").press("Enter")
    page.clock.run_for(round(end * 2000))
    expect(page.locator(".results .lane.finished")).to_have_count(2)
    expect(page.locator(".results .play")).to_have_text("Play")


def test_stop_keeps_the_text_and_the_next_request_is_served(page):
    set_length(page, 2000)
    ask(page, LONG)
    expect(page.locator(".dssd-text:has(.cursor) .tok").nth(3)).to_be_attached()
    page.click("#stop")
    expect(page.locator(".run-status")).to_contain_text("Stopped")
    assert page.locator(".dssd-text").text_content()

    ask(page, LONG)
    expect(page.locator(".run-status")).to_have_text("Writing")
    set_length(page, 5)
    ask(page, "Name a colour.")  # which replaces the running request
    finish(page)
    assert page.locator(".dssd-text .tok").count() <= 5


def test_settings_decide_the_legend_and_the_cards(page):
    page.get_by_label("Compare with plain decoding").uncheck()
    page.get_by_label("Exit head", exact=True).uncheck()
    ask(page, LONG)
    expect(page.locator(".results .stat-label")).to_have_text(
        ["DSSD tokens/s", "Tokens per verification"]
    )
    expect(page.locator(".legend li")).to_have_text([COPY, "Common phrase", "Full model"])
    expect(page.locator(".results .lane h3")).to_have_text(["DSSD"])


def test_an_example_keeps_the_exit_layer_that_the_visitor_chose(page):
    page.locator("#exit-layer").get_by_label("8").check()
    page.get_by_role("button", name="Edit a text").click()
    finish(page)
    expect(page.locator(".legend .key-head")).to_have_text("Exit head (layer 8)")
    expect(page.locator("#exit-layer").get_by_label("8")).to_be_checked()


def test_only_the_models_drafters_are_offered_and_names_say_what_differs(page):
    expect(page.get_by_label("Draft model")).to_be_hidden()
    ask(page, "Name a colour.")
    finish(page)
    for name in ("Copy from context", "Exit head", "Common phrases"):
        page.get_by_label(name, exact=True).uncheck()
    page.click("#generate")
    finish(page, 2)
    expect(page.locator(".run-list li span")).to_have_text(
        ["2. (no drafters) Name a colour.", "1. (copy+head+phrase, exit 0) Name a colour."]
    )


def test_bad_input_gets_a_message_and_the_prompt_stays(page):
    ask(page, " ")
    expect(page.get_by_role("alert")).to_have_text("The prompt is empty.")
    ask(page, "word " * 9000)
    expect(page.get_by_role("alert")).to_contain_text("context of 8,192")
    expect(page.locator("#prompt textarea")).to_have_value("word " * 9000)


def test_a_streaming_answer_follows_its_end_unless_the_reader_scrolled_up(page):
    set_length(page, 2000)
    ask(page, LONG)
    page.wait_for_function("document.querySelector('.dssd-text').scrollTop > 60")
    box = page.locator(".dssd-text")
    height = box.evaluate("(box) => { box.scrollTop = 0; return box.scrollHeight; }")
    page.wait_for_function(f"document.querySelector('.dssd-text').scrollHeight > {height + 30}")
    assert box.evaluate("(box) => box.scrollTop") == 0


def test_an_emptied_setting_gets_a_message(page):
    page.get_by_label("number input for Length").fill("")
    page.get_by_label("Seed").fill("-1")
    ask(page, LONG)
    expect(page.get_by_role("alert")).to_contain_text("must be a whole number", timeout=20_000)


def test_nothing_overflows_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    ask(page, LONG)
    finish(page)
    expect(page.locator(".dssd-text")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_it_listens_on_loopback_only(address):
    port = urlsplit(address).port
    sockets = [c for child in psutil.Process().children() for c in child.net_connections()]
    assert {c.laddr.ip for c in sockets if c.laddr.port == port} == {"127.0.0.1"}


def test_a_race_of_methods_has_a_real_run_in_each_lane_and_is_kept(page):
    page.get_by_label("Race the methods").check()
    ask(page, LONG)
    finish(page)
    page.evaluate("document.querySelector('.results').viewer.current.stored")
    page.reload()
    names = "All drafters", "Autoregressive", "Copy from context alone"
    expect(page.locator(".results .lane h3")).to_have_text([*names, "Exit head alone"])
    assert len(set(page.locator(".results .lane-text").all_text_contents())) == 1
    expect(page.locator("[data-lane='alone 0'] :is(.tok-head, .tok-phrase)")).to_have_count(0)
    expect(page.locator("[data-lane='alone 1'] .tok-copy")).to_have_count(0)


def test_a_thread_opens_an_earlier_turns_run_and_forgets_a_cleared_system_prompt(page):
    page.get_by_role("button", name="System prompt and prediction").click()
    page.locator("#system textarea").fill("Be brief.")
    ask(page, "Name a colour.")
    finish(page)
    page.locator("#system textarea").fill("")
    ask(page, "Another one.", "#follow-up")
    finish(page, 2)
    expect(page.locator(".turn b")).to_have_text(["user", "assistant", "user"])
    page.get_by_role("button", name="Open this turn's run").click()
    expect(page.locator(".run-select")).to_have_value("own 1")
