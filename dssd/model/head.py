"""The exit head: one narrow decoder layer that estimates the model's final state for a token.

The model's last pass ended with a state for "the", and picked "red". What follows "red" would take
another pass. The head instead reads what is at hand: the embedding of "red", the final state of
"the", and perhaps the state of "red" after a few layers, which is the early exit.

    head(embedding of "red", final state of "the")  ≈  final state of "red"   → drafts "fox"
    head(embedding of "fox", that estimate)         ≈  final state of "fox"   → drafts "ran"

The model's own output matrix turns each estimate into logits. Feeding an estimate back in drafts
further ahead, a little less accurately each time. Where "the" has been through the model, the head
also reads its states at a few middle layers, which know more about what comes later.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from dssd.kernels.protocol import Activations, Attention, Cache, Matrix, Ops, Rope
from dssd.model.transformer import Layer, run_layer


@dataclass(frozen=True)
class HeadShape:
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def attention(self) -> Attention:
        rope = Rope.usual(self.head_dim, self.rope_theta)
        return Attention(self.heads, self.kv_heads, self.head_dim, rope)


@dataclass(frozen=True)
class Head[T]:
    from_token: T
    from_exits: Mapping[int, T]  # by exit layer. Layer 0 needs none: its state is the embedding.
    from_previous: T
    layer: Layer[T]
    to_final: T
    from_middle: Mapping[int, T] = field(default_factory=dict)  # by layer, of the token before

    @property
    def layers_read(self) -> list[int]:
        """Those of the model whose states it needs, beside the last."""
        return sorted({*self.from_exits, *self.from_middle})

    def parts(self) -> dict[str, T]:
        own = {name: vars(self)[name] for name in ("from_token", "from_previous", "to_final")}
        exits = {f"from_exit_{layer}": part for layer, part in self.from_exits.items()}
        middle = {f"from_middle_{layer}": part for layer, part in self.from_middle.items()}
        return own | exits | middle | self.layer.parts()

    @staticmethod
    def from_parts[U](
        part: Callable[[str], U], exit_layers: Iterable[int], middle_layers: Iterable[int]
    ) -> "Head[U]":
        exits = {layer: part(f"from_exit_{layer}") for layer in exit_layers}
        middle = {layer: part(f"from_middle_{layer}") for layer in middle_layers}
        layer = Layer("qkv", "out", "gate_up", "down").map(part)
        return Head(
            part("from_token"), exits, part("from_previous"), layer, part("to_final"), middle
        )

    def map[U](self, convert: Callable[[T], U]) -> "Head[U]":
        parts = self.parts()
        return Head.from_parts(lambda name: convert(parts[name]), self.from_exits, self.from_middle)


def estimate_final(
    ops: Ops,
    head: Head[Matrix],
    cache: Cache,
    token: Activations,
    exit_states: Mapping[int, Activations],
    previous: Activations,
    middle_states: Mapping[int, Activations],
) -> tuple[Activations, Activations]:
    """All are [rows, hidden]: a token's embedding, its state at the exit layer in use, and the
    final and any middle states of the token before. Each is normalised on the way in, so only its
    direction counts. Returns the estimate, and the head's own state that it is made from.
    """
    x = ops.linear(token, head.from_token)
    for layer, state in exit_states.items():
        x = ops.linear(state, head.from_exits[layer], residual=x)
    for layer, state in middle_states.items():
        x = ops.linear(state, head.from_middle[layer], residual=x)
    x = ops.linear(previous, head.from_previous, residual=x)
    x = run_layer(ops, x, head.layer, cache, 0)
    return ops.linear(x, head.to_final), x
