"""A decoder's attention, context and size, from its config."""

from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dssd.errors import InputError
from dssd.kernels.protocol import NO_ROPE, Activation, Attention, Rope
from dssd.model.families import FAMILIES
from dssd.model.family import Family

LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")  # of the tuned kernels
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
}
UNSTATED_CONTEXT = 2048


def ropes_by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    """Under None, if all types have the same settings. Empty if there is no RoPE."""
    given = getattr(config, "rope_parameters", None) or {}
    if "rope_type" in given:
        return {None: given}
    return {kind: rope for kind, rope in given.items() if isinstance(rope, dict)}


def read_family(whole: Any) -> Family | None:
    """None unless the tuned kernels have all that this config asks for."""
    if whole.model_type not in FAMILIES:
        return None
    family = FAMILIES[whole.model_type](config := whole.get_text_config(decoder=True))
    known = all(
        rope["rope_type"] in ROPE_TYPES
        and (family.partial_rope or rope.get("partial_rotary_factor", 1) == 1)
        for rope in ropes_by_layer_type(config).values()
    )
    lacking = any(getattr(config, setting) for setting in family.lacks)
    chunked = "chunked_attention" in (getattr(config, "layer_types", None) or ())
    return family if known and family.activation in ACTIVATIONS and not lacking | chunked else None


def read_attention(name: str, config: Any, family: Family | None) -> Attention:
    """Without a family, it has only the shape, for estimates of memory and time."""
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if family is None:
        return Attention(heads, kv_heads, dim)
    if heads % kv_heads:
        raise InputError(f"{name} has {heads} heads, which {kv_heads} key heads cannot share.")
    given = {} if "positions" in family.names else ropes_by_layer_type(config)
    ropes = {kind: _read_rope(config, kind, rope, dim) for kind, rope in given.items()}
    others = dict.fromkeys(family.unrotated, NO_ROPE)
    if ropes and None not in ropes:
        others |= {layer: ropes[kind] for layer, kind in enumerate(config.layer_types)}
    usual = ropes.get(None, NO_ROPE)
    return Attention(heads, kv_heads, dim, usual, others, family.windows, family.attention_scale)


def _read_rope(config: Any, layer_type: str | None, rope: dict[str, Any], dim: int) -> Rope:
    if rope["rope_type"] == "default":
        return Rope.usual(int(dim * rope.get("partial_rotary_factor", 1)), rope["rope_theta"])
    return Rope(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type))


def read_context(config: Any) -> tuple[int, str | None]:
    """With a notice, if it is less than the config states."""
    stated = int(getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT)
    for layer_type, rope in ropes_by_layer_type(config).items():
        original = rope.get("original_max_position_embeddings") or stated
        if rope["rope_type"] == "longrope" and original < stated:
            return original, (
                f"Its context is capped at {original:,} tokens. Beyond that, longrope changes "
                "frequencies with a pass's last position, so drafts would change the text."
            )
        # Stretching RoPE stretches the context, and many configs do not say so again.
        if rope["rope_type"] in ("yarn", "linear") and layer_type is None:
            return max(stated, int((rope.get("factor") or 1) * original)), None
    return stated, None


def count_weights(config: Any, family: Family, attention: Attention) -> int:
    """Of the layers' matrices, beside which the rest of a layer is nothing."""
    heads = 2 * (attention.heads + attention.kv_heads) * attention.head_dim
    mlp = (2 + family.gated) * family.mlp
    return int(config.hidden_size * config.num_hidden_layers * (heads + mlp))
