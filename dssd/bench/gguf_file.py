"""Writes a safetensors checkpoint as a GGUF file, so that llama.cpp can run the same weights."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from dssd.kernels.protocol import Attention
from dssd.model.checkpoint import Checkpoint
from dssd.model.gguf import settings, types
from dssd.model.gguf.weights import ROPE_FACTORS, rotary_order, tensor_names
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
    config, shape = checkpoint.config, checkpoint.attention
    family = "llama" if config.model_type == "mistral" else config.model_type
    writer = gguf.GGUFWriter(path, family, use_temp_file=True)
    for theirs, ours in settings.CONFIG.items():
        value = checkpoint.context if theirs == "context_length" else getattr(config, ours)
        (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(
            f"{family}.{theirs}", value
        )
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    if shape.windows:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(
            [n in shape.windows for n in range(config.num_hidden_layers)]
        )
    _add_rope(writer, config.rope_parameters, shape)
    _add_tokenizer(writer, checkpoint, pre)

    weights = SafetensorsWeights(checkpoint.folder, config)
    for theirs, ours in tensor_names(config.num_hidden_layers).items():
        if (tensor := weights.stored(ours)) is None:
            continue
        if family == "llama" and (".q_proj." in ours or ".k_proj." in ours):
            tensor = tensor[np.argsort(rotary_order(len(tensor), shape.head_dim))]
        type_ = (rounding and rounded_type(rounding, ours, tensor.shape)) or weights.type
        if tensor.ndim == 1:
            writer.add_tensor(theirs, tensor.float().numpy())
        else:
            raw = types.encode(type_, tensor)
            writer.add_tensor(theirs, raw, raw_dtype=gguf.GGMLQuantizationType[type_])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_rope(writer: Any, rope: dict[str, Any], shape: Attention) -> None:
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        factors = (
            Attention.rotary_frequencies(shape.head_dim, rope["rope_theta"]) / shape.frequencies
        )
        writer.add_tensor(ROPE_FACTORS, factors.numpy())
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
