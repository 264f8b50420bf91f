"""A planner whose rounds have a set size, and the tau that it reaches on real text.

python -m benchmarks.rounds PROMPTS rewrites acceptance.json, from which `benchmarks.gpu` projects
speed. It needs no GPU: each answer is written once, and the drafters then draft along it.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from dssd import Engine
from dssd.bench.run import choose_evenly
from dssd.decoding.workspaces import Workspaces
from dssd.drafters.protocol import Drafter
from dssd.drafters.tree import Node, Tree
from dssd.model.runner import chunks
from dssd.pack import shipped
from dssd.planning.costs import CostTracker, PassCosts
from dssd.planning.ensemble import Ensemble
from dssd.planning.planner import Planner
from dssd.sampling import Sampler
from dssd.text.prompt_file import read_prompts

RECORD = Path(__file__).with_name("acceptance.json")
DRAFTERS, NODES = ("copy", "phrase", "head"), 32
PROMPTS, NEW_TOKENS = 6, 128


class Forced(Planner):
    """One call to the head, then the likeliest NODES paths, whatever they cost."""

    def __init__(self, engine: Engine, drafters: Sequence[Drafter]) -> None:
        scorer = engine.pack.scorer if engine.pack else None
        super().__init__(Ensemble(drafters, scorer), CostTracker(PassCosts({NODES: 1}, 0)))

    def plan(self, root: Node, prefix: int, max_depth: int) -> Tree:
        self.ensemble.ask(self.ensemble.members[-1], [root])
        return Tree(self._grow(root, [0.0] * NODES, 0.0, max_depth), prefix)


def tau(model: str, file: str) -> float:
    engine, tokens, passes = Engine.load(model), 0, 0
    workspaces = Workspaces(engine.model, engine.pack, None, engine.max_context)
    for entry in choose_evenly(read_prompts(file), PROMPTS):
        run = engine.generate(entry.prompt, max_new_tokens=NEW_TOKENS)
        ids, known = run.prompt_ids + run.ids, len(run.prompt_ids) + 1
        with workspaces.lease(DRAFTERS, exit_layer=0) as (runner, drafters):
            for layout in chunks(ids):
                runner.read(layout)
            planner = Forced(engine, drafters)
            planner.ensemble.start(run.prompt_ids, Sampler())
            planner.ensemble.commit(run.ids[:1])
            while coming := ids[known:]:
                tree = planner.plan(Node(ids[known - 1]), known - 1, len(coming) - 1)
                path, _ = tree.accept([coming[len(node.path)] for node in tree.nodes].__getitem__)
                planner.commit(path, coming[: len(path)], 0.0)
                known, tokens, passes = known + len(path), tokens + len(path), passes + 1
    return round(tokens / passes, 2)


if __name__ == "__main__":
    models = shipped.SHIPPED_MODELS[0], shipped.LARGEST_MODEL
    taus = {
        model.split("/")[1].removesuffix("-Instruct"): tau(model, sys.argv[1]) for model in models
    }
    RECORD.write_text(f"{json.dumps(taus, indent=2)}\n")
    print(taus)
