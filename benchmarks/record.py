"""Records a race of methods on the page's examples, or on those named, with the default model."""

import sys
from functools import partial
from pathlib import Path

import static
from dssd import Engine, save_run
from dssd.serving import defaults
from render.sources import raced

TRIES = 4  # for a pair of runs during which the machine kept its speed


def main(names: list[str]) -> None:
    engine = Engine.load(defaults.models()[0])
    engine.measure_batches()
    for name in names or static.examples():
        example = static.examples()[name]
        answer = partial(
            engine.generate, example["prompt"], json_schema=example.get("schema"), reuse_cache=False
        )
        answer(max_new_tokens=8)  # to warm up
        for _ in range(TRIES):
            if not (run := answer(compare=True)).drifted:
                break
        run = run.raced_with([answer(drafters=[drafter]) for drafter in raced(run)])
        save_run(run, Path(static.__file__).parent / example["recording"])
        print(f"{name}: {run.speedup:.2f}x{', but the machine drifted' * run.drifted}")


if __name__ == "__main__":
    main(sys.argv[1:])
