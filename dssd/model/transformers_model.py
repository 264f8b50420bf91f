"""Any other decoder, run by transformers' own forward pass with a tree's mask and positions.

transformers takes a given mask as it is, and then applies no sliding window. So each type of layer
gets a mask of its own.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from dssd.compiling import compiling
from dssd.errors import InputError, first_line
from dssd.kernels.cpu import CpuKernels
from dssd.kernels.cpu.torch_linear import tune_linear_layers, widen_activations
from dssd.kernels.layout import POSITION, SEQUENCE, TOKEN, Layout, branches, chain
from dssd.kernels.protocol import Kernels
from dssd.kernels.reference import ReferenceKernels, ReferenceOps, as_batch
from dssd.model.checkpoint import Checkpoint
from dssd.model.slot_cache import SlotCache
from dssd.model.weights import WEIGHT_TYPES
from dssd.progress import Progress, silent

NO_WINDOW = 2**30
FAR_SLOT = 600  # further than the windows of models that count slots where they mean positions
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}  # of logits' spread


class TransformersKernels(ReferenceKernels):
    name = "transformers"
    tree_sizes: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 12, 16, 32)


def load_in_transformers(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """From the very files that the tuned kernels would read, with any adapter merged."""
    _, folder, adapter = checkpoint.weights, checkpoint.folder, checkpoint.adapter
    transformers.logging.disable_progress_bar()
    loader: Any = transformers.AutoModelForCausalLM
    with folder.reading():
        model, found = loader.from_pretrained(
            folder.path,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := found["missing_keys"]:  # which transformers has filled with random numbers
        raise InputError(f"{folder.name} has no tensor {min(missing)}.")
    model.requires_grad_(False)
    if adapter:
        tensors = dict(model.named_parameters(remove_duplicate=False))
        tied = [name for name in tensors if tensors[name] is model.get_input_embeddings().weight]
        adapter.name_tensors(tied=tied)
        adapter.check_fits(tensors)
        for name in {*adapter.changes, *tied}:
            stem, _, kind = name.rpartition(".")
            module = model.get_submodule(stem)
            merged = adapter.merged(name, tensors[name].data, isinstance(module, Conv1D))
            setattr(module, kind, torch.nn.Parameter(merged, requires_grad=False))
    for name, tensor in model.named_parameters():
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise InputError(f"{name} of {checkpoint.name} holds a NaN or an infinity.")
    return model


class TransformersModel:
    """As `Model`, but with no matrices for a head to read."""

    output = None

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, progress: Progress = silent
    ) -> None:
        self.checkpoint, device = checkpoint, kernels.device
        self.kernels: Kernels = TransformersKernels(device)
        config, self.attention = checkpoint.config, checkpoint.attention
        self.hidden: int = config.hidden_size
        self.vocab: int = config.vocab_size
        self.depth: int = config.num_hidden_layers
        self.bytes_per_slot = self.depth * self.attention.bytes_per_slot

        progress("Reading the weights", 0)
        self._dtype = WEIGHT_TYPES.get(checkpoint.weights.type, torch.float32)
        self._model = load_in_transformers(checkpoint, self._dtype).to(device)
        if isinstance(kernels, CpuKernels):
            tune_linear_layers(self._model, kernels)
            self._dtype = torch.float32 if widen_activations(self._model) else self._dtype
        self._takes = inspect.signature(self._model.forward).parameters
        self._layer_types = set(getattr(config, "layer_types", None) or ())
        progress("Reading the weights", 1)
        with compiling(progress):
            self._check_trees()

    def cache(self, slots: int, sequences: int = 1) -> SlotCache:
        return SlotCache(sequences)

    def run(
        self, ops: Any, cache: SlotCache, tables: Mapping[int, Tensor], score: bool = True
    ) -> list[Tensor]:
        layout, device = ops.layout, self.kernels.device
        masks = {}
        for kind in self._layer_types or ["sliding_attention"]:
            places, visible = as_batch(layout, device, self._windows(kind, layout))
            hidden = torch.finfo(self._dtype).min
            masks[kind] = torch.where(visible, 0, hidden).to(self._dtype)[:, None]
        cache.begin(layout, places, visible.shape[2])

        rows = torch.from_numpy(layout).to(places)
        inputs, at = places.new_zeros(2, *visible.shape[:2]), (rows[:, SEQUENCE], places)
        inputs[0][at], inputs[1][at] = rows[:, TOKEN], rows[:, POSITION]
        # A draft model's last tree may pass the context.
        inputs[1].clamp_(max=self.checkpoint.context - 1)
        options = {"cache" if "cache" in self._takes else "past_key_values": cache}
        output = self._model(
            input_ids=inputs[0],
            position_ids=inputs[1],
            attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
            use_cache=True,
            output_hidden_states=bool(tables),
            **options,
            **({"logits_to_keep": 1} if "logits_to_keep" in self._takes and not score else {}),
        )
        for layer, table in tables.items():
            ops.store(table, output.hidden_states[layer][at].float())
        return [output.logits[at].float()] if score else []

    def _windows(self, layer_type: str, layout: Layout) -> Any:
        config = self.checkpoint.config
        if layer_type == "chunked_attention":
            return layout[:, POSITION] % config.attention_chunk_size + 1
        sliding = layer_type == "sliding_attention" and hasattr(type(config), "sliding_window")
        return (sliding and config.sliding_window) or NO_WINDOW

    @torch.no_grad()
    def _check_trees(self) -> None:
        """A path, scattered among other branches, must get the logits that transformers gives the
        same tokens as a plain text. Some models take positions from a row's place, or keep state.
        """
        device, cache = self.kernels.device, self.cache(0)
        ids = np.random.default_rng(0).integers(0, self.vocab, 12).tolist()
        far = min(FAR_SLOT, self.checkpoint.context - 2)
        paths = [[4], [4, 5], [4, 5, 6], [4, 7], [4, 7, 8], [4, 7, 9], [4, 7, 9, max(10, far)]]
        try:
            self.run(ReferenceOps(chain(ids[:4], 0), device), cache, {})
            (tree,) = self.run(ReferenceOps(branches(ids[4:11], paths, 4), device), cache, {})
            text = torch.tensor([[*ids[:5], ids[7], ids[9], ids[10]]], device=device)
            plain = self._model(input_ids=text, use_cache=False).logits[0, 4:].float()
            errors = (tree[[0, 3, 5, 6]] - plain).std(dim=1) / plain.std(dim=1)
            if not (error := float(errors.max())) < TOLERANCE[self._dtype]:
                raise ArithmeticError(f"a tree's logits differ from a chain's by {error:.1%}")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each model's code fails in its own way
            kind = self.checkpoint.config.model_type
            raise InputError(
                f"{self.checkpoint.name} is a {kind!r} model, which cannot verify a tree of "
                f"drafts: {first_line(error)}"
            ) from error
