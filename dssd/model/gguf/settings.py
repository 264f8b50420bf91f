"""A GGUF file's keys, as the config.json and generation_config.json that they came from."""

from collections.abc import Collection, Mapping
from typing import Any

from dssd.errors import InputError, quoted

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral is saved as llama
CONFIG = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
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


def read_config(name: str, keys: Mapping[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    """A key that it does not know is refused, since that might change the text."""
    if (family := keys.get("general.architecture")) not in ARCHITECTURES:
        raise InputError(
            f"{name} is a {quoted(family)} model. Supported: {', '.join(ARCHITECTURES)}."
        )
    if (kind := keys.get("general.type", "model")) != "model":
        raise InputError(f"{name} holds {quoted(kind)} data, not a whole model.")
    own = {key.partition(".")[2]: v for key, v in keys.items() if key.startswith(f"{family}.")}
    for key in CONFIG:
        if not (isinstance(own.get(key), int | float) and own[key] > 0):
            raise InputError(f"{name} needs one positive number as {family}.{key}.")
    config = {"model_type": family, **{ours: own.pop(theirs) for theirs, ours in CONFIG.items()}}
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    if layers > len(tensors):
        raise InputError(f"{name} claims {layers:,} layers, and has {len(tensors)} tensors.")
    dim = own.pop("attention.key_length", config["hidden_size"] // heads)
    config |= {
        "num_key_value_heads": own.pop("attention.head_count_kv", heads),
        "head_dim": dim,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": _read_rope(own),
        **_read_windows(own, family, layers),
    }
    harmless = HARMLESS | dict.fromkeys(("attention.value_length", "rope.dimension_count"), dim)
    for key, value in own.items():
        if key not in harmless or harmless[key] not in (None, value):
            raise InputError(f"{name} sets {family}.{key} to {quoted(value)}, and DSSD lacks that.")
    return config


def _read_rope(own: dict[str, Any]) -> dict[str, Any]:
    if "rope.scale_linear" in own:  # an older name
        own["rope.scaling.factor"] = own.pop("rope.scale_linear")
    rope = {"rope_theta": 10_000.0} | {
        ours: own.pop(key) for key, ours in ROPE.items() if key in own
    }
    kind = own.pop("rope.scaling.type", "linear")
    if kind == "none" or not rope.get("factor"):
        return {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    return {"rope_type": kind, **rope}


def _read_windows(own: dict[str, Any], family: str, layers: int) -> dict[str, Any]:
    if not (window := own.pop("attention.sliding_window", 0)):
        return {}
    # A list by layer, or a period whose last layer sees everything.
    pattern = own.pop("attention.sliding_window_pattern", layers + 1)
    sliding = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(layers)]
    kinds = ["sliding_attention" if each else "full_attention" for each in sliding]
    family = "mistral" if family == "llama" else family
    return {
        "model_type": family,
        "sliding_window": window,
        "use_sliding_window": True,
        "layer_types": kinds,
    }


def read_generation(keys: Mapping[str, Any]) -> dict[str, Any]:
    ends = [keys.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    sampling = {ours: keys.get(f"general.sampling.{theirs}") for theirs, ours in SAMPLING.items()}
    # They were decimals before they were stored as float32.
    rounded = {name: round(value, 6) for name, value in sampling.items() if value is not None}
    return {"eos_token_id": ends, **rounded}
