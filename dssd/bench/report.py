"""A benchmark's figures and verdict, as plain data. docs/benchmark.md defines them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dssd.bench.records import DRAFTING, PLAIN, Contender, Measurement, Trial
from dssd.bench.verdict import conclude, next_step, verdict
from dssd.records.generation import acceptance_by_depth

FORMAT = 1
DEPTHS = 6


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _rate(measurements: Sequence[Measurement]) -> float | None:
    return _ratio(
        sum(t.timed_tokens for t in measurements), sum(t.decode_seconds for t in measurements)
    )


def _whole_rate(measurements: Sequence[Measurement]) -> float | None:
    """A peer's answers may differ in length, so time is compared per token."""
    seconds = sum(t.first_token_seconds + t.decode_seconds for t in measurements)
    return _ratio(sum(len(t.ids) for t in measurements), seconds)


def _figures(contender: Contender, trials: Sequence[Trial]) -> dict[str, Any]:
    """Every ratio is over just the prompts that this contender ran."""
    own, plain, baseline, drafting = (
        [trial.measurements[name] for trial in trials]
        for name in (contender.name, PLAIN, contender.baseline, DRAFTING)
    )
    each = [_ratio(_rate([a]), _rate([b])) for a, b in zip(own, plain, strict=True)]
    spread = np.percentile([x for x in each if x], [0, 25, 50, 75, 100]) if any(each) else None
    passes, waits = sum(len(t.rounds) for t in own), [t.first_token_seconds for t in own]
    return {
        "prompts": len(trials),
        "tokens_per_s": _rate(own),
        "speedup": _ratio(_rate(own), _rate(plain)),
        "speedup_quartiles": None if spread is None else spread.tolist(),
        "dssd_lead": _ratio(_rate(drafting), _rate(own)),
        "tau": _ratio(sum(sum(t.rounds) for t in own), passes),
        "first_token_seconds": float(np.mean(waits)),
        "prefill_tokens_per_s": _ratio(sum(trial.prompt_tokens for trial in trials), sum(waits)),
        "end_to_end_speedup": _ratio(_whole_rate(own), _whole_rate(plain)),
        "peak_mb": max(t.peak_bytes for t in own) / 1e6,
        "identical": sum(a.ids == b.ids for a, b in zip(own, baseline, strict=True)),
        "by_source": dict(sum((Counter(t.by_source) for t in own), Counter())),
    }


def _drafting(trials: Sequence[Trial]) -> dict[str, Any] | None:
    """What a round brought, and what it cost in plain passes."""
    own, plain = ([trial.measurements[name] for trial in trials] for name in (DRAFTING, PLAIN))
    rounds, rate = np.array([size for measured in own for size in measured.rounds]), _rate(plain)
    if not (len(rounds) and rate):
        return None
    return {
        "tau": float(rounds.mean()),
        "acceptance_by_depth": acceptance_by_depth(rounds.tolist(), DEPTHS),
        "rows": sum(t.rows for t in own) / len(rounds),
        "round_cost": sum(t.decode_seconds for t in own) * rate / len(rounds),
        "drafting_cost": sum(t.draft_seconds for t in own) * rate / len(rounds),
    }


def _notes(
    setup: Mapping[str, Any], drafting: Mapping[str, Any] | None, counts: Mapping[str, int]
) -> list[str]:
    lines = []
    if drafting:
        tau, spent = drafting["tau"], drafting["drafting_cost"]
        depths = ", ".join(f"{share:.0%}" for share in drafting["acceptance_by_depth"])
        lines = [
            f"What carries over to another engine, given these drafters and trees of about "
            f"{drafting['rows']:.1f} rows: {tau:.2f} tokens a pass, and the share of passes that "
            f"kept at least 1 to {DEPTHS} drafts ({depths}). Times and speedups do not.",
            f"Speculation breaks even when a round costs {tau:.2f} plain passes. With drafting at "
            f"{spent:.2f}, as here, verifying may cost {tau - spent:.2f}. It cost "
            f"{drafting['round_cost'] - spent:.2f}.",
        ]
    absent = {
        "head": "the exit head (dssd train makes one)",
        "phrase": "phrases (dssd train collects them)",
        "draft": "a draft model (--draft-model)",
    }
    if setup["kernels"] == "transformers":
        del absent["head"]
    untried = [about for name, about in absent.items() if name not in setup["drafters"]]
    untried.append("other engines' trained drafters, such as EAGLE-3 and Medusa")
    lines.append(f"Not tried: {'; '.join(untried)}.")
    lines.append(
        f"{counts['hit_limit']} of {counts['measured']} answers hit the length limit of "
        f"{setup['max_new_tokens']} tokens or filled the context."
    )
    if counts["trained_on"]:
        lines.append(f"Prompts left out because the pack trained on them: {counts['trained_on']}.")
    if counts["unfinished"]:
        lines.append(f"Prompts left unfinished by a stop: {counts['unfinished']}.")
    if setup.get("lacks_llama_cpp"):
        lines.append("llama.cpp was left out. It needs llama-server on PATH, or --llama-server.")
    lines.append("All figures are for one request at a time.")
    return [*lines, *filter(None, [setup["notice"]])]


def report(
    setup: Mapping[str, Any],
    contenders: Sequence[Contender],
    trials: Sequence[Trial],
    left_out: Mapping[str, int],
) -> dict[str, Any]:
    described = {}
    for contender in contenders:
        ran = [trial for trial in trials if contender.name in trial.measurements]
        tasks = {trial.task: [each for each in ran if each.task == trial.task] for trial in ran}
        described[contender.name] = {
            "about": contender.about,
            "settings": contender.settings[0],
            "overall": _figures(contender, ran),
            "tasks": {task: _figures(contender, group) for task, group in tasks.items()},
        }
    cut = sum(trial.measurements[PLAIN].finish_reason != "stop" for trial in trials)
    counts, drafting = {"measured": len(trials), "hit_limit": cut, **left_out}, _drafting(trials)
    found = conclude(setup, described, trials, drafting) if drafting else None
    whole = {
        "format": FORMAT,
        "verdict": verdict(setup, found, len(described[DRAFTING]["tasks"])),
        "conclusion": found,
        "setup": setup,
        "prompts": counts,
        "contenders": described,
        "drafting": drafting,
        "notes": _notes(setup, drafting, counts),
    }
    return whole | {"next_step": next_step(whole, setup["model"])}
