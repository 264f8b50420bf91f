import pytest
from playwright.sync_api import expect

import static
from dssd.records.saved import from_json
from tests.browser import ask, finish, set_length
from tests.page.test_answer import LONG

RUN = from_json(static.read("runs/edit.json").encode())
NUMBER, ROUND = next((n, r) for n, r in enumerate(RUN.rounds) if r.rejected and "copy" in r.sources)
FIRST = sum(len(round_.ids) for round_ in RUN.rounds[:NUMBER])


def words(locator):
    return [text.replace("␣", " ").replace("↵", "\n") for text in locator.all_text_contents()]


def test_a_token_opens_its_round_with_the_tree_the_path_and_the_pick(recorded):
    at = FIRST + ROUND.sources.index("copy")
    recorded.locator(f".dssd-text [data-at='{at}']").click()
    expect(recorded.locator(".round-name")).to_have_text(f"Round {NUMBER} of {RUN.stats['passes']}")
    assert words(recorded.locator(".inspector .tree .accepted > .node b")) == list(ROUND.texts)
    assert words(recorded.locator(".inspector .tree .pick b")) == [ROUND.texts[-1]]
    details = recorded.locator(".inspector .tree .node small").all_text_contents()
    assert len(details) == len(ROUND.tree) + 2
    assert f"{ROUND.tree[0].source} {ROUND.tree[0].chance:.0%}" in details
    expect(recorded.locator(".origin-name")).to_contain_text("Copied from the prompt")
    expect(recorded.locator(".origin mark")).to_have_text(ROUND.texts[at - FIRST])


def test_arrow_keys_step_through_rounds_and_show_the_heads_candidates(recorded):
    recorded.locator(".dssd-text").focus()
    for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
        recorded.keyboard.press(key)
    expect(recorded.locator(".round-name")).to_contain_text("Round 1 of")
    said = [each.text for each in RUN.rounds[1].candidates[0]]
    assert (words(recorded.locator(".candidates code")), len(said)) == (said, 4)
    recorded.keyboard.press("ArrowLeft")
    expect(recorded.locator(".round-name")).to_have_text("Prefill")


def test_a_token_copied_from_the_answer_marks_its_origin_there(recorded):
    recorded.locator(".run-select").select_option(label="Word problem")
    expect(recorded.locator(".asked summary")).to_contain_text("A garden centre")
    for token in recorded.locator(".dssd-text .tok-copy").all()[::-1]:
        token.dispatch_event("click")
        if "Copied from the answer" in recorded.locator(".origin-name").text_content():
            break
    source = recorded.locator(".dssd-text .source")
    assert source.text_content() == token.text_content()
    assert int(source.get_attribute("data-at")) < int(token.get_attribute("data-at"))


def test_a_switch_keeps_rejected_drafts_beside_their_corrections(recorded):
    rejected = recorded.locator(".dssd-text .round").nth(NUMBER).locator("del")
    expect(rejected).to_be_hidden()
    recorded.get_by_role("switch", name="Rejected drafts").check()
    expect(rejected).to_be_visible()
    assert rejected.get_attribute("data-text").startswith(ROUND.rejected[0].text)
    assert rejected.evaluate("(each) => each.nextSibling.textContent") == ROUND.texts[-1]
    assert recorded.locator(".dssd-text").text_content() == RUN.text


def test_drafts_are_pending_and_then_judged_while_streaming(page):
    set_length(page, 400)
    ask(page, LONG)
    for state in ("pending", "judged"):
        page.wait_for_function(
            f"document.querySelector('.dssd-text .{state} del')?.checkVisibility()"
        )
    page.click("#stop")
    expect(page.locator(".dssd-text :is(.pending, .judged)")).to_have_count(0)


