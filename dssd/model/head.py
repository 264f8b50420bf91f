"""The exit head: one narrow decoder layer that guesses the final state from an early one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from dssd.kernels.protocol import Activations, Attention, Cache, Matrix, Ops
from dssd.model.transformer import Layer, T, U, run_layer


@dataclass(frozen=True)
class HeadShape:
    exit_layer: int
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float

    @property
    def attention(self) -> Attention:
        frequencies = Attention.rotary_frequencies(self.head_dim, self.rope_theta)
        return Attention(self.heads, self.kv_heads, self.head_dim, frequencies)


@dataclass(frozen=True)
class Head(Generic[T]):
    from_token: T
    from_exit: T
    from_previous: T
    layer: Layer[T]
    to_final: T

    def parts(self) -> dict[str, T]:
        own = {name: part for name, part in vars(self).items() if name != "layer"}
        return own | vars(self.layer)

    @staticmethod
    def from_parts(part: Callable[[str], U]) -> "Head[U]":
        token, exit_, previous = map(part, ("from_token", "from_exit", "from_previous"))
        layer = Layer("qkv", "out", "gate_up", "down").map(part)
        return Head(token, exit_, previous, layer, part("to_final"))

    def map(self, convert: Callable[[T], U]) -> "Head[U]":
        parts = self.parts()
        return Head.from_parts(lambda name: convert(parts[name]))


def estimate_final(
    ops: Ops,
    head: Head[Matrix],
    cache: Cache,
    token: Activations,
    exit_state: Activations,
    previous: Activations,
) -> Activations:
    """All are [rows, hidden]: a token's embedding, its state at the exit layer, and the final state
    of the token before it. Each is normalised on the way in, so only its direction counts.
    """
    x = ops.linear(token, head.from_token)
    x = ops.linear(exit_state, head.from_exit, residual=x)
    x = ops.linear(previous, head.from_previous, residual=x)
    return ops.linear(run_layer(ops, x, head.layer, cache, 0), head.to_final)
