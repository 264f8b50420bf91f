"""Records a compared run of each of the page's examples, on this machine's default model."""

from pathlib import Path

import static
from dssd import Engine, save_run
from dssd.serving import defaults

TRIES = 4  # for a pair of runs during which the machine kept its speed


def main() -> None:
    engine = Engine.load(defaults.models()[0])
    for name, example in static.examples().items():
        layer = example.get("exit_layer")
        options = {"exit_layer": int(layer) if layer else "auto", "reuse_cache": False}
        engine.generate(example["prompt"], max_new_tokens=8, **options)  # to warm up
        for _ in range(TRIES):
            if not (run := engine.generate(example["prompt"], compare=True, **options)).drifted:
                break
        save_run(run, Path(static.__file__).parent / example["recording"])
        print(f"{name}: {run.speedup:.2f}x{', but the machine drifted' * run.drifted}")


if __name__ == "__main__":
    main()
