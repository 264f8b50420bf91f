"""How a figure is written, and what other engines call it."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from dssd.records import generation
from dssd.records.generation import Generation

Unit = Literal["seconds", "count", "share", "times", "rate", "number"]
UNKNOWN = "–"

# Our name for a figure, then vLLM's and llama.cpp's where they have one.
TERMS = {
    "Tokens per verification": ("mean_acceptance_length", None),
    "Passes": ("num_spec_steps", None),
    "Tokens drafted": ("num_draft_tokens", "#gen tokens"),
    "Tokens accepted": ("num_accepted_draft_tokens", "#acc tokens"),
    "Acceptance": ("draft_acceptance_rate", "draft acceptance rate"),
    "Acceptance by depth": ("Per-position acceptance rate", None),
    "Time to first token": ("TTFT", "prompt_ms"),
    "Time per token": ("TPOT", "predicted_per_token_ms"),
    "Decoding time": (None, "predicted_ms"),
    "DSSD tokens/s": (None, "predicted_per_second"),
    "Prompt tokens reused": (None, "cache_n"),
}


def readable(value: float | None, unit: Unit) -> str:
    if value is None:
        return UNKNOWN
    if unit == "seconds":
        if abs(value) >= 0.9995:
            return f"{value:,.2f} s"
        return f"{1e3 * value:.3g} ms" if abs(value) >= 1e-5 or not value else "<0.01 ms"
    forms = {"count": "{:,.0f}", "share": "{:.0%}", "times": "{:.2f}×", "rate": "{:.1f}"}
    return forms.get(unit, "{:.2f}").format(value)


def raw(value: float, unit: Unit) -> str:
    return f"{value:.0f}" if unit == "count" else f"{value:.6f}" + " s" * (unit == "seconds")


def ratio(above: float, below: float) -> float | None:
    return above / below if below else None


@dataclass(frozen=True)
class Work:
    """What one source did after the first token."""

    drafted: int
    accepted: int
    seconds: float | None  # None where it shares the drafter of the source before it


def work_by_source(run: Generation) -> dict[str, Work]:
    seconds: dict[str, float] = {}
    for round_ in run.rounds[1:]:
        for source, spent in round_.drafter_seconds:
            seconds[source] = seconds.get(source, 0) + spent
    stats = run.stats
    drafted, accepted = Counter(stats["drafted"]), Counter(stats["by_source"])
    sources = dict.fromkeys([*run.possible_sources, *drafted])
    return {s: Work(drafted[s], accepted[s], seconds.get(s)) for s in sources if s != "model"}


def acceptance_by_depth(run: Generation) -> list[float]:
    return generation.acceptance_by_depth([len(round_.ids) for round_ in run.rounds[1:]])


def tokens_per_round(run: Generation) -> list[int]:
    """How many passes gave one token, two, and so on."""
    sizes = Counter(len(round_.ids) for round_ in run.rounds[1:])
    return [sizes[size] for size in range(1, max(sizes, default=0) + 1)]
