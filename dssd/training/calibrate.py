"""Scores a head on held-out answers, and fits the probabilities that the planner relies on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dssd.drafters.short_list import rarity
from dssd.pack.stored import Exit
from dssd.training.corpus import Text
from dssd.training.corpus_sampler import ANSWER
from dssd.training.trainable_head import Batch, TrainableHead

# The fit looks at the right token, at the head's best others, and at a sample that stands for the
# rest. Without that, a weak head would seem to favour wrong tokens.
RIVALS, SAMPLE = 48, 64


@dataclass(frozen=True)
class _Rows:
    logits: Tensor  # [rows, 1 + RIVALS + SAMPLE], the right token's first
    familiar: Tensor
    counts: Tensor  # the logarithm of how many tokens each stands for
    asked: int  # also counts the rows whose right token the head does not score


def calibrate(trainable: TrainableHead, texts: Sequence[Text]) -> tuple[float, dict[int, Exit]]:
    """The short list's coverage, and each exit's fit. The head is right when it names the token
    that the model would pick greedily.
    """
    picks = [_greedy_picks(trainable, text) for text in texts]
    exits, coverage = {}, 1.0
    for layer in (0, *trainable.head.from_exits):
        found = [_score(trainable, *each, layer) for each in zip(texts, picks, strict=True)]
        first, ahead = (_join([rows[depth] for rows in found if rows[depth:]]) for depth in (0, 1))
        (sharpness, sharpness_ahead), familiarity = _fit(first, ahead)
        ranks = _ranks(first, sharpness, familiarity), _ranks(ahead, sharpness_ahead, familiarity)
        accuracy = [
            round(int(hits.sum()) / max(rows.asked, 1), 4)
            for hits, rows in ((ranks[0] < 1, first), (ranks[0] < 4, first), (ranks[1] < 1, ahead))
        ]
        exits[layer] = Exit(sharpness, sharpness_ahead, familiarity, *accuracy)
        coverage = round(len(first.logits) / first.asked, 4) if first.asked else 1.0
    return coverage, exits


@torch.no_grad()
def _greedy_picks(trainable: TrainableHead, text: Text) -> Tensor:
    batch = Batch([text], 0, trainable.device)
    picks, rows = torch.full_like(batch.ids, -1), batch.roles == ANSWER
    picks[rows] = trainable.logits(batch.final[rows], slice(None)).argmax(dim=1)
    return picks


@torch.no_grad()
def _score(trainable: TrainableHead, text: Text, picks: Tensor, layer: int) -> list[_Rows]:
    batch, frequent = Batch([text], layer, trainable.device), trainable.frequent
    tokens = torch.cat([frequent, batch.ids[~torch.isin(batch.ids, frequent)].unique()])
    rarities = torch.from_numpy(rarity(np.arange(len(tokens)), len(frequent))).to(trainable.device)
    come = (batch.ids[:, None] == tokens).cumsum(dim=0) > 0  # the text's tokens so far
    allowed = come.clone()
    allowed[:, : len(frequent)] = True
    right, scored = (picks[:, None] == tokens) & allowed, []
    for depth, estimates in enumerate(trainable.estimates(batch, 2)):
        asked = batch.rows(depth) & (batch.roles == ANSWER)
        rows = asked & right.any(dim=1)
        logits = trainable.logits(estimates[rows], tokens).masked_fill(~allowed[rows], -1e4)
        familiar = come[rows] * rarities
        best = (logits + 2 * familiar + 1e4 * right[rows]).topk(min(1 + RIVALS, len(frequent)))
        sample = torch.linspace(0, len(tokens) - 1, SAMPLE, device=trainable.device).long()
        columns = torch.cat([best.indices, sample.expand(len(logits), -1)], dim=1)
        counts = torch.full_like(logits, math.log(len(tokens) / SAMPLE))
        counts = counts.scatter_(1, best.indices, -1e4).gather(1, columns)
        counts[:, :-SAMPLE] = 0
        logits, familiar = (each.gather(1, columns).cpu() for each in (logits, familiar))
        scored.append(_Rows(logits, familiar, counts.cpu(), int(asked.sum())))
    return scored


def _join(parts: Sequence[_Rows]) -> _Rows:
    if not parts:
        return _Rows(torch.zeros(0, 1), torch.zeros(0, 1), torch.zeros(0, 1), 0)
    logits, familiar = torch.cat([p.logits for p in parts]), torch.cat([p.familiar for p in parts])
    counts = torch.cat([part.counts for part in parts])
    return _Rows(logits, familiar, counts, sum(part.asked for part in parts))


@torch.enable_grad()
def _fit(*depths: _Rows) -> tuple[list[float], float]:
    """A sharpness for each depth, and the familiarity."""
    usual = torch.tensor([1.0] * len(depths) + [0.0])
    fitted = usual.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([fitted], line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = (fitted - usual).square().sum()  # which decides, where rows are few
        for sharpness, rows in zip(fitted, depths, strict=False):
            scores = sharpness * rows.logits + fitted[-1] * rows.familiar + rows.counts
            total = total - F.log_softmax(scores, dim=1)[:, 0].sum()
        total.backward()
        return total

    optimizer.step(loss)
    *sharpness, familiarity = (round(value, 3) for value in fitted.tolist())
    return sharpness, familiarity


def _ranks(rows: _Rows, sharpness: float, familiarity: float) -> Tensor:
    scores = sharpness * rows.logits + familiarity * rows.familiar
    return (scores[:, :-SAMPLE] > scores[:, :1]).sum(dim=1)
