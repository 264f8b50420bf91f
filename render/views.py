"""A finished run as the viewer takes it, and the file that holds a viewer."""

import base64
from itertools import accumulate
from typing import Any

import static
from dssd.records.generation import Generation
from dssd.records.parts import Inputs
from dssd.records.saved import to_json
from render.markup import fill, legend_html, player_html, stats_html

LABEL = 50  # characters


def label(inputs: Inputs) -> str:
    words = " ".join(inputs.messages[-1][1].split()) if inputs.messages else ""
    return words if len(words) <= LABEL else f"{words[: LABEL - 1]}…"


def record(run: Generation) -> dict[str, Any]:
    """What the browser keeps of a run: the saved run, and its line in the list of runs."""
    brief = fill("compare", "brief", run)
    return {"label": label(run.inputs), "brief": brief, "saved": to_json(run)}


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
        "race": player_html(run) if run.ar else "",
    }
    firsts = accumulate((len(round_.ids) for round_ in run.rounds), initial=0)
    derived = [
        {"first": first, "start": start, "end": end, "path": round_.path}
        for round_, first, (start, end) in zip(run.rounds, firsts, run.spans, strict=False)
    ]
    return {**record(run), "slots": slots, "derived": derived}


def run_html(run: Generation) -> str:
    """One file with the replay and the inspector, which needs no network."""
    modules = {}
    for name in static.names(".js"):  # a data address has no neighbours, so they get plain names
        source = static.read(name).replace('from "./', 'from "dssd/')
        modules[f"dssd/{name}"] = (
            f"data:text/javascript;base64,{base64.b64encode(source.encode()).decode()}"
        )
    return fill("files", "run", view(run, recorded=True), modules, static.styles())
