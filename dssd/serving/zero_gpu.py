"""Answers on Hugging Face's ZeroGPU, which lends a GPU to a forked process for each call.

Nothing may run a kernel in this process: thread pools do not survive a fork. So the engines load
in the fork, which lives on if the same GPU is still free. Triton's kernels and the measured costs
stay on disk for the next.
"""

import math
from collections.abc import Generator, Mapping

import gradio as gr
import spaces

from dssd import defaults
from dssd.drafters.kit import drafter_names
from dssd.errors import InputError
from dssd.loading import ModelFiles
from dssd.model.checkpoint import Checkpoint
from dssd.options import Options
from dssd.records import Setup
from dssd.serving.job import Order, Update
from dssd.serving.shelf import Shelf
from dssd.text.prompt import PromptEncoder

# A call ends when its declared time is up, but must fit in what is left of a visitor's quota.
START_SECONDS, COMPILE_SECONDS = 10, 45
LOAD_RATE, PASS_RATE = 5e8, 5e11  # bytes of weights a second: cautious for a shared GPU
PYTHON_SECONDS, PREFILL_ROWS = 0.003, 32  # beside each pass; and the rows that cost as much as one


class ZeroGpu:
    def __init__(self, budget: int | None, packs: Mapping[str, str], max_seconds: float) -> None:
        self._packs, self._longest_call = packs, defaults.zero_gpu_seconds()
        self.loading: tuple[str, float] | None = None
        self._max_seconds, self._compiled = max_seconds, set[str]()
        self._fetched: dict[str, tuple[Checkpoint, PromptEncoder, Setup]] = {}
        shelf = Shelf(budget, packs, remember_costs=True)

        def on_gpu(order: Order) -> "Generator[Update | InputError, None, None]":
            try:
                yield from shelf.answer(order)
            except InputError as error:  # if raised, only the name of its class would arrive
                yield error

        self._on_gpu = spaces.GPU(on_gpu, duration=self.duration)

    def setup(self, model: str) -> Setup | None:
        return self._fetched[model][2] if model in self._fetched else None

    def check(self, order: Order) -> None:
        if order.model in self._fetched:
            self.duration(order)

    def duration(self, order: Order) -> int:
        """Of both runs of a comparison, which share one call and so one GPU."""
        assert order.prompt is not None
        (checkpoint, encoder, _), asked = self._fetched[order.model], Options.parse(order.options)
        ids = encoder.encode(order.prompt, asked.chat_template_kwargs, asked.reserved)
        size, compiled = checkpoint.weight_bytes, order.model in self._compiled
        starting = START_SECONDS + size / LOAD_RATE + (0 if compiled else COMPILE_SECONDS)
        per_token = (size / PASS_RATE + PYTHON_SECONDS) * (2 if asked.compare else 1)
        prefill = len(ids) / PREFILL_ROWS
        seconds = starting + min((prefill + asked.max_new_tokens) * per_token, self._max_seconds)
        if seconds > self._longest_call:
            fits = int((self._longest_call - starting) / per_token - prefill)
            advice = f"A length of {fits:,} fits" if fits > 0 else "No length fits"
            later = "" if compiled else ", and more once this model has answered a first request"
            raise InputError(
                f"This request could take {seconds:.0f} s on ZeroGPU, and the limit is "
                f"{self._longest_call:g} s. {advice}{later}."
            )
        return math.ceil(seconds)

    def answer(self, order: Order) -> Generator[Update, None, None]:
        try:
            if order.model not in self._fetched:
                self._fetch(order.model)
            if order.prompt is not None:
                self.check(order)
                self._report("Waiting for a GPU, and loading the model onto it", 0)
                for update in self._on_gpu(order):
                    if isinstance(update, InputError):
                        raise update
                    self._compiled.add(order.model)
                    yield update
        except gr.Error as error:
            raise InputError(f"{error.title}: {error.message!s}") from error
        finally:
            self.loading = None

    def _fetch(self, model: str) -> None:
        """Downloads happen here, where they cost no quota."""
        pack = self._packs.get(model)
        files = ModelFiles.find(
            model, None, pack, memory=math.inf, public=True, progress=self._report
        )
        checkpoint, draft = files.checkpoint, files.draft
        encoder = PromptEncoder(checkpoint.tokenizer, checkpoint.context)
        names, small = drafter_names(files.pack, bool(draft)), draft.label if draft else None
        setup = Setup(checkpoint.label, "ZeroGPU", drafters=names, draft_model=small)
        self._fetched[model] = checkpoint, encoder, setup

    def _report(self, stage: str, fraction: float) -> None:
        self.loading = stage, fraction
