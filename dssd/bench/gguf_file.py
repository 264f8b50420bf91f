"""Writes a checkpoint's weights for llama.cpp. It is given ids, so the file needs no tokenizer."""

from functools import partial
from pathlib import Path

import gguf
import torch

from dssd.kernels.protocol import Attention, Linear
from dssd.model.checkpoint import Checkpoint
from dssd.model.transformer import read_embedding, read_layer, read_output
from dssd.progress import Progress

Q8_0 = gguf.GGMLQuantizationType.Q8_0


class GgufWriter:
    """In a process of its own, so that the conversion adds to no contender's memory."""

    def __init__(self, model: str, progress: Progress) -> None:
        self.write = partial(write_gguf, Checkpoint(model, progress))


def write_gguf(checkpoint: Checkpoint, path: Path, quantized: bool) -> None:
    """As F16, or as Q8_0."""
    config, shape = checkpoint.config, checkpoint.attention
    theta = config.rope_parameters["rope_theta"]
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(checkpoint.context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(theta)
    writer.add_rope_scaling_attn_factors(shape.amplitude)

    def add(name: str, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        elif quantized and tensor.shape[1] % gguf.GGML_QUANT_SIZES[Q8_0][0] == 0:
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), Q8_0), raw_dtype=Q8_0)
        else:
            writer.add_tensor(name, tensor.half().numpy())

    def add_parts(block: str, linear: Linear, sizes: dict[str, int]) -> None:
        for kind, whole in (("weight", linear.weight), ("bias", linear.bias)):
            parts = whole.split(list(sizes.values())) if whole is not None else ()
            for name, part in zip(sizes, parts, strict=False):
                if name in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, not halves
                    part = (
                        part.unflatten(0, (-1, 2, shape.head_dim // 2))
                        .transpose(1, 2)
                        .flatten(0, 2)
                    )
                add(f"{block}.{name}.{kind}", part)

    factors = Attention.rotary_frequencies(shape.head_dim, theta) / shape.frequencies
    add("rope_freqs.weight", factors if (factors != 1).any() else None)
    add("token_embd.weight", read_embedding(checkpoint).weight)
    output = read_output(checkpoint)
    add("output_norm.weight", output.norm)
    add("output.weight", None if checkpoint.weights.tied else output.weight)
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    hidden, mlp = config.hidden_size, config.intermediate_size
    for index in range(config.num_hidden_layers):
        layer, block = read_layer(checkpoint, index), f"blk.{index}"
        add(f"{block}.attn_norm.weight", layer.qkv.norm)
        add_parts(block, layer.qkv, {"attn_q": queries, "attn_k": keys, "attn_v": keys})
        add_parts(block, layer.out, {"attn_output": hidden})
        add(f"{block}.ffn_norm.weight", layer.gate_up.norm)
        add_parts(block, layer.gate_up, {"ffn_gate": mlp, "ffn_up": mlp})
        add_parts(block, layer.down, {"ffn_down": hidden})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
