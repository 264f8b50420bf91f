"""The families that run on the tuned kernels. Each turns a config into a `Family`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dssd.model.family import Family

ATTENTION, MLP = ("q", "k", "v", "out"), ("gate", "up", "down")


def _names(layer: str, outside: dict[str, str], **inside: str) -> dict[str, str]:
    within = {part: f"{layer}.{name}" for part, name in inside.items()}
    return {"output": "lm_head", **outside, **within}


def _as_llama(**inside: str) -> dict[str, str]:
    outside = {"embedding": "model.embed_tokens", "final_norm": "model.norm"}
    usual = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    usual |= {"out": "self_attn.o_proj", "down": "mlp.down_proj"}
    if "qkv" not in inside:
        usual |= {part: f"self_attn.{part}_proj" for part in "qkv"}
        usual |= {"gate": "mlp.gate_proj", "up": "mlp.up_proj"}
    return _names("model.layers.{}", outside, **usual | inside)


def sliding_layers(config: Any) -> dict[int, int]:
    """Each one's window. Where the layers have no types, a window is for all."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    sliding = (layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    window = getattr(config, "sliding_window", None)
    return dict.fromkeys(sliding, window) if window else {}


def _plain(config: Any, **more: Any) -> Family:
    usual = {"names": _as_llama(), "mlp": config.intermediate_size, "eps": config.rms_norm_eps}
    return Family(**usual | more, activation=config.hidden_act)


def llama(config: Any) -> Family:
    return _plain(config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias)


def mistral(config: Any) -> Family:
    return _plain(config, windows=sliding_layers(config))


def qwen2(config: Any) -> Family:
    return replace(mistral(config), biased=("q", "k", "v"))


def qwen3(config: Any) -> Family:
    names = _as_llama(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    return replace(mistral(config), names=names, biased=ATTENTION * config.attention_bias)


def smollm3(config: Any) -> Family:
    unrotated = [layer for layer, rotates in enumerate(config.no_rope_layers) if not rotates]
    return replace(llama(config), windows=sliding_layers(config), unrotated=unrotated)


def phi3(config: Any) -> Family:
    names = _as_llama(qkv="self_attn.qkv_proj", gate_up="mlp.gate_up_proj")
    return replace(mistral(config), names=names, partial_rope=True)


def granite(config: Any) -> Family:
    return replace(
        llama(config),
        attention_scale=config.attention_multiplier,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def gemma3(config: Any) -> Family:
    names = _as_llama(
        q_norm="self_attn.q_norm",
        k_norm="self_attn.k_norm",
        attention_result_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_result_norm="post_feedforward_layernorm",
    )
    # The larger ones are saved beside a model for images.
    renamed = {"language_model.model.": "model.", "model.language_model.": "model."}
    return Family(
        names,
        config.intermediate_size,
        config.hidden_activation,
        config.rms_norm_eps,
        biased=ATTENTION * config.attention_bias,
        windows=sliding_layers(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        embedding_scale=config.hidden_size**0.5,
        arrange=lambda part, tensor: 1 + tensor.float() if part.endswith("norm") else tensor,
        renamed=renamed | {"language_model.lm_head.": "lm_head."},
        lacks=("final_logit_softcapping", "attn_logit_softcapping"),
    )


def gpt2(config: Any) -> Family:
    outside = {"embedding": "wte", "positions": "wpe", "final_norm": "ln_f"}
    matrices = {"qkv": "attn.c_attn", "out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
    return Family(
        _names(
            "transformer.h.{}",
            {part: f"transformer.{name}" for part, name in outside.items()},
            attention_norm="ln_1",
            mlp_norm="ln_2",
            **matrices,
        ),
        config.n_inner or 4 * config.hidden_size,
        config.activation_function,
        config.layer_norm_epsilon,
        layer_norm=True,
        biased=matrices,
        attention_scale=None if config.scale_attn_weights else 1.0,
        transposed=matrices,
        lacks=("scale_attn_by_inverse_layer_idx",),
    )


def gpt_neox(config: Any) -> Family:
    def arrange(part: str, tensor: Any) -> Any:
        """It saves each head's query, key and value together."""
        if part != "qkv":
            return tensor
        by_head = tensor.unflatten(0, (config.num_attention_heads, 3, -1))
        return by_head.transpose(0, 1).flatten(0, 2)

    return Family(
        _names(
            "gpt_neox.layers.{}",
            {"embedding": "gpt_neox.embed_in", "final_norm": "gpt_neox.final_layer_norm"},
            attention_norm="input_layernorm",
            qkv="attention.query_key_value",
            out="attention.dense",
            mlp_norm="post_attention_layernorm",
            up="mlp.dense_h_to_4h",
            down="mlp.dense_4h_to_h",
        ),
        config.intermediate_size,
        config.hidden_act,
        config.layer_norm_eps,
        layer_norm=True,
        biased=("up", "down") + ("qkv", "out") * config.attention_bias,
        parallel=config.use_parallel_residual,
        partial_rope=True,
        arrange=arrange,
        renamed={"embed_out.": "lm_head."},
    )


# By transformers' model_type.
FAMILIES: dict[str, Callable[[Any], Family]] = {
    **{each.__name__: each for each in (llama, mistral, qwen2, qwen3, smollm3, phi3, granite)},
    "gemma3": gemma3,
    "gemma3_text": gemma3,
    "gpt2": gpt2,
    "gpt_neox": gpt_neox,
}
