from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dssd.drafters import head
from dssd.drafters.head import HeadDrafter, HeadWeights, ShortList
from dssd.model.runner import Runner, chunks
from dssd.sampling import Sampler
from dssd.training.corpus import ANSWER, Text
from dssd.training.student import Batch, Student
from dssd.tree import Node


def test_drafting_computes_what_training_computes(engine):
    ids, model, pack = list(range(100, 230)), engine.model, engine.pack
    runner = Runner(model, 256, engine.exit_layer)
    for layout in chunks(ids):
        runner.read(layout)
    states = [F.rms_norm(torch.tensor(t[:130]), (60,)) for t in (runner.exits, runner.finals)]
    texts = [Text(torch.tensor(ids), torch.full((130,), ANSWER), *states)]
    student = Student(model.checkpoint, engine.exit_layer, texts, torch.device("cpu"))
    student.head, batch = pack.head, Batch(texts, student.device)

    drafter, root = HeadDrafter(HeadWeights(model, pack), runner), Node(ids[-2])
    drafter.start(ids[:20], Sampler())
    drafter.commit(ids[20:-1])  # so it has more than a chunk to catch up on
    mixed = batch.final.clone()
    mixed[-2] = student.estimate(batch, batch.final)[-2]
    logits = student.logits(student.estimate(batch, mixed), slice(None))
    fit = pack.calibration
    for node, row in (
        (root, logits[-2] * fit.sharpness),
        (root.child(ids[-1]), logits[-1] * fit.sharpness_ahead),
    ):
        drafts, expected = drafter.propose([node])[0], fit.coverage * row.softmax(0)
        assert [draft.source for draft in drafts] == ["head", "star", "star", "star"]
        found = [draft.probability for draft in drafts]
        assert found == pytest.approx(expected.topk(4).values.tolist(), rel=0.1)
        assert found == pytest.approx([float(expected[draft.token]) for draft in drafts], rel=0.1)


def test_the_short_list_keeps_the_newest_rare_tokens(engine, monkeypatch):
    monkeypatch.setattr(head, "CONTEXT_TOKENS", 3)
    pack = replace(engine.pack, frequent=torch.tensor([5, 6]))
    short_list = ShortList(engine.model, HeadWeights(engine.model, pack))
    short_list.add([5, 10, 10, 11])
    assert short_list.tokens.tolist() == [5, 6, 10, 11]
    short_list.add([12, 13])
    assert short_list.tokens.tolist() == [5, 6, 13, 11, 12]

    model = engine.model
    matrices = model.output, short_list.matrices[1]
    program = model.kernels.compile(
        lambda ops: [ops.linear(ops.embed(model.embedding), matrix) for matrix in matrices], 1
    )
    full, short = program(next(chunks([9])))
    assert short[0].tolist() == full[0, [13, 11, 12]].tolist()
