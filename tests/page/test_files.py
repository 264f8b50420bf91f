from dataclasses import replace

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from dssd import open_run, save_run
from dssd.records.parts import Candidate, DraftNode, Inputs, Origin, Setup, Token
from dssd.records.saved import MAX_BYTES
from render import run_html
from tests.page.test_inspector import RUN

HOSTILE = "<b>${alert(1)}{{x}}</script><!--<img src=x>\"'&amp;\r\n"


def download(page, button, path):
    with page.expect_download() as caught:
        page.get_by_role("button", name=button, exact=True).click()
    caught.value.save_as(path)
    return path


def serious_findings(page):
    found = Axe().run(page).response["violations"]
    serious = [each for each in found if each["impact"] in ("serious", "critical")]
    return [(each["id"], node["html"][:150]) for each in serious for node in each["nodes"]]


def test_a_run_is_saved_opened_and_exported_and_the_export_works_offline(recorded, visit, tmp_path):
    assert open_run(download(recorded, "Save", tmp_path / "run.json")) == RUN
    recorded.locator(".file").set_input_files(tmp_path / "run.json")
    expect(recorded.locator(".run-list li")).to_contain_text("1. Correct the spelling")
    exported = download(recorded, "Export", tmp_path / "run.html")
    assert exported.read_bytes() == run_html(RUN).encode()

    page = visit(exported.as_uri(), offline=True)
    expect(page.locator(".dssd-text")).to_have_text(RUN.text)
    page.locator(".dssd-text .tok-copy").first.click()
    expect(page.locator(".origin mark")).to_be_visible()
    page.locator(".results .scrub").fill("0")
    expect(page.locator(".results .lane.finished")).to_have_count(0)
    assert open_run(download(page, "Save", tmp_path / "again.json")) == RUN


def test_a_bad_file_gets_a_message_and_the_run_on_show_stays(recorded, tmp_path):
    cases = {
        b'{"kind": "dssd-run", "format": 1, "run": {': "damaged",
        b'{"kind": "dssd-run", "format": 9}': "needs a newer DSSD",
        b" " * (MAX_BYTES + 100_000): "32.1 MB, and the limit is 32",
    }
    for data, cause in cases.items():
        (tmp_path / "bad.json").write_bytes(data)
        recorded.locator(".file").set_input_files(tmp_path / "bad.json")
        expect(recorded.locator(".file-problem")).to_contain_text(cause)
    expect(recorded.locator(".dssd-text")).to_have_text(RUN.text)


