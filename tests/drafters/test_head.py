from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dssd.drafters.head import HeadNetwork, HeadWeights, fastest_exit
from dssd.drafters.neural import NeuralDrafter
from dssd.drafters.short_list import rarity
from dssd.drafters.tree import Node
from dssd.model.runner import Runner, chunks
from dssd.pack.stored import Exit
from dssd.sampling import Sampler
from dssd.training.corpus import Text
from dssd.training.corpus_sampler import ANSWER
from dssd.training.trainable_head import Batch, TrainableHead


@pytest.mark.parametrize("layer", [0, 1])
def test_drafting_computes_what_unrolled_training_computes(engine, layer):
    ids, model, pack = list(range(100, 230)), engine.model, engine.pack
    runner = Runner(model, 256, [1, 2])
    assert list(pack.head.weights.from_middle) == [1, 2]
    for layout in chunks(ids):
        runner.read(layout)
    tables = *runner.exits.values(), runner.finals
    early, middle, final = (F.rms_norm(torch.tensor(t[:130]), (60,)) for t in tables)
    texts = [Text(torch.tensor(ids), torch.full((130,), ANSWER), {1: early, 2: middle}, final)]
    trainable = TrainableHead(model.checkpoint, texts, torch.device("cpu"))
    trainable.head, fit = pack.head.weights, pack.exits[layer]
    estimates = trainable.estimates(Batch(texts, layer, trainable.device), 3)

    drafter, node = (
        NeuralDrafter(HeadNetwork(HeadWeights(model, pack.head), runner, layer)),
        Node(ids[-4]),
    )
    drafter.start(ids[:20], Sampler())
    drafter.commit(ids[20:-3])  # so it has more than a chunk to catch up on
    rarities = torch.from_numpy(
        rarity(pack.head.frequent.argsort().numpy(), len(pack.head.frequent))
    )
    familiar = fit.familiarity * rarities * torch.from_numpy(np.isin(range(model.vocab), ids[:-3]))
    for depth, estimate in enumerate(estimates):
        node = node.child(ids[depth - 4]) if depth else node
        logits = trainable.logits(estimate[depth - 4], slice(None))
        logits = logits * (fit.sharpness_ahead if depth else fit.sharpness) + familiar
        drafts, expected = drafter.propose([node])[0], pack.head.coverage * logits.softmax(0)
        assert [draft.source for draft in drafts] == ["head", "star", "star", "star"]
        found = [draft.probability for draft in drafts]
        assert found == pytest.approx(expected.topk(4).values.tolist(), rel=0.1)
        assert found == pytest.approx([float(expected[draft.token]) for draft in drafts], rel=0.1)
    assert depth == 2


@pytest.mark.parametrize(("deep", "chosen"), [(0.52, 0), (0.8, 4)])
def test_auto_takes_a_deeper_exit_only_if_its_accuracy_pays(engine, deep, chosen):
    exits = {0: Exit(1, 1, 0, 0.5, 1, 1), 4: Exit(1, 1, 0, deep, 1, 1)}
    assert fastest_exit(replace(engine.pack.head, exits=exits), depth=32) == chosen
