"""The decoder: its weights on a device, and its forward pass in terms of `Ops`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F

from dssd.kernels.blocks import Blocks, Stacked, join_blocks
from dssd.kernels.layout import POSITION
from dssd.kernels.protocol import (
    Activations,
    Attention,
    Cache,
    Kernels,
    Linear,
    Matrix,
    Norm,
    Ops,
    Table,
    Weight,
)
from dssd.model.architecture import ACTIVATIONS
from dssd.model.checkpoint import Checkpoint
from dssd.model.family import Family
from dssd.progress import Progress, silent

SPARE_POSITIONS = 128  # past a table of learned ones, where a draft model's last tree may reach


@dataclass(frozen=True)
class Layer[T]:
    qkv: T
    out: T
    gate_up: T
    down: T
    parallel: bool = False  # the MLP reads the layer's input, and not attention's result

    def map[U](self, convert: Callable[[T], U]) -> "Layer[U]":
        qkv, out, gate_up, down = map(convert, self.parts().values())
        return Layer(qkv, out, gate_up, down, self.parallel)

    def parts(self) -> dict[str, T]:
        return {"qkv": self.qkv, "out": self.out, "gate_up": self.gate_up, "down": self.down}


def run_layer(ops: Ops, x: Activations, layer: Layer[Matrix], cache: Cache, at: int) -> Activations:
    """x: [rows, hidden]. `at` is the layer's place in the cache."""
    mixed = ops.linear(ops.attend(ops.linear(x, layer.qkv), cache, at), layer.out, residual=x)
    inner = ops.linear(x if layer.parallel else mixed, layer.gate_up)
    return ops.linear(inner, layer.down, residual=mixed)


def _concatenate(parts: Sequence[Weight]) -> Weight:
    """In NumPy's memory: glibc often fails to reuse PyTorch's aligned blocks, so a temporary for
    each layer would add up to most of a second copy of the model.
    """
    formats = {part.format if isinstance(part, Blocks) else None for part in parts}
    if formats != {None}:
        return join_blocks(parts) if len(formats) == 1 else Stacked(tuple(parts))
    dtype = reduce(torch.promote_types, (part.dtype for part in parts))
    raw = np.concatenate([part.to(dtype).view(torch.uint8).numpy() for part in parts])
    return torch.from_numpy(raw).view(dtype)


class _Reader:
    """A checkpoint's tensors by their parts, in one layer or outside the layers."""

    def __init__(self, checkpoint: Checkpoint, layer: int | None = None) -> None:
        assert checkpoint.family
        self.family: Family = checkpoint.family
        self._weights, self._layer = checkpoint.weights, layer

    def tensor(self, part: str, *shape: int, kind: str = "weight") -> Weight:
        return self._weights.tensor(self.family.name(part, self._layer, kind), *shape)

    def norm(self, part: str, width: int) -> Norm | None:
        family = self.family
        if part not in family.names:
            return None
        bias = self.tensor(part, width, kind="bias") if family.has_bias(part) else None
        return Norm(self.tensor(part, width), family.eps, bias, centred=family.layer_norm)

    def linear(self, inputs: int, fused: str, **outputs: int) -> Linear:
        """These parts, one under another. A family may have saved them so, as `fused`."""
        parts = {fused: sum(outputs.values())} if fused in self.family.names else outputs

        def stack(kind: str, *rest: int) -> Weight:
            return _concatenate([self.tensor(p, n, *rest, kind=kind) for p, n in parts.items()])

        biased = self.family.has_bias(next(iter(parts)))
        return Linear(stack("weight", inputs), stack("bias") if biased else None)


def read_layer(checkpoint: Checkpoint, index: int) -> Layer[Linear]:
    read, shape, hidden = (
        _Reader(checkpoint, index),
        checkpoint.attention,
        checkpoint.config.hidden_size,
    )
    family, queries, keys = (
        read.family,
        shape.heads * shape.head_dim,
        shape.kv_heads * shape.head_dim,
    )
    gate = {"gate": family.mlp} if family.gated else {}

    def result(part: str, inputs: int, norm: str) -> Linear:
        linear = read.linear(inputs, part, **{part: hidden})
        if (scale := family.residual_scale) != 1:
            bias = None if linear.bias is None else linear.bias.float() * scale
            linear = replace(linear, scale=torch.full((hidden,), float(scale)), bias=bias)
        return replace(linear, result_norm=read.norm(norm, hidden))

    return Layer(
        qkv=replace(
            read.linear(hidden, "qkv", q=queries, k=keys, v=keys),
            norm=read.norm("attention_norm", hidden),
        ),
        out=result("out", queries, "attention_result_norm"),
        gate_up=replace(
            read.linear(hidden, "gate_up", **gate, up=family.mlp),
            norm=read.norm("mlp_norm", hidden),
            activation=ACTIVATIONS[family.activation],
            gated=family.gated,
        ),
        down=result("down", family.mlp, "mlp_result_norm"),
        parallel=family.parallel,
    )