@pytest.mark.parametrize("where", ["page", "export"])
def test_text_stays_text_and_what_is_unknown_is_a_dash(recorded, visit, tmp_path, where):
    token = Token(1, HOSTILE, HOSTILE, "text", None)
    round_ = replace(
        RUN.rounds[1],
        ids=(1, 1),
        sources=("copy", "model"),
        texts=(HOSTILE,) * 2,
        pieces=((HOSTILE, "copy"), (HOSTILE, "model")),
        places=(1, 2),
        origins=(Origin("prompt", 2, 1), None),
        tree=(DraftNode(1, HOSTILE, "copy", 0.5, 0), DraftNode(2, HOSTILE, HOSTILE, 0.5, 1)),
        candidates=((Candidate(1, HOSTILE, 0.5),),),
    )
    first = replace(RUN.rounds[0], ids=(1,), texts=(HOSTILE,), pieces=((HOSTILE, "model"),))
    inputs = Inputs(
        ((HOSTILE, HOSTILE),), (token,) * 3, dropped=HOSTILE, settings=((HOSTILE, HOSTILE),)
    )
    run = replace(RUN, rounds=(first, round_), inputs=inputs, setup=Setup(model=HOSTILE))
    if where == "page":
        save_run(run, tmp_path / "run.json")
        (page := recorded).locator(".file").set_input_files(tmp_path / "run.json")
    else:
        (tmp_path / "run.html").write_bytes(run_html(run).encode())
        page = visit((tmp_path / "run.html").as_uri())
    expect(page.locator(".stat-bad")).to_be_visible()
    assert page.locator(".dssd-text").text_content() == HOSTILE * 3
    assert page.locator(".results [data-lane=dssd] .text").text_content() == HOSTILE * 3
    page.locator(".dssd-text .tok-copy").click()
    page.get_by_role("tab", name="Details").click()
    page.locator(".prompt-tokens summary").click()
    for part in (
        ".inspector .tree .rejected b",
        ".candidates code",
        ".origin mark",
        ".pieces b",
        ".findings",
    ):
        expect(page.locator(part).first).to_contain_text("<b>${alert(1)}{{x}}</script>")
    expect(page.locator(".results img")).to_have_count(0)
    expect(page.locator(".current dd").nth(3)).to_have_text("–")


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 390)])
def test_axe_finds_nothing_serious_and_nothing_moves_or_overflows(visit, address, scheme, width):
    page = visit(address, color_scheme=scheme, reduced_motion="reduce")
    page.set_viewport_size({"width": width, "height": 900})
    page.get_by_role("button", name="Add Baseline").click()
    page.locator(".run-select").select_option(label="Change code")
    expect(page.locator(".differs")).to_contain_text("prompt")
    page.locator(".dssd-text .tok-copy").first.click()
    page.locator(".prompt-tokens summary").click()
    page.get_by_role("switch", name="Rejected drafts").check()
    for name in ("Settings", "System prompt and prediction"):
        page.get_by_role("button", name=name).click()
    for tab in ("Details", "Analysis", "Summary"):
        page.get_by_role("tab", name=tab).click()
        if tab == "Summary":
            page.get_by_role("button", name="View", exact=True).click()
        assert page.evaluate("document.getAnimations().length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert serious_findings(page) == []


def test_an_error_clears_and_a_file_name_keeps_its_vowel_signs(recorded, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    recorded.locator(".file").set_input_files(tmp_path / "bad.json")
    expect(recorded.locator(".file-problem")).to_contain_text("damaged")
    inputs = replace(RUN.inputs, messages=(("user", "नमस्ते दुनिया"),))
    save_run(replace(RUN, inputs=inputs), tmp_path / "run.json")
    recorded.locator(".file").set_input_files(tmp_path / "run.json")
    expect(recorded.locator(".run-list li")).to_have_count(1)
    expect(recorded.locator(".file-problem")).to_be_empty()
    with recorded.expect_download() as caught:
        recorded.get_by_role("button", name="Save", exact=True).click()
    assert caught.value.suggested_filename == "dssd-नमस्ते-दुनिया.json"


def test_the_selector_follows_the_run_on_show_when_the_server_is_away(recorded):
    recorded.evaluate("""() => {
      const away = new Promise((_, fail) => (window.fail = fail));
      document.querySelector(".results").viewer.server = { recorded: () => away };
    }""")
    recorded.locator(".run-select").select_option(label="Change code")
    expect(recorded.locator(".busy")).to_have_text("Working…")
    recorded.evaluate("fail()")
    expect(recorded.locator(".run-select")).to_have_value("recorded 0")
    expect(recorded.locator(".busy")).to_be_empty()


def test_a_baseline_shows_its_findings_and_the_rows_that_only_it_has(recorded):
    recorded.get_by_role("button", name="Add Baseline").click()
    depths = recorded.locator("[data-rows='Acceptance by depth'] tr")
    deepest = depths.count()
    recorded.locator(".run-select").select_option(label="Free writing (smallest gain)")
    expect(depths.last).to_contain_class("from-baseline")
    expect(depths).to_have_count(deepest)
    own = recorded.locator(".findings section").first.locator(".from-baseline")
    expect(own).to_contain_text(f"{RUN.speedup:.2f}×")