def test_slow_replay_shows_a_round_pending_and_then_struck_and_the_timeline_follows(recorded):
    start = sum(round_.seconds for round_ in RUN.rounds[1:NUMBER])
    end, span = (
        RUN.ar.stats["decode_seconds"],
        recorded.locator(".results [data-lane=dssd] .round").nth(NUMBER),
    )
    recorded.locator(".pace").select_option("0.1")
    for share, state, shown in ((0.8, "pending", -1), (1.1, "judged", 0)):
        place = round(1000 * (start + share * ROUND.seconds) / end)
        recorded.locator(".results .scrub").fill(str(place))
        expect(span).to_contain_class(state)
        expect(span.locator("del")).to_be_visible()
        expect(span.locator(".tok:visible")).to_have_count(len(ROUND.pieces) + shown)
    strips, head = (recorded.locator(each).bounding_box() for each in (".strips", ".playhead"))
    assert head["x"] - strips["x"] == pytest.approx(strips["width"] * place / 1000, abs=3)


def test_the_timeline_has_a_block_for_each_pass_which_opens_it(recorded):
    paths = recorded.locator(".strips path").evaluate_all(
        "(all) => all.map((p) => p.getAttribute('d'))"
    )
    passes = RUN.stats["passes"]
    assert [path.count("M") for path in paths] == [passes, passes, 0, RUN.ar.stats["passes"]]
    middle = RUN.rounds[1].seconds + RUN.rounds[2].seconds / 2
    x = (
        recorded.locator(".strips").bounding_box()["width"]
        * middle
        / RUN.ar.stats["decode_seconds"]
    )
    recorded.locator(".strips").click(position={"x": x, "y": 25})
    expect(recorded.locator(".round-name")).to_contain_text("Round 2 of")


def test_the_lanes_end_within_five_percent_of_the_measured_times(recorded):
    recorded.clock.install()
    recorded.clock.pause_at("2100-01-01")
    recorded.locator(".pace").select_option("0.1")
    recorded.locator(".results .play").click()
    now = 0
    for name, run in (("dssd", RUN), ("ar", RUN.ar)):
        for share, count in ((0.95, 0), (1.05, 1)):
            then = round(share * 10_000 * run.stats["decode_seconds"])
            recorded.clock.run_for(then - now)
            now = then
            assert recorded.locator(f".results [data-lane={name}].finished").count() == count


def test_the_keys_go_on_stepping_after_a_click_and_the_view_stays(recorded):
    for part in (
        ".results [data-lane=dssd] .tok >> nth=-1",
        ".strips",
        ".inspector .node >> nth=1",
    ):
        (clicked := recorded.locator(part)).scroll_into_view_if_needed()
        top = recorded.locator(".timeline").bounding_box()["y"]
        clicked.click(**({"position": {"x": 30, "y": 25}} if part == ".strips" else {}))
        before = recorded.locator(".round-name").text_content()
        recorded.keyboard.press("ArrowLeft")
        expect(recorded.locator(".round-name")).not_to_have_text(before)
        if "inspector" not in part:
            assert recorded.locator(".timeline").bounding_box()["y"] == pytest.approx(top, abs=2)


def test_tab_reaches_every_node(recorded):
    recorded.locator(f".dssd-text [data-at='{FIRST}']").click()
    recorded.locator(".inspector .tree").focus()
    for node in recorded.locator(".inspector .tree .node").all():
        recorded.keyboard.press("Tab")
        expect(node).to_be_focused()


def test_a_narrower_window_keeps_the_playhead_the_lanes_and_the_menu_in_place(recorded):
    recorded.locator(".results .scrub").fill("900")
    recorded.get_by_role("button", name="View", exact=True).click()
    recorded.set_viewport_size({"width": 390, "height": 844})
    recorded.wait_for_function("""() => {
      const box = (name) => document.querySelector(`.results ${name}`).getBoundingClientRect();
      const text = document.querySelector(".results .lane-text");
      return Math.abs((box(".playhead").x - box(".strips").x) / box(".strips").width - 0.9) < 0.02
        && text.scrollHeight - text.scrollTop - text.clientHeight < 2
        && document.documentElement.scrollWidth <= 390;
    }""")


def test_bytes_are_shown_with_the_character_that_they_make(page):
    ask(page, "Hi 🦊")
    finish(page)
    page.get_by_role("tab", name="Details").click()
    page.locator(".prompt-tokens summary").click()
    parts = page.locator(".pieces .byte")
    expect(parts.first).to_contain_text("part of 🦊")
    spelled = "".join(parts.locator("b").all_text_contents())
    assert spelled.endswith("<0xF0><0x9F><0xA6><0x8A>")
