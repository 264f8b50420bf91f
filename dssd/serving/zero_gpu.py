"""Answers on Hugging Face's ZeroGPU, which lends a GPU to a forked process for each call.

Nothing may run a kernel in this process: thread pools do not survive a fork. So the engines load
in the fork, which lives on if the same GPU is still free. Triton's kernels and the measured costs
stay on disk for the next.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass

import spaces
from spaces.zero.errors import ZeroGPUClientError, ZeroGPUTaskAborted

from dssd.decoding.request import Request, RequestBuilder
from dssd.errors import GpuUnavailableError, InputError
from dssd.progress import Progress, silent
from dssd.records.parts import Setup
from dssd.serving import defaults
from dssd.serving.backend import Offer
from dssd.serving.engine_cache import EngineCache
from dssd.serving.gradio_internals import wrap_bare_requests
from dssd.serving.job import Update

# A call ends when its declared time is up, but must fit in what is left of a visitor's quota.
START_SECONDS, COMPILE_SECONDS = 10, 45
LOAD_RATE, PASS_RATE = 5e8, 5e11  # bytes of weights a second: cautious for a shared GPU
PYTHON_SECONDS, PREFILL_ROWS = 0.003, 32  # beside each pass; and the rows that cost as much as one


@dataclass
class _Downloaded:
    setup: Setup
    requests: RequestBuilder
    weight_bytes: int
    compiled: bool = False  # its kernels are on disk


class ZeroGpu:
    def __init__(self, budget: int | None, offer: Offer, max_seconds: float) -> None:
        self._offer, self._models = offer, dict[str, _Downloaded]()
        self._max_seconds, self._longest_call = max_seconds, defaults.zero_gpu_seconds()
        engines = EngineCache(budget, offer, remember_costs=True)
        wrap_bare_requests()

        def on_gpu(
            model: str, request: Request, visitor: str | None
        ) -> "Generator[Update | InputError, None, None]":
            try:
                yield from engines.answer(model, request, visitor)
            except InputError as error:  # if raised, it would arrive as a failure of the worker
                yield error

        self._on_gpu = spaces.GPU(
            on_gpu, duration=lambda model, request, _: self.duration(model, request)
        )

    def ready(self, model: str) -> _Downloaded | None:
        return self._models.get(model)

    def load(self, model: str, progress: Progress = silent) -> _Downloaded:
        """Only the download, which costs no quota here."""
        if model not in self._models:
            files = self._offer.find(model, math.inf, progress)
            setup, checkpoint = files.describe(Setup(device="ZeroGPU")), files.checkpoint
            requests = RequestBuilder(files, checkpoint.context)
            self._models[model] = _Downloaded(setup, requests, checkpoint.weight_bytes)
        return self._models[model]

    def check(self, model: str, request: Request) -> None:
        self.duration(model, request)

    def duration(self, model: str, request: Request) -> int:
        """Of both runs of a comparison, which share one call and so one GPU."""
        size, compiled = self._models[model].weight_bytes, self._models[model].compiled
        starting = START_SECONDS + size / LOAD_RATE + (0 if compiled else COMPILE_SECONDS)
        per_token = (size / PASS_RATE + PYTHON_SECONDS) * (2 if request.compare else 1)
        prefill = len(request.prompt_ids) / PREFILL_ROWS
        seconds = starting + min((prefill + request.max_new_tokens) * per_token, self._max_seconds)
        if seconds > self._longest_call:
            fits = int((self._longest_call - starting) / per_token - prefill)
            advice = f"A length of {fits:,} fits" if fits > 0 else "No length fits"
            later = "" if compiled else ", and more once this model has answered a first request"
            raise InputError(
                f"This request could take {seconds:.0f} s on ZeroGPU, and the limit is "
                f"{self._longest_call:g} s. {advice}{later}."
            )
        return math.ceil(seconds)

    def answer(
        self, model: str, request: Request, visitor: str | None, progress: Progress
    ) -> Generator[Update, None, None]:
        progress("Waiting for a GPU, and loading the model onto it", 0)
        try:
            for update in self._on_gpu(model, request, visitor):
                if isinstance(update, InputError):
                    raise update
                self._models[model].compiled = True
                yield update
        except (ZeroGPUClientError, ZeroGPUTaskAborted) as error:
            raise GpuUnavailableError(f"{error.detail['title']}: {error}") from error
