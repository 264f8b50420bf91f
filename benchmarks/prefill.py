"""Prefill against llama.cpp, at two lengths of prompt. It needs llama-server on PATH."""

import json
import tempfile
from pathlib import Path

from dssd.bench.records import Plan
from dssd.bench.run import run_benchmark
from dssd.serving import defaults

REPEATS = {200: 6, 4000: 2}  # by tokens of prompt
TEMPLATE_TOKENS = 30


def main() -> None:
    lines = [
        json.dumps({"task": f"{tokens:,} tokens", "prompt": " word" * (tokens - TEMPLATE_TOKENS)})
        for tokens, repeats in REPEATS.items()
        for _ in range(repeats)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "prompts.jsonl")).write_text("\n".join(lines))
        plan = Plan(
            defaults.models()[0], str(file), max_new_tokens=1, peers=True, only=["llama.cpp"]
        )
        report = run_benchmark(plan)
    for name, contender in report["contenders"].items():
        for task, figures in contender["tasks"].items():
            print(f"{name}, {task}: {figures['prefill_tokens_per_s']:.0f} tokens/s")
    print(report["contenders"]["llama.cpp"]["settings"])


if __name__ == "__main__":
    main()
