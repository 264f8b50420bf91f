"""A GGUF file's keys, as the config.json and generation_config.json that they came from."""

from collections.abc import Mapping
from typing import Any

from dssd.errors import InputError, quoted
from dssd.model.gguf import types
from dssd.model.gguf.file import TensorPlace
from dssd.model.gguf.weights import LONG_ROPE

# GGUF's keys, and transformers' names for them.
SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_MLP, _EPS = "feed_forward_length", "attention.layer_norm_epsilon"
_LLAMA = SIZES | {_MLP: "intermediate_size", "attention.layer_norm_rms_epsilon": "rms_norm_eps"}
# By architecture: its model_type, and the keys that it must have. Mistral is saved as llama.
ARCHITECTURES = {
    **{name: (name, _LLAMA) for name in ("llama", "qwen2", "qwen3", "smollm3", "phi3", "granite")},
    "gemma3": ("gemma3_text", _LLAMA),
    "gpt2": ("gpt2", SIZES | {_MLP: "n_inner", _EPS: "layer_norm_epsilon"}),
    "gptneox": ("gpt_neox", SIZES | {_MLP: "intermediate_size", _EPS: "layer_norm_eps"}),
}
OPTIONAL = {
    "gptneox": {"use_parallel_residual": "use_parallel_residual"},
    "granite": {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    "smollm3": {"attention.rope_pattern": "no_rope_layers"},
}
ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
SAMPLING = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Keys that change nothing at these values, or at any if that is None.
HARMLESS = {
    **dict.fromkeys(("vocab_size", "rope.scaling.finetuned")),
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type"), 0),
    **dict.fromkeys(
        ("attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), 1
    ),
}


def read_config(
    name: str, keys: Mapping[str, Any], tensors: Mapping[str, TensorPlace]
) -> dict[str, Any]:
    """A key that it does not know is refused, since that might change the text."""
    if (family := keys.get("general.architecture")) not in ARCHITECTURES:
        raise InputError(
            f"{name} is a {quoted(family)} model. Supported: {', '.join(ARCHITECTURES)}."
        )
    if (kind := keys.get("general.type", "model")) != "model":
        raise InputError(f"{name} holds {quoted(kind)} data, not a whole model.")
    own = {key.partition(".")[2]: v for key, v in keys.items() if key.startswith(f"{family}.")}
    model_type, needed = ARCHITECTURES[family]
    for key in needed:
        if not (isinstance(own.get(key), int | float) and own[key] > 0):
            raise InputError(f"{name} needs one positive number as {family}.{key}.")
    names = needed | OPTIONAL.get(family, {})
    config = {ours: own.pop(theirs) for theirs, ours in names.items() if theirs in own}
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    dim = own.pop("attention.key_length", config["hidden_size"] // heads)
    _check_sizes(name, tensors, layers, config["hidden_size"], heads * dim)
    config |= {
        "model_type": model_type,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        "num_key_value_heads": own.pop("attention.head_count_kv", heads),
        "head_dim": dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        **_read_windows(own, family, layers),
    }
    if family != "gpt2":
        config["rope_parameters"] = _read_rope(own)
    config |= _particulars(family, own, config, tensors)
    harmless = HARMLESS | dict.fromkeys(("attention.value_length", "rope.dimension_count"), dim)
    for key, value in own.items():
        if key not in harmless or harmless[key] not in (None, value):
            raise InputError(f"{name} sets {family}.{key} to {quoted(value)}, and DSSD lacks that.")
    return config


def _check_sizes(
    name: str, tensors: Mapping[str, TensorPlace], layers: int, hidden: int, queries: int
) -> None:
    """Before anything is sized by the header's numbers."""
    if layers > len(tensors):
        raise InputError(f"{name} claims {layers:,} layers, and has {len(tensors)} tensors.")
    for key in ("token_embd.weight", out := "blk.0.attn_output.weight"):
        if key not in tensors:
            raise InputError(f"{name} has no tensor {key}.")
    if (shape := tensors[out].shape) != (hidden, queries):
        raise InputError(f"{out} in {name} is {list(shape)}, not {[hidden, queries]}.")


def _particulars(
    family: str, own: dict[str, Any], config: Mapping[str, Any], tensors: Mapping[str, TensorPlace]
) -> dict[str, Any]:
    """What llama.cpp knows of an architecture without being told, or is told in its own way."""
    rope, dim = config.get("rope_parameters", {}), config["head_dim"]
    if family in ("gptneox", "phi3"):  # transformers rounds the product down
        rope["partial_rotary_factor"] = min(1.0, (own.pop("rope.dimension_count", dim) + 0.5) / dim)
    if family == "phi3" and LONG_ROPE.keys() <= tensors.keys():
        for key, ours in LONG_ROPE.items():
            rope[ours] = types.decode(tensors[key].type, tensors[key].read()).float()[0].tolist()
        rope |= {
            "rope_type": "longrope",
            "attention_factor": own.pop("rope.scaling.attn_factor", 1.0),
        }
        return {"original_max_position_embeddings": rope["original_max_position_embeddings"]}
    if rope.get("rope_type") == "default":
        rope.pop("original_max_position_embeddings", None)
    if family == "granite":
        return {"attention_multiplier": config.get("attention_multiplier") or dim**-0.5}
    if family == "smollm3" and "no_rope_layers" in config:
        return {"no_rope_layers": list(map(int, config["no_rope_layers"]))}
    if family == "gemma3":
        near = {"rope_type": "default", "rope_theta": own.pop("rope.freq_base_swa", 10_000.0)}
        narrow = config["hidden_size"] // config["num_attention_heads"]  # only in the 27B model
        return {
            "rope_parameters": {"full_attention": rope, "sliding_attention": near},
            "query_pre_attn_scalar": narrow if config["num_hidden_layers"] == 62 else dim,
        }
    return {}


def _read_rope(own: dict[str, Any]) -> dict[str, Any]:
    if "rope.scale_linear" in own:  # an older name
        own["rope.scaling.factor"] = own.pop("rope.scale_linear")
    rope = {"rope_theta": 10_000.0} | {
        ours: own.pop(key) for key, ours in ROPE.items() if key in own
    }
    kind = own.pop("rope.scaling.type", "linear")
    if kind == "none" or not rope.get("factor"):
        kind = "default"
        rope.pop("factor", None)
    return {"rope_type": kind, **rope}


def _read_windows(own: dict[str, Any], family: str, layers: int) -> dict[str, Any]:
    if not (window := own.pop("attention.sliding_window", 0)):
        return {"layer_types": ["full_attention"] * layers} if family == "gemma3" else {}
    # A list by layer, or a period whose last layer sees everything.
    pattern = own.pop("attention.sliding_window_pattern", 6 if family == "gemma3" else layers + 1)
    sliding = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(layers)]
    return {
        "model_type": "mistral" if family == "llama" else ARCHITECTURES[family][0],
        "sliding_window": window,
        "use_sliding_window": True,
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
    }


def read_generation(keys: Mapping[str, Any]) -> dict[str, Any]:
    ends = [keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    sampling = {ours: keys.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    # They were decimals before they were stored as float32.
    rounded = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    return {"eos_token_id": ends, **rounded}
