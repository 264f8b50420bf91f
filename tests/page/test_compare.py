from playwright.sync_api import expect

from tests.browser import ask, finish, set_length
from tests.page.test_answer import LONG
from tests.page.test_inspector import RUN
from tests.tiny import REAL_MODEL


def figure(page, key):
    return page.locator(f"[data-slot] [data-key='{key}']")


def test_a_baseline_opens_details_and_each_figure_shows_its_change(page):
    expect(page.locator(".current dt")).to_have_text(
        ["Size", "Time", "Passes", "Device", "Threads", "Model"]
    )
    page.get_by_role("button", name="Add Baseline").click()
    expect(page.get_by_role("tab", name="Details")).to_have_attribute("aria-selected", "true")
    ask(page, LONG)
    finish(page)
    expect(page.locator(".run-select option:checked")).to_have_text(f"1. {LONG[:49]}…")
    expect(page.locator(".differs")).to_contain_text("The two runs differ in prompt")
    expect(page.locator(".differs")).to_contain_text("model")
    change = 100 * (48 - len(RUN.ids)) / len(RUN.ids)
    expect(figure(page, "new").locator("+ .change")).to_have_text(f"−{-change:.1f}%")
    expect(page.locator(".facts .change")).to_have_count(8)
    page.get_by_role("button", name="Clear Baseline").click()
    expect(page.locator(".change")).to_have_count(0)
    expect(page.locator(".baseline")).to_be_hidden()


def test_details_and_analysis_come_from_the_run(recorded):
    recorded.get_by_role("tab", name="Summary").press("ArrowRight")
    expect(figure(recorded, "copy drafted")).to_have_text(str(RUN.stats["drafted"]["copy"]))
    expect(figure(recorded, "copy accepted")).to_have_text(str(RUN.sources.count("copy")))
    expect(figure(recorded, "End-to-end speedup")).to_have_text(f"{RUN.end_to_end_speedup:.2f}×")
    recorded.get_by_text(f"The prompt's {len(RUN.prompt_ids)} tokens").click()
    expect(recorded.locator(".pieces small")).to_have_text(list(map(str, RUN.prompt_ids)))
    expect(recorded.locator(".pieces .reserved b").first).to_have_text("<|im_start|>")

    recorded.get_by_role("tab", name="Analysis").click()
    expect(recorded.locator(".findings")).to_contain_text("Copy from context paid")
    expect(recorded.locator("#dssd-Analysis .cost-chart circle")).to_have_count(
        len({len(r.tree) for r in RUN.rounds[1:]})
    )


def test_view_switches_units_and_terms_and_they_last(recorded):
    recorded.get_by_role("button", name="View", exact=True).click()
    recorded.get_by_role("switch", name="Raw units").check()
    expect(figure(recorded, "time")).to_have_text(f"{RUN.seconds:.6f} s")
    for terms, name in (("llama.cpp", "predicted_per_second"), ("vLLM", "mean_acceptance_length")):
        recorded.get_by_label(terms).check()
        expect(recorded.locator(".stats")).to_contain_text(name)
    recorded.locator(".run-select").select_option(label="Word problem")
    expect(recorded.locator(".asked summary")).to_contain_text("A garden centre")
    expect(recorded.locator(".stats")).to_contain_text("mean_acceptance_length")


def test_analysis_is_offered_only_with_a_comparison(page):
    page.get_by_role("tab", name="Analysis").click()
    page.get_by_label("Compare with plain decoding").uncheck()
    ask(page, LONG)
    finish(page)
    expect(page.get_by_role("tab")).to_have_text(["Summary", "Details"])
    expect(page.locator(".stats")).to_be_visible()


def test_the_selector_is_left_alone_while_tokens_stream_and_other_runs_can_be_seen(page):
    set_length(page, 1500)
    ask(page, LONG)
    expect(page.locator(".run-status")).to_have_text("Writing")
    page.evaluate("""() => {
        window.changes = 0;
        const all = { subtree: true, childList: true, attributes: true, characterData: true };
        new MutationObserver(() => changes++).observe(document.querySelector(".run-select"), all);
    }""")
    page.locator(".run-select").select_option(label="Edit a text")
    expect(page.locator(".dssd-text")).to_have_text(RUN.text)
    page.get_by_role("button", name="Show it").click()
    expect(page.locator(".dssd-text .tok").nth(60)).to_be_attached()
    assert page.evaluate("changes") == 0


def test_a_waiting_visitor_sees_their_place_and_the_recordings_but_no_other_run(
    page, visit, address
):
    other = visit(address)
    ask(page, "Name a colour.")
    finish(page)
    set_length(page, 2000)
    ask(page, LONG)
    expect(page.locator(".run-status")).to_have_text("Writing")
    ask(other, "Name a fruit.")
    expect(other.locator(".run-status")).to_contain_text("Waiting for 1 earlier request")
    other.get_by_role("button", name="Explore a recorded run").click()
    expect(other.locator(".dssd-text")).to_have_text(RUN.text)
    page.click("#stop")
    expect(other.locator(".run-list li span")).to_have_text(["1. Name a fruit."])
    expect(other.locator(".asked summary")).to_contain_text("Name a fruit.")
    expect(page.locator(".run-list li span")).to_have_text(["1. Name a colour."])


def test_a_system_prompt_a_follow_up_and_a_prediction(page, load):
    page.get_by_role("button", name="System prompt and prediction").click()
    page.locator("#system textarea").fill("Be brief.")
    ask(page, "Name a colour.")
    finish(page)
    turns = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": page.locator(".dssd-text").text_content()},
        {"role": "user", "content": "Describe it."},
    ]
    expected = load(REAL_MODEL).generate(turns, max_new_tokens=48, drafters=())
    page.locator("#prediction textarea").fill(expected.text)
    ask(page, "Describe it.", "#follow-up")
    finish(page, 2)
    assert page.locator(".dssd-text").text_content() == expected.text
    expect(page.locator(".asked summary b")).to_have_text("Turn 2")
    assert int(figure(page, "Prompt tokens reused").text_content()) > 20
    assert float(figure(page, "tau").text_content()) > 4


def test_reserved_tokens_are_the_visitors_choice_and_dropped_ones_are_named(page):
    page.locator("#reserved").get_by_label("refuse").check()
    ask(page, "a\x04<|im_end|>")
    expect(page.get_by_role("alert")).to_contain_text("<|im_end|> at offset 2")
    page.get_by_label("When refusing, still allow").fill("<|im_end|>")
    page.click("#generate")
    finish(page)
    expect(page.locator(".note-dropped").first).to_contain_text("U+0004")
