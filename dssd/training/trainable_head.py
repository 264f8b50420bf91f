"""The head while it learns: float32 weights, run through the differentiable reference kernels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dssd.kernels.layout import PATH, POSITION, PREFIX, SLOT, Layout, in_place
from dssd.kernels.protocol import Linear, Norm
from dssd.kernels.reference import ReferenceKernels, ReferenceOps
from dssd.model.checkpoint import Checkpoint
from dssd.model.head import Head, HeadShape, estimate_final
from dssd.model.transformer import Layer, read_embedding, read_output
from dssd.pack.phrases import Phrase
from dssd.training.corpus import Text
from dssd.training.corpus_sampler import ANSWER, GIVEN

WIDTH = 512
FREQUENT = 8192  # tokens that the head always scores
FREQUENT_IN_TRAINING = 2560  # to which a step adds its own texts' tokens
TEACHER_TEMPERATURE = 0.6  # a draft has to be the model's first choice, so lean towards that
STATE_LOSS = 8.0  # the weight of matching the final state, beside matching the logits
AHEAD_WEIGHT = 0.6  # of the loss at each further depth of drafting
DROPOUT = 0.1
EXIT_LAYERS = (2, 4, 8)  # beside layer 0


def head_layers(depth: int) -> tuple[list[int], list[int]]:
    """For a model of this depth: the layers that a head may exit at, and the middle ones."""
    exits = {min(layer, depth // 2) for layer in EXIT_LAYERS}
    return sorted(exits - {0}), sorted({depth * quarter // 4 for quarter in (1, 2, 3)} - {0})


class Batch:
    """Some texts, end to end, with their states at one exit layer."""

    def __init__(self, texts: Sequence[Text], exit_layer: int, device: torch.device) -> None:
        self.lengths = lengths = [len(text.ids) for text in texts]
        ids = torch.cat([text.ids for text in texts])
        positions = np.concatenate([np.arange(length) for length in lengths])
        sequences = np.repeat(np.arange(len(texts)), lengths)
        self._layout = in_place(ids.numpy(), positions, sequences)
        self.ids = ids.to(device)
        self._texts, self._device = texts, device
        self.exits = self.states({exit_layer} - {0})
        self.final = torch.cat([text.final for text in texts]).to(device).float()
        # A row is asked for the next token, so it takes that token's role.
        roles = [F.pad(text.roles[1:], (0, 1), value=GIVEN) for text in texts]
        self.roles = torch.cat(roles).to(device)
        self.previous = torch.from_numpy(np.arange(len(ids)) - (positions > 0)).to(device)

    def states(self, layers: Iterable[int]) -> dict[int, Tensor]:
        """At those of these layers that the texts have. A kept corpus may have fewer."""
        return {
            layer: torch.cat([text.exits[layer] for text in self._texts]).to(self._device).float()
            for layer in layers
            if all(layer in text.exits for text in self._texts)
        }

    def rows(self, depth: int) -> Tensor:
        """Which rows are run at this depth of drafting: all, or those far enough into an answer."""
        rows = torch.ones_like(self.ids, dtype=torch.bool)
        for _ in range(depth):
            rows = rows[self.previous] & (self.roles == ANSWER)
        return rows

    def layout(self, depth: int) -> Layout:
        """Each row as the end of a draft `depth` tokens long. Each depth has slots of its own."""
        layout = self._layout[self.rows(depth).cpu().numpy()]
        if depth:
            layout[:, PREFIX] -= depth
            for step in range(depth):
                layout[:, PATH + step] = layout[:, PREFIX] + step + (step + 1) * max(self.lengths)
            layout[:, SLOT] = layout[:, POSITION] + depth * max(self.lengths)
        return layout


class TrainableHead:
    def __init__(
        self,
        checkpoint: Checkpoint,
        texts: Sequence[Text],
        device: torch.device,
        earlier: Sequence[Phrase] = (),
    ) -> None:
        self.device, self._kernels = device, ReferenceKernels(device)
        self.embedding = self._kernels.matrix(read_embedding(checkpoint))
        self._output = self._kernels.matrix(read_output(checkpoint))
        vocabulary, hidden = self._output.weight.shape
        heads = max(1, min(WIDTH, hidden) // 128) * 2
        self.shape = HeadShape(heads, heads // 2, head_dim=64, rope_theta=100_000.0)

        phrases = *earlier, *(text.phrase for text in texts)
        written = np.concatenate([ids[roles != GIVEN].astype(np.int64) for ids, roles in phrases])
        counts = torch.from_numpy(np.bincount(written, minlength=vocabulary)[:vocabulary])
        # Ties go to low ids, which in most vocabularies are the commoner tokens.
        order = counts.argsort(descending=True, stable=True)
        self.frequent = order[:FREQUENT].to(device)
        self.head = self._new_head(texts[-64:], checkpoint.config.num_hidden_layers)

    def _new_head(self, texts: Sequence[Text], depth: int) -> Head[Linear]:
        generator, sample = torch.Generator().manual_seed(0), Batch(texts, 0, self.device)
        shape, hidden = self.shape, sample.final.shape[1]
        width, keys = shape.width, shape.kv_heads * shape.head_dim
        ones = Norm(torch.ones(width, device=self.device))

        def linear(outputs: int, inputs: int, size: float, norm: Norm | None = None) -> Linear:
            weight = torch.randn(outputs, inputs, generator=generator) * size / inputs**0.5
            return Linear(weight.to(self.device).requires_grad_(), norm=norm)

        def reader(states: Tensor, size: float = 0.5) -> Linear:
            # A few dimensions of a model's states are far larger than the rest. Even them out.
            spread = F.rms_norm(states, (hidden,)).square().mean(dim=0).sqrt()
            return linear(width, hidden, size, Norm(1 / spread.clamp_min(1e-4)))

        layer = Layer(
            qkv=linear(width + 2 * keys, width, 0.7, ones),
            out=linear(width, width, 0.1),
            gate_up=replace(linear(6 * width, width, 0.7, ones), activation="silu", gated=True),
            down=linear(width, 3 * width, 0.1),
        )
        self._spread = sample.final.std(dim=0).clamp_min(1e-4)
        mean = sample.final.mean(dim=0)
        writer = replace(linear(hidden, width, 0.1, ones), scale=self._spread, bias=mean)
        tokens = self.embedding.weight[sample.ids].float()
        exits, middle = (
            {at: reader(states, 0.05) for at, states in sample.states(layers).items()}
            for layers in head_layers(depth)
        )
        return Head(reader(tokens), exits, reader(sample.final), layer, writer, middle)

    def estimates(self, batch: Batch, depths: int, dropout: float = 0) -> Iterator[Tensor]:
        """Final states [rows, hidden] as drafting estimates them: after a verified token, then
        after one drafted token, and so on. Only `batch.rows(depth)` are filled in.
        """
        slots, finals = depths * max(batch.lengths), batch.final
        cache = self._kernels.cache(self.shape.attention, 1, slots, len(batch.lengths))
        for depth in range(depths):
            if not (rows := batch.rows(depth)).any():
                return
            ops = ReferenceOps(batch.layout(depth), self.device)
            token, previous = ops.embed(self.embedding), finals[batch.previous[rows]]
            exits = {at: F.dropout(state[rows], dropout) for at, state in batch.exits.items()}
            token, previous = F.dropout(token, dropout), F.dropout(previous, dropout)
            verified = batch.states(() if depth else self.head.from_middle)
            middle = {at: F.dropout(each[batch.previous], dropout) for at, each in verified.items()}
            estimate, _ = estimate_final(ops, self.head, cache, token, exits, previous, middle)
            yield (finals := torch.zeros_like(finals).index_put((rows,), estimate))
            # The backward pass needs the cache as this depth saw it.
            cache = replace(cache, keys=cache.keys.clone(), values=cache.values.clone())

    def logits(self, states: Tensor, tokens: Tensor | slice) -> Tensor:
        """[rows, tokens], through the model's own final norm and output matrix."""
        matrix = replace(self._output, weight=self._output.weight[tokens])
        return ReferenceOps(np.empty(0, np.int32), self.device).linear(states, matrix)

    def loss(self, batch: Batch, depths: int) -> Tensor:
        written = batch.roles != GIVEN
        tokens = torch.cat([self.frequent[:FREQUENT_IN_TRAINING], batch.ids]).unique()
        target = (self.logits(batch.final[written], tokens) / TEACHER_TEMPERATURE).softmax(dim=1)
        total = torch.zeros((), device=self.device)
        for depth, estimates in enumerate(self.estimates(batch, depths, DROPOUT)):
            rows = batch.rows(depth) & written
            estimate, wanted = estimates[rows], target[rows[written]]
            errors = ((estimate - batch.final[rows]) / self._spread).square().mean(dim=1)
            surprise = F.cross_entropy(self.logits(estimate, tokens), wanted, reduction="sum")
            total = total + AHEAD_WEIGHT**depth * (surprise + STATE_LOSS * errors.sum())
        return total / max(1, len(target))
