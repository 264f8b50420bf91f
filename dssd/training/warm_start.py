"""Starts a head from another pack's, even one for a model of another size.

Models with one tokenizer hold much the same facts in their states, up to a linear map. So the other
model reads some of this one's text, and regression between their states refits the head's ends.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dssd.kernels.protocol import Linear
from dssd.kernels.reference import normalise
from dssd.model.head import Head
from dssd.model.runner import Runner, chunks
from dssd.model.transformer import Model, read_embedding
from dssd.progress import Progress
from dssd.training.corpus import Text
from dssd.training.trainable_head import TrainableHead

PAIRED_TOKENS = 24_000
RIDGE = 0.02  # beside inputs of unit size


def _weight(linear: Linear) -> Tensor:
    weight = linear.weight.float()
    return weight if linear.scale is None else weight * linear.scale.to(weight.device)[:, None]


def _inputs(linear: Linear, states: Tensor) -> Tensor:
    return normalise(states.float(), linear.norm and linear.norm.map(Tensor.cpu))


def _regress(x: Tensor, y: Tensor) -> Tensor:
    """The matrix [outputs, inputs] that takes x [rows, inputs] nearest to y [rows, outputs]."""
    squares = x.T @ x / len(x)
    squares.diagonal().add_(RIDGE * squares.diagonal().mean())
    solved: Tensor = torch.linalg.solve(squares, x.T @ y / len(x))
    return solved.T


@torch.no_grad()
def copy_head(trainable: TrainableHead, head: Head[Linear]) -> None:
    """Copy a head of the trainable's shapes. Readers of layers that it lacks stay as they are."""
    given = head.parts()

    def take(name: str) -> Linear:
        own, other = trainable.head.parts()[name], given.get(name)
        if other is None:
            return own
        weight = _weight(other).to(trainable.device)
        own.weight.copy_(weight if own.scale is None else weight / own.scale[:, None])
        moved = other.map(lambda part: part.to(trainable.device))
        return replace(own, norm=moved.norm, bias=moved.bias)

    trainable.head = Head.from_parts(take, trainable.head.from_exits, trainable.head.from_middle)


@torch.no_grad()
def translate(
    head: Head[Linear],
    model: Model,
    trainable: TrainableHead,
    texts: Sequence[Text],
    progress: Progress,
) -> Head[Linear]:
    """The head of `model`, reading and writing the states of the trainable's model."""
    texts = [text for text in texts if set(text.exits) >= set(trainable.head.layers_read)]
    sizes = np.cumsum([len(text.ids) for text in texts])
    texts = texts[: int(np.searchsorted(sizes, PAIRED_TOKENS)) + 1]
    own = trainable.head
    runner = Runner(model, max(len(text.ids) for text in texts), head.layers_read)
    tables = [*runner.exits.values(), runner.finals]
    fetch = model.kernels.compile(lambda ops: [ops.load(table) for table in tables], runner.slots)
    read = []
    for number, text in enumerate(texts):
        progress("Adapting the other model's head", number / len(texts))
        for layout in chunks(text.ids.clamp_max(model.vocab - 1).tolist()):
            runner.read(layout)
            read.append(torch.from_numpy(np.stack(fetch(layout))))
    *tapped, finals = F.rms_norm(torch.cat(read, dim=1), (model.hidden,))
    by_layer = dict(zip(runner.exits, tapped, strict=True))

    def reader(own: Linear, states: Tensor, other: Linear, theirs: Tensor) -> Linear:
        wanted = F.linear(_inputs(other, theirs), _weight(other))
        return replace(own, weight=_regress(_inputs(own, states), wanted))

    def readers(ours: Mapping[int, Linear], others: Mapping[int, Linear]) -> dict[int, Linear]:
        """Layers pair up in their order, since the two models may differ in depth."""
        return {
            at: reader(ours[at], torch.cat([t.exits[at] for t in texts]), others[to], by_layer[to])
            for at, to in zip(ours, others, strict=False)
        }

    final = torch.cat([text.final for text in texts]).float()
    tokens = torch.cat([torch.arange(model.vocab)[::2], *(text.ids for text in texts)])
    embeddings = (
        trainable.embedding.weight.cpu(),
        read_embedding(model.checkpoint).expanded().weight,
    )
    embedded = [matrix[tokens.clamp_max(len(matrix) - 1)] for matrix in embeddings]
    mean, spread = finals.mean(dim=0), finals.std(dim=0).clamp_min(1e-4)
    across = _regress((finals - mean) / spread, final - final.mean(dim=0)) / spread
    assert head.to_final.bias is not None
    bias = final.mean(dim=0) + across @ (head.to_final.bias - mean)
    progress("Adapting the other model's head", 1)
    return Head(
        reader(own.from_token, embedded[0], head.from_token, embedded[1]),
        readers(own.from_exits, head.from_exits),
        reader(own.from_previous, final, head.from_previous, finals),
        head.layer,
        replace(head.to_final, weight=across @ _weight(head.to_final), scale=None, bias=bias),
        readers(own.from_middle, head.from_middle),
    )
