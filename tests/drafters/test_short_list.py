from dataclasses import replace

import numpy as np
import pytest
import torch

from dssd.drafters import short_list
from dssd.drafters.short_list import ShortList, ShortListWeights
from dssd.kernels.layout import chain
from dssd.kernels.protocol import Linear, Norm
from dssd.kernels.reference import ReferenceOps
from dssd.model.transformer import read_output
from tests.tiny import FAMILIES, save_model


def test_it_keeps_the_newest_rare_tokens(engine, monkeypatch):
    monkeypatch.setattr(short_list, "CONTEXT_TOKENS", 3)
    trained = replace(engine.pack.head, frequent=torch.tensor([5, 6]))
    listed = ShortList(engine.model, ShortListWeights(engine.model, trained))
    listed.add([5, 10, 10, 11])
    assert listed.tokens.tolist() == [5, 6, 10, 11]
    listed.add([12, 13])
    assert listed.tokens.tolist() == [5, 6, 13, 11, 12]


@pytest.mark.parametrize("family", ["llama", "gpt2", "granite"])
def test_its_logits_are_the_models_for_the_estimate(engine, load, tmp_path, family):
    model = load(save_model(tmp_path, **FAMILIES.get(family, {}))).model
    kernels, draw = model.kernels, torch.Generator().manual_seed(0)
    weight, states = (torch.randn(rows, 128, generator=draw) for rows in (model.hidden, 3))
    usual = torch.randn(model.hidden, generator=draw)
    usual[7] = 1000  # as in GPT-2, where it dwarfs all that changes
    last = Linear(weight, usual, norm=Norm(torch.rand(128, generator=draw))).quantized()
    weights = replace(engine.pack.head.weights, to_final=last)
    trained = replace(engine.pack.head, weights=weights, frequent=torch.arange(40, 0, -1))
    listed = ShortList(model, ShortListWeights(model, trained))
    listed.add([50, 3, 60])

    layout = chain([0] * 3, 0)
    exact = ReferenceOps(layout, torch.device("cpu"))
    estimates = exact.linear(states, last)
    wanted = exact.linear(estimates, read_output(model.checkpoint)).numpy()[:, listed.tokens]
    tables = states.numpy(), estimates.numpy()
    score = kernels.compile(lambda ops: listed.score(ops, *map(ops.load, tables)), 3)
    found = listed.logits(*score(layout))[:, : len(listed.tokens)]
    assert found == pytest.approx(wanted, abs=0.05 * float(np.std(wanted, axis=0).mean()))
