"""A finished run as the viewer takes it, and the file that holds a viewer."""

import base64
import json
import re
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import static
from dssd.records.generation import Generation
from dssd.records.parts import Inputs
from dssd.records.saved import from_json, to_json
from render.markup import fill, legend_html, player_html, stats_html
from render.turns import turn_keys

LABEL = 50  # characters


def label(inputs: Inputs) -> str:
    words = " ".join(inputs.messages[-1][1].split()) if inputs.messages else ""
    return words if len(words) <= LABEL else f"{words[: LABEL - 1]}…"


def _settings(run: Generation) -> dict[str, str]:
    """What may tell two runs of one prompt apart, each as the run's name would put it."""
    given, drafters = dict(run.inputs.settings), [s for s in run.possible_sources if s != "star"]
    system = dict(run.inputs.messages).get("system", "")
    return {
        "model": (run.setup.model or "").rpartition("/")[2],
        "length": f"length {given.get('max_new_tokens')}",
        "temperature": f"temperature {given.get('temperature')}",
        "seed": "" if run.seed is None else f"seed {run.seed}",
        "drafters": "+".join(name for name in drafters if name != "model") or "no drafters",
        "exit": "" if run.exit_layer is None else f"exit {run.exit_layer}",
        "system": f"system “{system[:LABEL]}”" if system else "no system prompt",
        "prediction": "predicted" if run.inputs.prediction else "no prediction",
        "compared": "" if run.ar else "not compared",
    }


def record(run: Generation) -> dict[str, Any]:
    """What the browser keeps of a run: the saved run, and its line in the list of runs."""
    return {
        "label": label(run.inputs),
        "brief": fill("compare", "brief", run),
        "settings": _settings(run),
        "turn": turn_keys([*run.inputs.messages, ("assistant", run.text)])[-1],
        "saved": to_json(run),
    }


def view(run: Generation, recorded: bool = False) -> dict[str, Any]:
    """The HTML of each of the viewer's slots, and for the inspector, the saved run and what
    is derived from each round: the index of its first token, its times and its accepted path."""
    slots = {
        "status": fill("page", "ending", run, recorded),
        "asked": fill("text", "conversation", run.inputs),
        "answer": fill("text", "rounds_box", run.rounds),
        "legend": legend_html(run.possible_sources, run.exit_layer),
        "row": fill("compare", "row", run),
        "stats": stats_html(run),
        "details": fill("details", "details", run),
        "analysis": fill("analysis", "analysis", run) if run.ar else "",
        "race": player_html(run) if run.rounds[1:] or run.ar else "",
        "tour": fill("tour", "tour", run),
        "what-if": fill("what_if", "panel", run),
    }
    firsts = accumulate((len(round_.ids) for round_ in run.rounds), initial=0)
    derived = [
        {"first": first, "start": start, "end": end, "path": round_.path}
        for round_, first, (start, end) in zip(run.rounds, firsts, run.spans, strict=False)
    ]
    return {**record(run), "slots": slots, "derived": derived}


def run_html(run: Generation) -> str:
    """One file with the replay, the inspector and the tour, which needs no network."""
    return fill("files", "run", view(run, recorded=True), _modules(), static.styles())


@cache
def recorded_view(number: int) -> dict[str, Any]:
    return view(_recording(number), recorded=True)


def _recording(number: int) -> Generation:
    return from_json(static.read(list(static.examples().values())[number]["recording"]).encode())


def opening_html() -> str:
    """The first screen: the first example's race, beside the benchmark's typical speedup."""
    run, typical = _recording(0), json.loads(static.read("typical.json"))
    return fill("opening", "opening", run, json.dumps(replace(run, alone=()).timelines), typical)


def first_screen_html() -> str:
    """The opening with its scripts, and the whole page's styles."""
    return fill("opening", "first_screen", opening_html(), _whole("opening.js"), static.styles())


def site_html() -> str:
    """The page without its form, as one file: the first screen, and a viewer of the recordings."""
    views = {name: recorded_view(number) for number, name in enumerate(static.examples())}
    return fill("files", "site", opening_html(), views, _modules(), static.styles())


def _address(source: str) -> str:
    return f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"


def _modules() -> dict[str, str]:
    """An import map. A data address has no neighbours, so they get plain names."""
    return {
        f"dssd/{name}": _address(static.read(name).replace('from "./', 'from "dssd/'))
        for name in static.names(".js")
    }


def _whole(name: str) -> str:
    """A module with its imports inside it, for a page where an import map would come too late."""
    return _address(re.sub(r'(?<=from ")\./([^"]+)', lambda m: _whole(m[1]), static.read(name)))
