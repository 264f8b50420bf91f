import html
import json
import re
from dataclasses import replace

from dssd import Generation, Round
from render import SOURCES, legend_html, replay_html, stats_html, tokens_html

HOSTILE = "<b>${x}{{x}}</script>\"'&amp;\r\n"


def run(*sizes, seconds=0.5):
    rounds = [
        Round((1,) * n, ("copy",) * (n - 1) + ("model",), (), seconds, False, (), 0, seconds, 0.5)
        for n in sizes
    ]
    return Generation([0], tuple(rounds), "length", ("copy", "head", "model"))


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def labels(markup):
    return [words(label) for label in re.findall('stat-label">(.*?)</div>', markup, re.S)]


def test_text_stays_text():
    for colored in (True, False):
        markup = tokens_html([(HOSTILE, "copy"), ("x", HOSTILE)], colored=colored)
        assert html.unescape(re.sub("<[^>]*>", "", markup)) == HOSTILE + "x"
        assert ("tok tok-copy" in markup) == colored
    data = re.search('data-replay="([^"]*)"', replay_html({"dssd": [(0.5, HOSTILE, "copy")]}))
    assert json.loads(html.unescape(data[1])) == {"dssd": [[0.5, HOSTILE, "copy"]]}


def test_the_legend_lists_the_given_sources_with_the_layer_in_use():
    assert words(legend_html(["head", "model"], 2)) == "Exit head (layer 2) Full model"
    assert all(label in legend_html() for label, _ in SOURCES.values())


def test_a_comparison_shows_every_card_and_the_shares():
    shown = words(stats_html(replace(run(1, 3, 1), ar=run(1, 1, 1, 1, 1))))
    for part in ("2.00× 4 → 2 passes", "DSSD tokens/s 4.0", "Autoregressive tokens/s 2.0"):
        assert part in shown
    assert "✓ identical" in shown
    assert shown.endswith("40% Copied from context 60% Full model")
    assert "may be off" not in shown


def test_a_slowdown_a_difference_and_drift_are_shown_as_they_are():
    markup = stats_html(replace(run(1, 1, seconds=1), ar=run(1, 1, 1)))
    assert all(part in markup for part in ("0.50×", "✗ outputs differ", "stat-bad", "may be off"))


def test_only_the_cards_that_apply_are_shown():
    assert labels(stats_html(run(1, 2))) == [
        "DSSD tokens/s",
        "Tokens per verification",
    ]
    assert labels(stats_html(replace(run(1), ar=run(1)))) == ["Output"]
