"""python -m benchmarks.schemas samples ten answers to each of 20 JSON schemas, and times some."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jsonschema

from dssd import Engine, Generation
from dssd.serving import defaults

ANSWERS, TIMED = 10, 2  # for each schema
OPTIONS = {"temperature": 1.0, "max_new_tokens": 256}
TYPES = {
    "name": {"type": "string", "maxLength": 40},
    "percent": {"type": "integer", "minimum": 0, "maximum": 100},
}


def schema_of(field: Any) -> dict[str, Any]:
    if isinstance(field, dict):
        properties = {name: schema_of(each) for name, each in field.items()}
        return {"type": "object", "properties": properties, "required": list(field)}
    if isinstance(field, list):
        return {"enum": field}
    if field.endswith("[]"):
        return {"type": "array", "items": schema_of(field[:-2])}
    return dict(TYPES.get(field, {"type": field}))


def rate(runs: Sequence[Generation]) -> float:
    seconds: float = sum(run.stats["decode_seconds"] for run in runs)
    return sum(len(run.ids) - 1 for run in runs) / seconds


def main() -> None:
    engine, finished, valid = Engine.load(defaults.models()[0]), 0, 0
    cases = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    timed: list[tuple[Generation, Generation, Generation]] = []
    for request, fields in cases.items():
        prompt, schema = f"{request} Answer in JSON.", schema_of(fields)
        for seed in range(ANSWERS):
            options = OPTIONS | {"json_schema": schema, "seed": seed}
            run = engine.generate(prompt, compare=seed < TIMED, **options)
            if run.finish_reason == "stop":
                finished += 1
                valid += jsonschema.Draft202012Validator(schema).is_valid(json.loads(run.text))
            if run.ar:
                without = engine.generate(prompt, drafters=engine.drafters, **options)
                assert run.ids == run.ar.ids == without.ids
                timed.append((run, without, run.ar))
    print(f"Of {ANSWERS * len(cases)} answers, {finished} finished and {valid} were valid.")
    print("| Schemas | Plain, tokens/s | Speedup | Without `grammar` drafts | Tau |")
    half = len(timed) // 2
    for name, part in {
        "All": timed,
        "No free text": timed[:half],
        "Free text": timed[half:],
    }.items():
        drafted, others, plain = map(rate, zip(*part, strict=True))
        tau = sum(len(r.ids) - 1 for r, _, _ in part) / sum(r.stats["passes"] for r, _, _ in part)
        print(
            f"| {name} | {plain:.1f} | {drafted / plain:.2f}x | {others / plain:.2f}x | {tau:.2f} |"
        )


if __name__ == "__main__":
    main()
