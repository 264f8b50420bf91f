"""The checkpoints that DSSD cannot run faithfully, known from their settings alone."""

from collections.abc import Mapping
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
)

from dssd.errors import InputError, quoted
from dssd.model.architecture import LAYER_TYPES, ropes_by_layer_type
from dssd.model.families import FAMILIES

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


def check_files(name: str, config: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
    """From the two JSON files as they are, so before any weights are fetched."""
    kind, remote = config.get("model_type"), config.get("auto_map") or {}
    native = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(kind))
    # Phi-3, Falcon and others still name the code that they had before transformers took them in.
    taken_in = native and (kind == "phi3" or kind not in FAMILIES)
    code = remote.get("AutoModelForCausalLM")
    if code and not (taken_in and code.endswith(f".{native}")):
        raise InputError(f"{name} has code of its own (auto_map), and DSSD runs no remote code.")
    if not native or config.get("is_encoder_decoder"):
        raise InputError(f"{name} is a {quoted(kind)} model, which is no causal language model.")
    for built in config.get("architectures") or ():
        if built.lower() != native.lower() and not built.endswith("ForConditionalGeneration"):
            raise InputError(f"{name} is a {built}, not a plain {kind!r} language model.")
    if config.get("quantization_config") or config.get("quantization"):
        raise InputError(f"{name} is quantised. Use its unquantised checkpoint, or a GGUF file.")
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        raise InputError(f"{name} is not causal (is_causal), so it cannot write token by token.")
    for setting, off in LACKED.items():
        if (value := generation.get(setting)) and value != off:
            raise InputError(
                f"{name} sets {setting} in its generation settings, and DSSD lacks that. To run "
                "without it, remove it from a local copy."
            )


def check_config(name: str, whole: Any) -> None:
    """A rejected draft must leave no trace, and a row must not depend on the others of its pass."""
    config = whole.get_text_config(decoder=True)
    others = set(getattr(config, "layer_types", None) or ()) - set(LAYER_TYPES)
    if others or not hasattr(config, "num_attention_heads"):
        has = f"{min(others)!r} layers, with" if others else "no attention, but"
        raise InputError(
            f"{name} is a {whole.model_type!r} model. It has {has} a recurrent or other state "
            "that cannot be rolled back after a rejected draft."
        )
    if any("dynamic" in rope["rope_type"] for rope in ropes_by_layer_type(config).values()):
        raise InputError(
            f"{name} uses 'dynamic' RoPE, whose frequencies change with the length of a pass, so "
            "drafts would change its text."
        )
