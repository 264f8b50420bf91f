"""How often the head's first choice is right, along the model's greedy answers.

python -m benchmarks.head PROMPTS [PACK ...] compares the model's own pack with any others.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator

from dssd import Engine, Generation
from dssd.bench.run import choose_evenly
from dssd.decoding.workspaces import Workspaces
from dssd.drafters.tree import Node
from dssd.pack.finding import named_pack
from dssd.sampling import Sampler
from dssd.serving import defaults
from dssd.text.prompt_file import read_prompts

PROMPTS, NEW_TOKENS = 30, 128


def hits(workspaces: Workspaces, run: Generation) -> Iterator[bool]:
    with workspaces.lease(["head"], exit_layer=0) as (runner, (head,)):
        runner.read_to(run.prompt_ids + run.ids)
        head.start(run.prompt_ids, Sampler())
        for token, following in zip(run.ids, run.ids[1:], strict=False):
            head.commit([token])
            yield head.propose([Node(token)])[0][0].token == following


def main(prompts: str, *others: str) -> None:
    engine = Engine.load(defaults.models()[0])
    entries = choose_evenly(read_prompts(prompts), PROMPTS)
    runs = [engine.generate(entry.prompt, max_new_tokens=NEW_TOKENS) for entry in entries]
    for name, pack in {"Its own": engine.pack, **{n: named_pack(n) for n in others}}.items():
        workspaces = Workspaces(engine.model, pack, None, engine.max_context)
        found = defaultdict[str, list[bool]](list)
        for entry, run in zip(entries, runs, strict=True):
            found[entry.task] += hits(workspaces, run)
        found["all"] = [hit for task in found.values() for hit in task]
        print(
            name,
            *(f"{task} {statistics.fmean(each):.1%}" for task, each in found.items()),
            sep=", ",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
