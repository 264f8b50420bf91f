"""How the supported families differ, and which of a checkpoint's settings DSSD cannot honour."""

from collections.abc import Mapping
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dssd.errors import InputError
from dssd.kernels.protocol import Attention

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings of generation_config.json that change the text, each with the value that turns it off.
LACKED = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("stop_strings", "token_healing")),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff"), 0),
    "typical_p": 1,
}


def refuse_unsupported(name: str, config: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
    """From the two JSON files as they are, so before any weights are fetched."""
    if (kind := config.get("model_type")) not in FAMILIES:
        raise InputError(f"{name} is a {kind!r} model. Supported: {', '.join(FAMILIES)}.")
    for built in config.get("architectures") or ():
        if built.lower() != f"{kind}forcausallm":
            raise InputError(f"{name} is a {built}, not a plain {kind!r} language model.")
    if "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        raise InputError(f"{name} has code of its own (auto_map), and DSSD runs no remote code.")
    if config.get("quantization_config") or config.get("quantization"):
        raise InputError(f"{name} is quantised. Use its unquantised checkpoint, or a GGUF file.")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise InputError(f"{name} uses {activation!r}. Only 'silu' is supported.")
    if config.get("is_causal") is False:
        raise InputError(f"{name} sets is_causal to false, so it cannot write token by token.")
    for setting, off in LACKED.items():
        if (value := generation.get(setting)) and value != off:
            raise InputError(
                f"{name} sets {setting} in its generation settings, and DSSD lacks that. To run "
                "without it, remove it from a local copy."
            )


def read_attention(name: str, config: Any) -> Attention:
    rope, heads, kv_heads = (
        config.rope_parameters,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    if (kind := rope["rope_type"]) not in ROPE_TYPES:
        raise InputError(f"{name} uses {kind!r} RoPE. Supported: {', '.join(ROPE_TYPES)}.")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError(f"{name} sets partial_rotary_factor, and DSSD rotates whole heads only.")
    if heads % kv_heads:
        raise InputError(f"{name} has {heads} heads, which {kv_heads} key heads cannot share.")
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    frequencies, amplitude = Attention.rotary_frequencies(dim, rope["rope_theta"]), 1.0
    if kind != "default":
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return Attention(heads, kv_heads, dim, frequencies, amplitude, _windows(name, config))


def read_context(config: Any) -> int:
    """Stretching RoPE by a factor stretches the context, and many configs do not say so again."""
    rope, stated = config.rope_parameters, int(config.max_position_embeddings)
    if rope["rope_type"] not in ("yarn", "linear"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int((rope.get("factor") or 1) * original))


def _windows(name: str, config: Any) -> dict[int, int]:
    if config.model_type == "llama":
        return {}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"sliding_attention", "full_attention"}:
        raise InputError(f"{name} has {min(others)!r} layers, which DSSD lacks.")
    sliding = (layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    return dict.fromkeys(sliding, config.sliding_window) if config.sliding_window else {}


def has_bias(config: Any, projection: str) -> bool:
    """`projection` is one of q, k, v, o, gate, up and down."""
    in_attention = projection in ("q", "k", "v", "o")
    if config.model_type == "llama":
        return bool(config.attention_bias if in_attention else config.mlp_bias)
    if config.model_type == "qwen3":
        return in_attention and config.attention_bias
    return config.model_type == "qwen2" and projection in ("q", "k", "v")


def has_head_norms(config: Any) -> bool:
    return bool(config.model_type == "qwen3")


def count_weights(config: Any, attention: Attention, tied: bool) -> int:
    """Of the matrices, beside which the rest is nothing."""
    heads = 2 * (attention.heads + attention.kv_heads) * attention.head_dim
    layers = config.num_hidden_layers * (heads + 3 * config.intermediate_size)
    words = config.vocab_size * (1 if tied else 2)
    return int(config.hidden_size * (layers + words))


def expects(config: Any, tensor: str) -> bool:
    """Whether the forward pass would use a tensor of this name, which some family has."""
    part = tensor.split(".")[-2]
    if tensor.endswith(".bias"):
        return part.endswith("_proj") and has_bias(config, part.removesuffix("_proj"))
    return part not in ("q_norm", "k_norm") or has_head_norms(config)
