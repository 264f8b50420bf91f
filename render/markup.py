"""Fills in the templates. They escape every value, so text stays text."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dssd.records.generation import Generation, Timeline
from dssd.records.parts import Piece
from dssd.records.saved import MAX_BYTES
from render import charts, figures
from render.findings import findings
from render.sources import DRAFTERS, SOURCES, describe
from render.tour import lesson
from render.turns import turn_keys
from render.what_if import what_if

_templates = Environment(
    loader=PackageLoader("render"),
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_HELPERS: tuple[Callable[..., Any], ...] = (
    *(describe, findings, lesson, turn_keys, charts.axis, charts.blocks, charts.chosen_sizes),
    *(figures.readable, figures.raw, figures.ratio, figures.work_by_source),
    *(figures.acceptance_by_depth, figures.tokens_per_round, what_if),
)
_templates.globals.update({helper.__name__: helper for helper in _HELPERS})
_templates.globals.update(TERMS=figures.TERMS, UNKNOWN=figures.UNKNOWN, MAX_BYTES=MAX_BYTES)
_templates.globals.update(DRAFTERS=DRAFTERS)
_templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_templates.filters["zip"] = zip
_templates.filters["visible"] = lambda each: each if each.isprintable() else f"U+{ord(each):04X}"


def fill(template: str, macro: str, *values: Any) -> str:
    return str(getattr(_templates.get_template(f"{template}.html").module, macro)(*values))


def tokens_html(
    pieces: Iterable[Piece],
    colored: bool = True,
    cursor: bool = False,
    exit_layer: int | None = None,
) -> str:
    return fill("text", "answer", pieces, colored, cursor, exit_layer)


def legend_html(sources: Iterable[str] = SOURCES, exit_layer: int | None = None) -> str:
    return fill("text", "legend", sources, exit_layer)


def stats_html(generation: Generation) -> str:
    """The stat cards that apply to a run, and each source's share of its tokens."""
    return fill("stats", "stats", generation)


def replay_html(timelines: Mapping[str, Timeline]) -> str:
    """The hidden element that a replay reads its clock from."""
    return fill("replay", "data", json.dumps(timelines, separators=(",", ":")))


def player_html(generation: Generation) -> str:
    """The replay of a run, beside its plain run if it has one."""
    return fill("replay", "player", generation) + replay_html(generation.timelines)