def read_head_norms(checkpoint: Checkpoint) -> Attention:
    """The checkpoint's attention, with the weights that its family may have there."""
    family, shape = _Reader(checkpoint).family, checkpoint.attention
    if "q_norm" not in family.names:
        return shape
    norms = [
        _Reader(checkpoint, layer).tensor(part, shape.head_dim)
        for layer in range(checkpoint.config.num_hidden_layers)
        for part in ("q_norm", "k_norm")
    ]
    return replace(shape, norms=torch.stack(norms).float().unflatten(0, (-1, 2)), eps=family.eps)


def read_embedding(checkpoint: Checkpoint) -> Linear:
    shape = checkpoint.config.vocab_size, checkpoint.config.hidden_size
    return Linear(_Reader(checkpoint).tensor("embedding", *shape), looked_up=True)


def read_positions(checkpoint: Checkpoint) -> Linear:
    shape = checkpoint.config.max_position_embeddings, checkpoint.config.hidden_size
    table = _Reader(checkpoint).tensor("positions", *shape).float()
    return Linear(F.pad(table, (0, 0, 0, SPARE_POSITIONS)), looked_up=True)


def read_output(checkpoint: Checkpoint) -> Linear:
    """The final norm, which takes in any scale of the logits, and the output matrix."""
    config, read = checkpoint.config, _Reader(checkpoint)
    part = "embedding" if checkpoint.weights.tied else "output"
    norm = read.norm("final_norm", config.hidden_size)
    return Linear(
        read.tensor(part, config.vocab_size, config.hidden_size),
        norm=norm and norm.map(lambda each: each.float() * read.family.logit_scale),
        looked_up=True,
    )


class Model:
    """A checkpoint's weights, held by some kernels. It has no state: caches are the caller's.

    A model that only drafts is `quantized` to int8, which halves the cost of its passes.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        progress: Progress = silent,
        quantized: bool = False,
    ) -> None:
        self.checkpoint, self.kernels = checkpoint, kernels
        self.attention = read_head_norms(checkpoint)
        self.hidden: int = checkpoint.config.hidden_size
        self.vocab: int = checkpoint.config.vocab_size
        self.depth: int = checkpoint.config.num_hidden_layers

        def matrix(linear: Linear) -> Matrix:
            return kernels.matrix(linear.quantized() if quantized else linear)

        self.output = matrix(read_output(checkpoint))
        tied = checkpoint.weights.tied and not quantized
        self.embedding = self.output if tied else kernels.matrix(read_embedding(checkpoint))
        family = _Reader(checkpoint).family
        self._embedding_scale, self._positions = family.embedding_scale, None
        if "positions" in family.names:
            self._positions = kernels.matrix(read_positions(checkpoint))
        self.layers: list[Layer[Matrix]] = []
        for index in range(self.depth):
            self.layers.append(read_layer(checkpoint, index).map(matrix))
            progress("Reading the weights", (index + 1) / self.depth)

        self.bytes_per_slot = self.depth * self.attention.bytes_per_slot

    def cache(self, slots: int, sequences: int = 1) -> Cache:
        return self.kernels.cache(self.attention, self.depth, slots, sequences)

    def forward(
        self, ops: Ops, cache: Cache, taps: Sequence[int], layers: Sequence[Layer[Matrix]] = ()
    ) -> list[Activations]:
        """The states [rows, hidden] after each number of layers in `taps`. It runs no further.
        `layers` may stand in for its own."""
        states = [ops.embed(self.embedding, scale=self._embedding_scale)]
        if self._positions:
            states = [ops.embed(self._positions, POSITION, residual=states[0])]
        for index, layer in enumerate((layers or self.layers)[: max(taps)]):
            states.append(run_layer(ops, states[-1], layer, cache, index))
        return [states[tap] for tap in taps]

    def run(
        self, ops: Ops, cache: Cache, tables: Mapping[int, Table], score: bool = True
    ) -> list[Activations]:
        """A whole pass, which stores states in the tables, by layer. It may give the logits."""
        *states, final = self.forward(ops, cache, [*tables, self.depth])
        for table, state in zip(tables.values(), states, strict=True):
            ops.store(table, state)
        return [ops.linear(final, self.output)] if score else []
