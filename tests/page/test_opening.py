"""The first screen, the tour and the static Space."""

import pytest
from playwright.sync_api import expect

from dssd.cli import main
from dssd.records.estimate import Estimate
from render.figures import readable
from render.tour import lesson
from tests.page.test_files import serious_findings
from tests.page.test_inspector import RUN


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    assert main(["deploy", "some/space", "--static", "--dry-run", str(folder)]) == 0
    return (folder / "index.html").as_uri()


@pytest.mark.parametrize("size", [(1366, 768), (390, 844)])
def test_the_first_screen_has_a_race_that_plays_by_itself_and_its_speedup(visit, address, size):
    page = visit(address)
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    play = page.locator(".opening .play")
    expect(play).to_have_text("Pause")
    expect(page.locator(".opening .stat-main")).to_contain_text(readable(RUN.speedup, "times"))
    for part in (".intro p", ".opening .replay", ".opening .stat-main"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)


def test_the_race_needs_none_of_gradios_scripts(visit, address):
    def empty(route):
        route.fulfill(content_type="text/javascript")

    page = visit(address, lambda page: page.route("**/assets/*.js", empty))
    expect(page.locator(".opening .play")).to_have_text("Pause")
    expect(page.locator("#prompt")).to_have_count(0)


def test_the_page_stops_drawing_frames(visit, address):
    """Gradio's loading screen springs for some seconds. Its timer would never stop."""
    note = """const request = requestAnimationFrame;
    window.requestAnimationFrame = (then) => request((at) => ((window.drawn = at), then(at)));"""
    page = visit(address, lambda page: page.add_init_script(note), reduced_motion="reduce")
    expect(page.locator(".model-line")).to_contain_text("Ready")
    page.wait_for_function("performance.now() - drawn > 2000", polling=250, timeout=60_000)


def test_the_race_stays_paused_and_never_starts_under_reduced_motion(visit, site):
    for motion, playing in (("reduce", False), ("no-preference", True)):
        page = visit(site, reduced_motion=motion)
        page.clock.install()
        page.clock.pause_at("2100-01-01")
        page.reload()
        expect(page.locator(".run-status")).to_contain_text("Recorded")
        expect(play := page.locator(".opening .play")).to_have_text("Pause" if playing else "Play")
    play.dispatch_event("click")
    page.clock.run_for(20_000)
    expect(play).to_have_text("Play")
    expect(page.locator(".opening .finished")).to_have_count(0)


def test_a_node_of_the_tour_lights_the_row_that_sees_its_ancestors(visit, site):
    page, shown = visit(site, offline=True, reduced_motion="reduce"), lesson(RUN)
    for row in range(len(shown.rows)):
        page.locator(f".tour .node[data-mask-row='{row}']").focus()
        seen, at = {row}, row
        while at:
            seen.add(at := shown.round.tree[at - 1].parent)
        cells = page.locator(".mask .lit td").all_text_contents()
        assert [bool(cell) for cell in cells[1:]] == [n in seen for n in range(len(shown.rows))]
    page.locator(".tour .node[data-mask-row='0']").hover()
    expect(page.locator(".mask .lit")).to_have_attribute("data-mask-row", "0")


def test_the_sliders_start_at_the_run_and_show_where_drafts_stop_paying(visit, site):
    panel = visit(site, offline=True, reduced_motion="reduce").locator(".what-if")
    drafts = int(panel.get_by_label("Depth").input_value())
    expected = Estimate.of_run(RUN).speedups()[drafts]
    shown = panel.locator(".estimate").text_content()
    assert float(shown.split()[1][:-1]) == pytest.approx(expected, rel=0.05)
    expect(panel).to_contain_text(f"An estimate for {RUN.setup.device}")
    expect(panel).to_contain_text(f"This run: {readable(RUN.speedup, 'times')}")
    panel.get_by_label("Acceptance").press("Home")
    panel.get_by_label("Drafter's cost").press("End")
    expect(panel.locator(".limit")).to_have_text("No number of drafts pays.")
    panel.get_by_role("button", name="Back to this run").click()
    expect(panel.locator(".estimate")).to_have_text(shown)


def test_the_static_space_has_every_recording_and_needs_no_network(visit, site):
    page = visit(site, offline=True, reduced_motion="reduce")
    page.locator(".run-select").select_option(label="Word problem")
    expect(page.locator(".asked summary")).to_contain_text("A garden centre")
    expect(page.locator(".export, .open")).to_have_count(0)
    assert serious_findings(page) == []
