"""python -m benchmarks.typical PROMPTS rewrites the typical speedup on the page's first screen."""

import json
import sys
from pathlib import Path
from typing import Any

import static
from dssd.bench.records import DRAFTING, Plan
from dssd.bench.run import run_benchmark
from dssd.serving import defaults

PROMPTS = 30


def write_typical(report: dict[str, Any]) -> None:
    overall = report["contenders"][DRAFTING]["overall"]
    typical = {"speedup": round(overall["speedup_quartiles"][2], 2), "prompts": overall["prompts"]}
    text = json.dumps(typical | {"device": report["setup"]["hardware"]}, indent=2)
    Path(static.__file__).with_name("typical.json").write_text(f"{text}\n")


if __name__ == "__main__":
    write_typical(run_benchmark(Plan(defaults.models()[0], sys.argv[1], PROMPTS)))
