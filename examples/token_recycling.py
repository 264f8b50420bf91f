"""Token Recycling (Luo et al., 2024) as a drafter of your own.

Every pass works out what may follow each of its nodes, the rejected ones too, and then throws all
but one token away. This drafter keeps the best few for each token in a table, and drafts from that
when the token comes again. It needs no training.

    dssd generate "Why is the sky blue?" --drafter examples.token_recycling:TokenRecycling --compare

The paper also keeps the table from one text to the next. Here each text starts with an empty one,
so that no request learns anything of another.
"""

from collections.abc import Sequence

import numpy as np

from dssd import Draft, Engine, Node, Observes, Verified

FOLLOWERS = 8  # kept for each token
CONFIDENCE = 0.4  # the table knows one token of context, so the model was surer than it can be


class TokenRecycling:
    sources = ("recycled",)
    costly = False
    observes = Observes(top_logits=FOLLOWERS)

    def __init__(self) -> None:
        self._followers: dict[int, list[Draft]] = {}

    def start(self, prompt_ids: Sequence[int], sampler: object) -> None:
        self._followers.clear()

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        """The planner grows the tree: it asks again about each draft that it takes."""
        return [self._followers.get(node.token, []) for node in nodes]

    def observe(self, verified: Verified) -> None:
        odds = np.exp(verified.top_logits - verified.top_logits[:, :1])  # [nodes, FOLLOWERS]
        probabilities = CONFIDENCE * odds / odds.sum(axis=1, keepdims=True)
        # The accepted rows go last and so prevail, since they had the true context.
        for row in (*range(len(verified.nodes)), *verified.accepted):
            pairs = zip(verified.top_ids[row].tolist(), probabilities[row].tolist(), strict=True)
            self._followers[verified.nodes[row].token] = [
                Draft(token, probability, "recycled") for token, probability in pairs
            ]

    def commit(self, ids: Sequence[int]) -> None:
        """The table depends on no position, so there is nothing to do."""


if __name__ == "__main__":
    engine = Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    run = engine.generate("Why is the sky blue?", drafters=[TokenRecycling()], compare=True)
    print(run.text)
    print(f"{run.stats['tau']:.2f} tokens a pass. Identical to plain decoding: {run.identical}.")
