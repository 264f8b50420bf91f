"""The decoder: its weights on a device, and its forward pass in terms of `Ops`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch

from dssd.kernels.blocks import Blocks, Stacked, join_blocks
from dssd.kernels.protocol import (
    Activations,
    Attention,
    Cache,
    Kernels,
    Linear,
    Matrix,
    Ops,
    Weight,
)
from dssd.model.architecture import has_bias, has_head_norms
from dssd.model.checkpoint import Checkpoint
from dssd.progress import Progress, silent


@dataclass(frozen=True)
class Layer[T]:
    qkv: T
    out: T
    gate_up: T
    down: T

    def map[U](self, convert: Callable[[T], U]) -> "Layer[U]":
        return Layer(*map(convert, (self.qkv, self.out, self.gate_up, self.down)))


def run_layer(ops: Ops, x: Activations, layer: Layer[Matrix], cache: Cache, at: int) -> Activations:
    """x: [rows, hidden]. `at` is the layer's place in the cache."""
    x = ops.linear(ops.attend(ops.linear(x, layer.qkv), cache, at), layer.out, residual=x)
    return ops.linear(ops.linear(x, layer.gate_up), layer.down, residual=x)


def forward(
    ops: Ops, embedding: Matrix, layers: Sequence[Layer[Matrix]], cache: Cache, taps: Sequence[int]
) -> list[Activations]:
    """The states [rows, hidden] after each number of layers in `taps`. It runs no further."""
    states = [ops.embed(embedding)]
    for index, layer in enumerate(layers[: max(taps)]):
        states.append(run_layer(ops, states[-1], layer, cache, index))
    return [states[tap] for tap in taps]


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


def read_layer(checkpoint: Checkpoint, index: int) -> Layer[Linear]:
    config, shape, layer = checkpoint.config, checkpoint.attention, f"model.layers.{index}"
    hidden, mlp = config.hidden_size, config.intermediate_size
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def join(block: str, inputs: int, outputs: dict[str, int], norm: str | None = None) -> Linear:
        def stack(part: str, *rest: int) -> torch.Tensor:
            names = {f"{layer}.{block}.{name}_proj.{part}": size for name, size in outputs.items()}
            return _concatenate(
                [checkpoint.weights.tensor(name, size, *rest) for name, size in names.items()]
            )

        return Linear(
            stack("weight", inputs),
            bias=stack("bias") if has_bias(config, next(iter(outputs))) else None,
            norm=checkpoint.weights.tensor(f"{layer}.{norm}.weight", hidden) if norm else None,
            eps=config.rms_norm_eps,
            gated="gate" in outputs,
        )

    return Layer(
        qkv=join("self_attn", hidden, {"q": queries, "k": keys, "v": keys}, "input_layernorm"),
        out=join("self_attn", queries, {"o": hidden}),
        gate_up=join("mlp", hidden, {"gate": mlp, "up": mlp}, "post_attention_layernorm"),
        down=join("mlp", mlp, {"down": hidden}),
    )


def read_head_norms(checkpoint: Checkpoint) -> Attention:
    """The checkpoint's attention, with the weights that its family may have there."""
    config, shape = checkpoint.config, checkpoint.attention
    if not has_head_norms(config):
        return shape
    norms = [
        checkpoint.weights.tensor(
            f"model.layers.{layer}.self_attn.{part}_norm.weight", shape.head_dim
        )
        for layer in range(config.num_hidden_layers)
        for part in "qk"
    ]
    return replace(
        shape, norms=torch.stack(norms).float().unflatten(0, (-1, 2)), eps=config.rms_norm_eps
    )


def read_embedding(checkpoint: Checkpoint) -> Linear:
    shape = checkpoint.config.vocab_size, checkpoint.config.hidden_size
    return Linear(checkpoint.weights.tensor("model.embed_tokens.weight", *shape), looked_up=True)


def read_output(checkpoint: Checkpoint) -> Linear:
    """The final norm and the output matrix."""
    config = checkpoint.config
    if checkpoint.weights.tied:
        output = read_embedding(checkpoint)
    else:
        output = Linear(
            checkpoint.weights.tensor("lm_head.weight", config.vocab_size, config.hidden_size)
        )
    norm = checkpoint.weights.tensor("model.norm.weight", config.hidden_size)
    return replace(output, norm=norm, eps=config.rms_norm_eps, looked_up=True)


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
        self.layers = []
        for index in range(self.depth):
            self.layers.append(read_layer(checkpoint, index).map(matrix))
            progress("Reading the weights", (index + 1) / self.depth)

    @property
    def bytes_per_slot(self) -> int:
        return self.depth * self.attention.bytes_per_slot
