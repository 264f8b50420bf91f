"""DSSD, its plain decoding and transformers, taking turns on the prompts of a Spec-Bench file."""

import argparse
import json
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from dssd import Engine, Generation, defaults

TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest is conversation
NEW_TOKENS = 128


def read_prompts(path: Path, per_task: int) -> list[tuple[str, str]]:
    by_task = defaultdict(list)
    for line in path.read_text(encoding="utf-8").splitlines():
        question = json.loads(line)
        task = question["category"] if question["category"] in TASKS else "conversation"
        by_task[task].append(question["turns"][0])
    return [
        (task, prompts[index * len(prompts) // per_task])
        for index in range(per_task)
        for task, prompts in by_task.items()
    ]


class Stopwatch:
    """A streamer for `generate`. Its first call brings the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def time_peer(model: Any, prompt_ids: list[int], new_tokens: int) -> tuple[int, float]:
    """Tokens after the first, and the time that they took."""
    watch, ids = Stopwatch(), torch.tensor([prompt_ids])
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, streamer=watch)
    return len(watch.times) - 1, watch.times[-1] - watch.times[0]


@torch.no_grad()
def largest_gap(model: Any, run: Generation) -> float:
    """How far behind the model's own choice any of the run's ids is. 0 if it would write them."""
    ids = torch.tensor([run.prompt_ids + run.ids[:-1]])
    logits = model(ids, logits_to_keep=len(run.ids)).logits[0]
    return float((logits.amax(dim=1) - logits[range(len(run.ids)), run.ids]).max())


def rate(runs: list[Generation]) -> float:
    tokens = sum(len(run.ids) - 1 for run in runs)
    return tokens / sum(run.stats["decode_seconds"] for run in runs)


def table_row(name: str, runs: list[Generation]) -> str:
    drafted, plain = rate(runs), rate([run.ar for run in runs if run.ar])
    tau = sum(len(run.ids) - 1 for run in runs) / sum(run.stats["passes"] for run in runs)
    median = statistics.median(run.speedup for run in runs if run.speedup)
    cells = f"{plain:.1f} | {drafted:.1f} | {drafted / plain:.2f}x | {median:.2f}x | {tau:.2f}"
    return f"| {name} | {cells} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default=defaults.models()[0])
    parser.add_argument("--per-task", type=int, default=6)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--transformers", action="store_true", help="greedy only, and slow")
    args = parser.parse_args()

    engine, peer = Engine.load(args.model, device="cpu"), None
    warm = engine.generate("Hello", max_new_tokens=16, compare=True)
    if args.transformers:
        peer = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
        time_peer(peer, warm.prompt_ids, 16)

    options = {"max_new_tokens": NEW_TOKENS, "temperature": args.temperature, "seed": 0}
    by_task, peer_times = defaultdict(list), []
    for task, prompt in read_prompts(args.prompts, args.per_task):
        by_task[task].append(run := engine.generate(prompt, compare=True, **options))
        if peer is not None:
            peer_times.append(time_peer(peer, run.prompt_ids, NEW_TOKENS))

    runs = [run for task_runs in by_task.values() for run in task_runs]
    print(f"{args.model}, {engine.model.kernels.name}\n")
    print("| Task | Plain tokens/s | DSSD tokens/s | Speedup | Median prompt | Tau |")
    print("|---" * 6 + "|")
    for name, group in (*by_task.items(), ("all", runs)):
        print(table_row(name, group))
    print(f"\nIdentical to plain decoding: {sum(bool(r.identical) for r in runs)} of {len(runs)}")
    print(f"Flagged for drift: {sum(run.drifted for run in runs)}")
    print("Tokens by source:", dict(Counter(source for run in runs for source in run.sources)))
    if args.transformers:
        tokens, seconds = map(sum, zip(*peer_times, strict=True))
        print(f"transformers in bfloat16: {tokens / seconds:.1f} tokens/s")
        exact = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        gaps = [largest_gap(exact, run) for run in runs]
        print(f"Equal to transformers in float32: {gaps.count(0)}; largest gap {max(gaps):.1e}")


if __name__ == "__main__":
    main()
