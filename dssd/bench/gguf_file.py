"""Writes a safetensors checkpoint as a GGUF file, so that llama.cpp can run the same weights."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dssd.errors import InputError
from dssd.kernels.protocol import Attention, Rope
from dssd.model.architecture import ropes_by_layer_type
from dssd.model.checkpoint import Checkpoint
from dssd.model.gguf import settings, types
from dssd.model.gguf.weights import LONG_ROPE, REORDERED, ROPE_FACTORS, rotary_order, tensor_names
from dssd.model.weights import SafetensorsWeights, rounded_type
from dssd.progress import Progress


class GgufWriter:
    """In a process of its own, so that the conversion adds to no contender's memory."""

    def __init__(self, model: str, progress: Progress) -> None:
        self._checkpoint = Checkpoint(model, progress)

    def file(self, path: Path, rounding: str | None) -> Path:
        """The model's own file if it has one, or else one written at `path`."""
        checkpoint = self._checkpoint
        if checkpoint.gguf:
            return checkpoint.gguf
        write_gguf(checkpoint, path, rounding or checkpoint.rounding)
        return path


def write_gguf(
    checkpoint: Checkpoint, path: Path, rounding: str | None, pre: str = "gpt-2"
) -> None:
    """llama.cpp is given ids, so its way to cut up a text, `pre`, need not be the model's."""
    config, shape, family = checkpoint.config, checkpoint.attention, checkpoint.family
    if family is None:
        raise InputError(f"DSSD cannot write {checkpoint.name} as a GGUF file for llama.cpp.")
    names = {model_type: name for name, (model_type, _) in settings.ARCHITECTURES.items()}
    architecture = names.get(config.model_type, "llama")
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    keys = settings.ARCHITECTURES[architecture][1] | settings.OPTIONAL.get(architecture, {})
    derived = {"context_length": checkpoint.context, "feed_forward_length": family.mlp}
    for theirs, ours in keys.items():
        value = derived.get(theirs) or getattr(config, ours)
        value = float(value) if "scale" in theirs else value
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        value = list(map(bool, value)) if isinstance(value, list) else value
        writer.add_key_value(
            f"{architecture}.{theirs}", value, kind or gguf.GGUFValueType.get_type(value)
        )
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    if shape.windows:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(
            [n in shape.windows for n in range(config.num_hidden_layers)]
        )
    for layer_type, rope in ropes_by_layer_type(config).items():
        if layer_type == "sliding_attention":
            writer.add_rope_freq_base_swa(rope["rope_theta"])
        else:
            _add_rope(writer, rope, shape)
    _add_tokenizer(writer, checkpoint, pre)

    weights = SafetensorsWeights(checkpoint.folder, config, family, checkpoint.adapter)
    for theirs, ours in tensor_names(family, config.num_hidden_layers).items():
        if (tensor := weights.stored(ours)) is None:
            continue
        part = family.part(ours)
        if architecture in REORDERED and part in ("q", "k"):
            tensor = tensor[np.argsort(rotary_order(len(tensor), shape.head_dim))]
        type_ = (rounding and rounded_type(rounding, part, tensor.shape)) or weights.type
        if tensor.ndim == 1 or part == "positions":
            writer.add_tensor(theirs, tensor.float().numpy())
        else:
            raw = types.encode(type_, tensor)
            writer.add_tensor(theirs, raw, raw_dtype=gguf.GGMLQuantizationType[type_])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_rope(writer: Any, rope: dict[str, Any], shape: Attention) -> None:
    writer.add_rope_dimension_count(2 * len(shape.rope.frequencies) or shape.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        usual = Rope.usual(shape.head_dim, rope["rope_theta"])
        writer.add_tensor(ROPE_FACTORS, (usual.frequencies / shape.rope.frequencies).numpy())
    elif rope["rope_type"] == "longrope":
        for name, ours in LONG_ROPE.items():
            writer.add_tensor(name, np.array(rope[ours], np.float32))
        writer.add_rope_scaling_attn_factors(shape.rope.amplitude)
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        for theirs, ours in settings.ROPE.items():
            if ours != "rope_theta" and (value := rope.get(ours)) is not None:
                add = writer.add_uint32 if ours.startswith("original") else writer.add_float32
                (writer.add_bool if isinstance(value, bool) else add)(
                    f"{writer.arch}.{theirs}", value
                )


def _add_tokenizer(writer: Any, checkpoint: Checkpoint, pre: str) -> None:
    tokenizer, kinds = checkpoint.tokenizer, gguf.TokenType
    backend, ids = tokenizer.backend_tokenizer, range(checkpoint.config.vocab_size)
    added = {
        n: kinds.CONTROL if each.special else kinds.USER_DEFINED
        for n, each in backend.get_added_tokens_decoder().items()
    }
    pieces = [backend.id_to_token(id_) for id_ in ids]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([piece or f"[PAD{id_}]" for id_, piece in enumerate(pieces)])
    writer.add_token_types([added.get(n, kinds.NORMAL if pieces[n] else kinds.UNUSED) for n in ids])
    merges = json.loads(backend.to_str())["model"].get("merges") or [("a", "b")]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_add_bos_token(tokenizer.encode("") == [tokenizer.bos_token_id])
    ends = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(ends, sorted(checkpoint.end_ids), strict=False):
        add(end)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
