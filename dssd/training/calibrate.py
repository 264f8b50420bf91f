"""Scores a head on held-out answers, and fits the probabilities that the planner relies on."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from dssd.pack import Calibration
from dssd.training.corpus import ANSWER, Text
from dssd.training.student import Batch, Student

SHARPNESS = [round(0.4 + 0.05 * step, 2) for step in range(33)]


@torch.no_grad()
def calibrate(student: Student, texts: Sequence[Text]) -> tuple[Calibration, dict[str, float]]:
    """The head is right when it names the token that the model would pick greedily."""
    tokens = listed = 0
    hits = torch.zeros(2, 4)  # after a verified or a drafted token, by rank
    losses = torch.zeros(2, len(SHARPNESS))
    for text in texts:
        batch = Batch([text], student.device)
        rows = batch.roles == ANSWER
        short_list = torch.cat([student.frequent, batch.ids]).unique()
        # Of the text's own tokens, a row may use only those that have come by then.
        come = (batch.ids[:, None] == short_list).cumsum(dim=0)[rows] > 0
        allowed = come | torch.isin(short_list, student.frequent)
        picks = student.logits(batch.final[rows], slice(None)).argmax(dim=1)
        right = (picks[:, None] == short_list) & allowed
        known = right.any(dim=1)
        tokens, listed = tokens + len(picks), listed + int(known.sum())

        finals = batch.final
        for depth in range(2):
            finals = student.estimate(batch, finals)
            logits = student.logits(finals[rows], short_list).masked_fill(~allowed, -1e9)[known]
            answer = right[known].int().argmax(dim=1)
            rank = (logits > logits.gather(1, answer[:, None])).sum(dim=1)
            hits[depth] += rank.bincount(minlength=4)[:4].cpu()
            for index, sharpness in enumerate(SHARPNESS):
                loss = F.cross_entropy(logits * sharpness, answer, reduction="sum")
                losses[depth, index] += float(loss)

    def share(count: float | torch.Tensor) -> float:
        return round(float(count) / max(tokens, 1), 4)

    first, ahead = (SHARPNESS[index] for index in losses.argmin(dim=1).tolist())
    accuracy = {
        "tokens": tokens,
        "top_1": share(hits[0, 0]),
        "top_4": share(hits[0].sum()),
        "top_1_ahead": share(hits[1, 0]),
    }
    return Calibration(share(listed) if tokens else 1.0, first, ahead), accuracy
