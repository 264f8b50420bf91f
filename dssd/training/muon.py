"""The Muon optimiser: momentum whose singular values are all set to about one.

`torch.optim.Muon` works in bfloat16, which on a CPU without bfloat16 arithmetic takes several
times as long as the rest of a training step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

MOMENTUM = 0.9


def _orthogonalize(update: Tensor) -> Tensor:
    if len(update) > update.shape[1]:
        return _orthogonalize(update.T).T
    update = update / update.norm().clamp_min(1e-20)
    squares, basis = torch.linalg.eigh(update @ update.T)
    whiten: Tensor = basis * (squares.clamp_min(0) + 4e-6).rsqrt() @ basis.T
    return whiten @ update


class Muon:
    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self._momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a resumed run must fill in."""
        momenta = {f"{name}.momentum": momentum for name, momentum in self._momenta.items()}
        return {name: weight.detach() for name, weight in self._weights.items()} | momenta

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for name, weight in self._weights.items():
            gradient, weight.grad = weight.grad, None
            if gradient is None:  # the reader of an exit that this step did not use
                continue
            momentum = self._momenta[name].lerp_(gradient, 1 - MOMENTUM)
            update = _orthogonalize(gradient.lerp_(momentum, MOMENTUM))
            weight.mul_(1 - rate * self._decay)
            weight.sub_(update, alpha=rate * 0.2 * max(weight.shape) ** 0.5)  # AdamW's usual size
