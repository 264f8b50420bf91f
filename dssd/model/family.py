"""What sets one family of decoders apart from another: its tensors' names, and a few choices.

Every family runs the one forward pass of transformer.py. Parts in brackets may be absent:

    x = embedding * embedding_scale [+ positions]
    for each layer:
        a = [attention_result_norm](out(attend(qkv(attention_norm(x))))) * residual_scale
        m = [mlp_result_norm](down(activation(gate) * up)) * residual_scale, from mlp_norm(x + a)
        x = x + a + m
    logits = output(final_norm(x)) * logit_scale

Without a gate, it is activation(up). If the layer is `parallel`, its MLP reads x, not x + a.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

OUTPUT = "lm_head.weight"


@dataclass(frozen=True)
class Family:
    # transformers' name for each part, with {} for its layer. `qkv` may stand for q, k and v
    # together, and `gate_up` for gate and up.
    names: Mapping[str, str]
    mlp: int  # its width
    activation: str  # by transformers' name
    eps: float
    layer_norm: bool = False  # in place of RMS norms
    biased: Collection[str] = ()  # the parts that have a bias, beside any LayerNorm
    parallel: bool = False
    windows: Mapping[int, int] = field(default_factory=dict)  # by layer
    unrotated: Collection[int] = ()  # the layers without RoPE
    partial_rope: bool = False  # it heeds partial_rotary_factor
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    transposed: Collection[str] = ()  # the parts that are saved as [inputs, outputs]
    # From a part's tensor as transformers saves it to the form above, which is GGUF's too.
    arrange: Callable[[str, torch.Tensor], torch.Tensor] = lambda part, tensor: tensor
    renamed: Mapping[str, str] = field(default_factory=dict)  # other starts that names may have
    lacks: Collection[str] = ()  # settings that the forward pass does not have, unless they are off

    @property
    def gated(self) -> bool:
        return "gate" in self.names or "gate_up" in self.names

    def name(self, part: str, layer: int | None = None, kind: str = "weight") -> str:
        return f"{self.names[part].format(layer)}.{kind}"

    def part(self, name: str) -> str | None:
        """Of a tensor that the forward pass uses."""
        stem, _, kind = name.rpartition(".")
        part = self._parts.get(re.sub(r"\.\d+\.", ".{}.", stem))
        return part if part and (kind == "weight" or self.has_bias(part)) else None

    def has_bias(self, part: str) -> bool:
        return part in self.biased or (self.layer_norm and part.endswith("norm"))

    def usual_name(self, key: str) -> str:
        """A model that was saved without its output layer has no prefix."""
        for start, usual in self.renamed.items():
            if key.startswith(start):
                return usual + key.removeprefix(start)
        root = self.names["embedding"].partition(".")[0]
        return key if key.startswith((f"{root}.", "lm_head.")) else f"{root}.{key}"

    @cached_property
    def _parts(self) -> dict[str, str]:
        return {stem: part for part, stem in self.names.items()}
