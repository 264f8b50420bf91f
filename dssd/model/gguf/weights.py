"""A GGUF file's tensors, under the names and in the order of their source checkpoint."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import gguf
import numpy as np
import torch

from dssd.errors import InputError
from dssd.kernels.blocks import Blocks
from dssd.kernels.protocol import Weight
from dssd.model.family import Family
from dssd.model.gguf import types
from dssd.model.gguf.file import TensorPlace, reading

ROPE_FACTORS = "rope_freqs.weight"
LONG_ROPE = {f"rope_factors_{each}.weight": f"{each}_factor" for each in ("short", "long")}
REORDERED = ("llama", "granite", "smollm3")  # the architectures that need `rotary_order`
OUTSIDE = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "output": "output",
}
IN_A_LAYER = {
    "attention_norm": "attn_norm",
    **{part: f"attn_{part}" for part in ("q", "k", "v", "qkv", "q_norm", "k_norm")},
    "out": "attn_output",
    "attention_result_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    **{part: f"ffn_{part}" for part in ("gate", "up", "down")},
    "gate_up": "ffn_up",
    "mlp_result_norm": "post_ffw_norm",
}


def tensor_names(family: Family, layers: int) -> dict[str, str]:
    """The checkpoint's name for each of GGUF's."""
    stems: dict[str, tuple[str, int]] = {theirs: (part, 0) for part, theirs in OUTSIDE.items()}
    stems |= {
        f"blk.{layer}.{theirs}": (part, layer)
        for layer in range(layers)
        for part, theirs in IN_A_LAYER.items()
        if part in family.names
    }
    return {
        f"{theirs}.{kind}": family.name(part, layer, kind)
        for theirs, (part, layer) in stems.items()
        if part in family.names
        for kind in ("weight", "bias")[: 1 + family.has_bias(part)]
    }


def rotary_order(outputs: int, head_dim: int) -> np.ndarray:
    """Where each of a checkpoint's queries or keys is in a Llama file, which rotates neighbours
    where the checkpoint rotates halves."""
    return np.arange(outputs).reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).ravel()


class GgufWeights:
    def __init__(
        self,
        name: str,
        keys: Mapping[str, Any],
        places: Mapping[str, TensorPlace],
        config: Any,
        family: Family,
    ) -> None:
        self._name, self._family, self._config = name, family, config
        self._reordered = keys["general.architecture"] in REORDERED
        names = tensor_names(family, config.num_hidden_layers) | {ROPE_FACTORS: ROPE_FACTORS}
        places = {key: place for key, place in places.items() if key not in LONG_ROPE}
        for key, place in places.items():
            if key not in names:
                raise InputError(f"{name} has the tensor {key}, and DSSD lacks what that is for.")
            if not 0 < len(place.shape) <= 2 or not place.size:
                raise InputError(f"{key} in {name} has the shape {list(place.shape)}.")
        self._places = {names[key]: place for key, place in places.items()}
        self.tied = bool(config.tie_word_embeddings)

        counts = Counter[str]()
        for place in places.values():
            counts[place.type] += int(np.prod(place.shape))
        for type_ in counts:
            if not types.can_decode(type_):
                raise InputError(f"{name} has {type_} tensors, which DSSD cannot read.")
        self.count = counts.total()
        self.bytes = int(sum(n * types.bits_per_weight(type_) for type_, n in counts.items()) / 8)
        self.quantised = not counts.keys() <= types.FLOATS.keys()
        self.expanded_types = sorted(counts.keys() - types.FLOATS.keys() - types.DECODERS.keys())
        known = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
        self.type = known.get(keys.get("general.file_type", -1)) or counts.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def tensor(self, name: str, *shape: int) -> Weight:
        if name not in self._places:
            raise InputError(f"{self._name} has no tensor for {name}.")
        place = self._places[name]
        if place.shape != shape:
            raise InputError(f"{name} in {self._name} is {list(place.shape)}, not {list(shape)}.")
        with reading(place.path), np.errstate(all="ignore"):
            weight: Any = types.decode(place.type, place.read())
        weight = weight.float()[0] if len(shape) == 1 else weight
        parts = (weight.scales, weight.minimums) if isinstance(weight, Blocks) else weight.aminmax()
        if not all(torch.as_tensor(part).isfinite().all() for part in parts if part is not None):
            raise InputError(f"{name} in {self._name} holds a NaN or an infinity.")
        if self._reordered and self._family.part(name) in ("q", "k"):
            return weight[rotary_order(len(weight), self._config.head_dim)]
        return weight

    @cached_property
    def fingerprint(self) -> str:
        """As for safetensors, so a file that keeps a checkpoint's values has its fingerprint."""
        digest = hashlib.sha256()
        for name, place in sorted(self._places.items()):
            if name.endswith(".weight") and name != ROPE_FACTORS:
                first = types.decode(place.type, place.read(rows=1)).float()
                digest.update(first[:, : 1 if len(place.shape) == 1 else None].numpy().tobytes())
        return digest.hexdigest()[:16]
