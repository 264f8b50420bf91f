"""Puts a checkpoint on the tuned kernels if its family has them, or else into transformers."""

from typing import TYPE_CHECKING

from dssd.kernels.protocol import Kernels
from dssd.model.checkpoint import Checkpoint
from dssd.model.transformer import Model
from dssd.progress import Progress, silent

if TYPE_CHECKING:
    from dssd.model.transformers_model import TransformersModel

type AnyModel = Model | TransformersModel


def load_model(
    checkpoint: Checkpoint, kernels: Kernels, progress: Progress = silent, quantized: bool = False
) -> AnyModel:
    if checkpoint.family:
        return Model(checkpoint, kernels, progress, quantized)
    from dssd.model.transformers_model import TransformersModel  # which takes seconds to import

    return TransformersModel(checkpoint, kernels, progress)
