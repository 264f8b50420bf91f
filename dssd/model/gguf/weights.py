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
from dssd.model.architecture import expects
from dssd.model.gguf import types
from dssd.model.gguf.file import TensorPlace, reading

ROPE_FACTORS = "rope_freqs.weight"
OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def tensor_names(layers: int) -> dict[str, str]:
    """The checkpoint's name for each of GGUF's."""
    stems = OUTSIDE | {
        f"blk.{layer}.{theirs}": f"model.layers.{layer}.{ours}"
        for layer in range(layers)
        for theirs, ours in IN_A_LAYER.items()
    }
    return {f"{a}.{kind}": f"{b}.{kind}" for a, b in stems.items() for kind in ("weight", "bias")}


def rotary_order(outputs: int, head_dim: int) -> np.ndarray:
    """Where each of a checkpoint's queries or keys is in a Llama file, which rotates neighbours
    where the checkpoint rotates halves."""
    return np.arange(outputs).reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).ravel()


class GgufWeights:
    def __init__(
        self, name: str, keys: Mapping[str, Any], places: Mapping[str, TensorPlace], config: Any
    ) -> None:
        self._name, self._head_dim = name, config.head_dim
        self._reordered = keys["general.architecture"] == "llama"
        names = tensor_names(config.num_hidden_layers) | {ROPE_FACTORS: ROPE_FACTORS}
        for key, place in places.items():
            if key not in names or not expects(config, names[key]):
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
        if self._reordered and (".q_proj." in name or ".k_proj." in name):
            return weight[rotary_order(len(weight), self._head_dim)]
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
