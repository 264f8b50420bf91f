"""The head while it learns: float32 weights, run through the differentiable reference kernels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dssd.kernels.layout import PREVIOUS, SLOT, Layout, in_place
from dssd.kernels.protocol import Linear
from dssd.kernels.reference import ReferenceKernels, ReferenceOps
from dssd.model.checkpoint import Checkpoint
from dssd.model.head import Head, HeadShape, estimate_final
from dssd.model.transformer import Layer, read_embedding, read_output
from dssd.training.corpus import GIVEN, Text

WIDTH = 512
FREQUENT = 8192  # tokens that the head always scores
FREQUENT_IN_TRAINING = 3072  # to which a step adds its own texts' tokens
TEACHER_TEMPERATURE = 0.6  # a draft has to be the model's first choice, so lean towards that
STATE_LOSS = 8.0  # the weight of matching the final state, beside matching the logits
DROPOUT = 0.1


class Batch:
    """Some texts, end to end."""

    def __init__(self, texts: Sequence[Text], device: torch.device) -> None:
        self.lengths = lengths = [len(text.ids) for text in texts]
        ids = torch.cat([text.ids for text in texts])
        positions = np.concatenate([np.arange(length) for length in lengths])
        sequences = np.repeat(np.arange(len(texts)), lengths)
        self.layout: Layout = in_place(ids.numpy(), positions, sequences)
        self.ids = ids.to(device)
        self.exit = torch.cat([text.exit for text in texts]).to(device).float()
        self.final = torch.cat([text.final for text in texts]).to(device).float()
        # A row is asked for the next token, so it takes that token's role.
        roles = [F.pad(text.roles[1:], (0, 1), value=GIVEN) for text in texts]
        self.roles = torch.cat(roles).to(device)
        previous = np.arange(len(ids)) + self.layout[:, PREVIOUS] - self.layout[:, SLOT]
        self.previous = torch.from_numpy(previous).to(device)


class Student:
    def __init__(
        self, checkpoint: Checkpoint, exit_layer: int, texts: Sequence[Text], device: torch.device
    ) -> None:
        self.device, self._kernels = device, ReferenceKernels(device)
        self._embedding = self._kernels.matrix(read_embedding(checkpoint))
        self._output = self._kernels.matrix(read_output(checkpoint))
        vocabulary, hidden = self._output.weight.shape
        heads = max(1, min(WIDTH, hidden) // 128) * 2
        self.shape = HeadShape(exit_layer, heads, heads // 2, head_dim=64, rope_theta=100_000.0)

        written = torch.cat([text.ids[text.roles != GIVEN] for text in texts])
        # Ties go to low ids, which in most vocabularies are the commoner tokens.
        order = written.bincount(minlength=vocabulary).argsort(descending=True, stable=True)
        self.frequent = order[:FREQUENT].to(device)
        self.head = self._new_head(Batch(texts[:: max(1, len(texts) // 64)], device))

    def _new_head(self, sample: Batch) -> Head[Linear]:
        generator = torch.Generator().manual_seed(0)
        shape, hidden = self.shape, sample.final.shape[1]
        width, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        ones = torch.ones(width, device=self.device)

        def linear(outputs: int, inputs: int, size: float, norm: Tensor | None = None) -> Linear:
            weight = torch.randn(outputs, inputs, generator=generator) * size / inputs**0.5
            return Linear(weight.to(self.device).requires_grad_(), norm=norm)

        def reader(states: Tensor) -> Linear:
            # A few dimensions of a model's states are far larger than the rest. Even them out.
            spread = F.rms_norm(states, (hidden,)).square().mean(dim=0).sqrt()
            return linear(width, hidden, 0.5, norm=1 / spread.clamp_min(1e-4))

        layer = Layer(
            qkv=linear(width + 2 * keys, width, 0.7, ones),
            out=linear(width, width, 0.1),
            gate_up=replace(linear(6 * width, width, 0.7, ones), gated=True),
            down=linear(width, 3 * width, 0.1),
        )
        self._spread = sample.final.std(dim=0).clamp_min(1e-4)
        mean = sample.final.mean(dim=0)
        writer = replace(linear(hidden, width, 0.1, ones), scale=self._spread, bias=mean)
        tokens = self._embedding.weight[sample.ids].float()
        return Head(reader(tokens), reader(sample.exit), reader(sample.final), layer, writer)

    def estimate(self, batch: Batch, finals: Tensor, dropout: float = 0) -> Tensor:
        """Each row's final state [rows, hidden], given `finals` for the rows before it."""
        ops = ReferenceOps(batch.layout, self.device)
        cache = self._kernels.cache(self.shape.attention, 1, max(batch.lengths), len(batch.lengths))
        inputs = ops.embed(self._embedding), batch.exit, finals[batch.previous]
        state: Tensor = estimate_final(
            ops, self.head, cache, *(F.dropout(x, dropout) for x in inputs)
        )
        return state

    def logits(self, states: Tensor, tokens: Tensor | slice) -> Tensor:
        """[rows, tokens], through the model's own final norm and output matrix."""
        matrix = replace(self._output, weight=self._output.weight[tokens])
        return ReferenceOps(np.empty(0, np.int32), self.device).linear(states, matrix)

    def loss(self, batch: Batch) -> Tensor:
        rows = batch.roles != GIVEN
        estimate, final = self.estimate(batch, batch.final, DROPOUT)[rows], batch.final[rows]
        tokens = torch.cat([self.frequent[:FREQUENT_IN_TRAINING], batch.ids]).unique()
        target = (self.logits(final, tokens) / TEACHER_TEMPERATURE).softmax(dim=1)
        state_error = ((estimate - final) / self._spread).square().mean()
        return F.cross_entropy(self.logits(estimate, tokens), target) + STATE_LOSS * state_error
