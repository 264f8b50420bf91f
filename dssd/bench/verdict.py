"""Whether speculation pays, in plain words, and what to do next."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dssd.bench.records import COPYING, DRAFTING, PLAIN, Trial
from dssd.records.estimate import LEAST_GAIN, Estimate, pass_costs
from dssd.records.parts import Setup

RESAMPLES = 2000


def _interval(trials: Sequence[Trial]) -> list[float] | None:
    """Of the speedup, at 95%: a bootstrap over the prompts."""
    pairs = [[trial.measurements[name] for name in (DRAFTING, PLAIN)] for trial in trials]
    timed = [pair for pair in pairs if all(each.timed_tokens for each in pair)]
    if len(timed) < 2:
        return None
    figures = np.array(
        [[(each.timed_tokens, each.decode_seconds) for each in pair] for pair in timed]
    )
    totals = figures[
        np.random.default_rng(0).integers(len(timed), size=(RESAMPLES, len(timed)))
    ].sum(1)
    rates = totals[..., 0] / totals[..., 1]
    return list(map(float, np.percentile(rates[:, 0] / rates[:, 1], [2.5, 97.5])))


def conclude(
    setup: Mapping[str, Any],
    contenders: Mapping[str, Any],
    trials: Sequence[Trial],
    drafting: Mapping[str, Any],
) -> dict[str, Any]:
    """The figures that the verdict rests on. `pays` is None where the interval leaves it open."""
    own, interval = contenders[DRAFTING], _interval(trials)
    speedup = own["overall"]["speedup"]
    low, high = interval or (speedup, speedup)
    timed = Setup(pass_seconds=setup["pass_seconds"], batch_seconds=setup["batch_seconds"])
    costs, beside = pass_costs(timed), drafting["drafting_cost"]
    estimate = Estimate.fitted(drafting["rows"], drafting["tau"], beside, costs)
    by_task = {task: each["speedup"] for task, each in own["tasks"].items() if each["speedup"]}
    return {
        "pays": True
        if low > 1 and speedup >= LEAST_GAIN
        else None
        if high >= LEAST_GAIN
        else False,
        "speedup": speedup,
        "interval": interval,
        "losing_tasks": {
            task: gain for task, gain in by_task.items() if round(gain, 2) < LEAST_GAIN
        },
        "copy_speedup": contenders.get(COPYING, own)["overall"]["speedup"],
        "gain_ends_at": estimate.gain_ends_at,
        "most_requests": estimate.most_requests,
    }


def verdict(setup: Mapping[str, Any], found: Mapping[str, Any] | None, tasks: int) -> list[str]:
    if not found:
        return ["No answer was long enough to have a speed."]
    answer = {
        True: "Yes, speculation pays here",
        False: "No, speculation does not pay here",
        None: "It is unclear whether speculation pays here",
    }[found["pays"]]
    interval = "one prompt gives no interval"
    if found["interval"]:
        interval = "95% interval: {:.2f}x to {:.2f}x".format(*found["interval"])
    lines = [f"{answer}: {found['speedup']:.2f}x the speed of plain decoding ({interval})."]
    if losing := [f"{task} ({gain:.2f}x)" for task, gain in found["losing_tasks"].items()]:
        lines += [f"It does not pay for: {', '.join(losing)}."] * (tasks > 1)
    elif tasks > 1:
        lines.append(f"It pays for each of the {tasks} tasks.")
    lines.append(
        f"Copying alone gives {found['copy_speedup']:.2f}x. Any engine can have that, with no "
        "training."
    )
    if not (setup["chat"] or setup["sampling"]["temperature"]):
        lines.append("A greedy base model tends to loop, which flatters copying. Try -t 0.8 too.")
    if found["speedup"] >= LEAST_GAIN:
        ends = found["gain_ends_at"]
        fate = (
            f"still there at {found['most_requests']}"
            if ends is None
            else f"gone at {max(2, ends)}"
        )
        lines.append(
            f"If requests shared each pass, the gain would be "
            f"{fate} simultaneous requests, by an estimate from passes timed here."
        )
    return lines


def next_step(report: Mapping[str, Any], model: str) -> str:
    setup, name, found = report["setup"], shlex.quote(model), report["conclusion"] or {}
    if not setup["has_pack"]:
        return f"Give this model drafters, then measure again: dssd train {name} --minutes 30"
    if found.get("pays") is None:
        return "Measure more prompts or longer answers, on an idle machine."
    if setup["pack_from"] or not found["pays"]:
        return (
            f"Train drafters on prompts like yours: dssd train {name} --minutes 60 --prompts FILE"
        )
    if not setup["own_prompts"]:
        return f"Measure your own prompts: dssd bench -m {name} FILE"
    return f"Use it: dssd serve -m {name}"
