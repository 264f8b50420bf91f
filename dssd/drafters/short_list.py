"""The tokens that the head scores: the frequent ones, and the text's newest rare ones.

The whole vocabulary would cost more than all else in drafting.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from dssd.kernels.protocol import Activations, Floats, Linear, Ops
from dssd.model.transformer import Model, read_output
from dssd.pack.stored import TrainedHead

CONTEXT_TOKENS = 512  # the most rare tokens


def rarity(rows: NDArray[np.int64], frequent: int) -> Floats:
    """From 0 for the short list's first row to 1 for those past its frequent tokens."""
    shares: Floats = (np.log1p(np.minimum(rows, frequent)) / np.log1p(frequent)).astype(np.float32)
    return shares**2


class ShortListWeights:
    """The head's last matrix widens its state to an estimate, which the model's norm and output
    matrix turn into logits. But for the norm's division, that is all linear. So the frequent tokens
    have one matrix for the three, which is only as wide as the head."""

    def __init__(self, model: Model, trained: TrainedHead) -> None:
        output, last = read_output(model.checkpoint), trained.weights.to_final
        assert output.norm
        self.norm, self.tokens = output.norm, trained.frequent.tolist()
        rows = output.weight[trained.frequent].float()
        weight = last.weight.float() if last.scale is None else last.weight * last.scale[:, None]
        bias = weight.new_zeros(len(weight)) if last.bias is None else last.bias
        widening = torch.column_stack([weight, bias]).cpu()
        if self.norm.centred:
            widening -= widening.mean(dim=0)
        product = rows @ (self.norm.weight[:, None] * widening)
        whole = Linear(product[:, :-1].contiguous(), product[:, -1].clone(), norm=last.norm)
        self.frequent = model.kernels.matrix(whole.quantized())
        self.offsets = 0.0 if self.norm.bias is None else (rows @ self.norm.bias).numpy()
        # Of the output matrix's own type, so that its rows can be copied in as they are.
        self.blank = replace(output, weight=output.weight[[0] * CONTEXT_TOKENS])


class ShortList:
    def __init__(self, model: Model, weights: ShortListWeights) -> None:
        self._model, self._weights, frequent = model, weights, weights.tokens
        self._frequent = {token: row for row, token in enumerate(frequent)}
        self._tokens = np.array(frequent + [0] * CONTEXT_TOKENS)
        self._rarity = rarity(np.arange(len(self._tokens)), len(frequent))
        self._rare_rows = model.kernels.matrix(weights.blank)
        self.clear()

    def clear(self) -> None:
        self._rare, self._added = set[int](), 0
        self.familiar = self._rarity.copy()  # each row's rarity if the text has its token, else 0
        self.familiar[: len(self._frequent)] = 0

    def add(self, ids: Sequence[int]) -> None:
        rare = []
        for token in dict.fromkeys(ids):
            if (row := self._frequent.get(token)) is not None:
                self.familiar[row] = self._rarity[row]
            elif token not in self._rare:
                rare.append(token)
        rare, rows = rare[-CONTEXT_TOKENS:], []
        for token in rare:
            rows.append(row := self._added % CONTEXT_TOKENS)
            if self._added >= CONTEXT_TOKENS:
                self._rare.remove(int(self._tokens[row - CONTEXT_TOKENS]))
            self._tokens[row - CONTEXT_TOKENS] = token
            self._rare.add(token)
            self._added += 1
        if rare:
            self._model.kernels.copy_rows(self._rare_rows, rows, self._model.output, rare)

    @property
    def tokens(self) -> NDArray[np.int64]:
        """The ids of the matrices' rows, as far as they are in use."""
        return self._tokens[: len(self._frequent) + len(self._rare)]

    def score(self, ops: Ops, state: Activations, estimate: Activations) -> list[Activations]:
        """The device's part of `logits`, from the head's own state and its estimate."""
        frequent = ops.linear(state, self._weights.frequent)
        return [frequent, ops.linear(estimate, self._rare_rows), estimate]

    def logits(self, frequent: Floats, rare: Floats, estimate: Floats) -> Floats:
        """[rows, every row of both matrices]."""
        norm = self._weights.norm
        if norm.centred:
            estimate = estimate - estimate.mean(axis=1, keepdims=True)
        sizes = np.sqrt(np.vecdot(estimate, estimate) / estimate.shape[1] + norm.eps)
        return np.concatenate([frequent / sizes[:, None] + self._weights.offsets, rare], axis=1)
