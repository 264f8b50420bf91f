"""transformers' `generate` as a contender."""

import time
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from dssd.bench.records import Measurement
from dssd.model.checkpoint import Checkpoint
from dssd.model.transformers_model import load_in_transformers
from dssd.progress import Progress


class _Stopwatch:
    """A streamer for `generate`. Its first call brings the prompt."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def put(self, ids: torch.Tensor) -> None:
        self.marks.append((time.perf_counter(), ids.numel()))

    def end(self) -> None:
        del self.marks[0]


class TransformersEngine:
    def __init__(
        self, model: str, assistant: str | None, setup: Mapping[str, Any], progress: Progress
    ) -> None:
        transformers.logging.set_verbosity_error()
        torch.set_num_threads(setup["threads"])
        self._model, sampling = self._load(model, setup), dict(setup["sampling"])
        self._seed = sampling.pop("seed")
        self._options = {"repetition_penalty": sampling["repetition_penalty"], "do_sample": False}
        self._options["eos_token_id"] = setup["end_ids"] or None
        if sampling["temperature"]:
            self._options |= sampling | {"do_sample": True, "min_p": sampling["min_p"] or None}
        if assistant:
            self._options["assistant_model"] = self._load(assistant, setup)

    @staticmethod
    def _load(name: str, setup: Mapping[str, Any]) -> Any:
        dtype = getattr(torch, setup["peer_dtype"])
        return load_in_transformers(Checkpoint(name), dtype).to(setup["device"])

    def version(self) -> str:
        return f"transformers {transformers.__version__}"

    def run(
        self, prompt: Any, ids: list[int], limit: int, settings: Mapping[str, Any]
    ) -> Measurement:
        watch, given = _Stopwatch(), torch.tensor([ids], device=self._model.device)
        torch.manual_seed(self._seed)
        start = time.perf_counter()
        output = self._model.generate(
            given,
            attention_mask=torch.ones_like(given),
            max_new_tokens=limit,
            streamer=watch,
            **self._options,
            **settings,
        )
        (first, untimed), (last, _) = watch.marks[0], watch.marks[-1]
        answer = output[0, len(ids) :].tolist()
        return Measurement(answer, first - start, last - first, len(answer) - untimed)
