"""The public face of the engine: load a model, then stream or generate."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from dssd.compiling import compiling
from dssd.decoding.answer import Answer
from dssd.decoding.model_files import Location, ModelFiles
from dssd.decoding.recorder import Recorder
from dssd.decoding.request import Request, RequestBuilder
from dssd.decoding.round import warm_up
from dssd.decoding.stream import Stream
from dssd.decoding.workspaces import Workspaces
from dssd.drafters.custom import load_drafters
from dssd.drafters.protocol import Drafter
from dssd.errors import check_number
from dssd.kernels import choose_kernels, describe, enough_gpu_memory
from dssd.kernels.protocol import Kernels
from dssd.model.loading import load_model
from dssd.model.runner import Runner
from dssd.planning.batches import measure_batches
from dssd.planning.costs import CostTracker, measure_costs, remembered_costs
from dssd.planning.ensemble import Ensemble
from dssd.planning.planner import Planner
from dssd.progress import Progress, silent
from dssd.records.generation import Generation
from dssd.text.messages import Prompt
from dssd.text.prompt import check_room


class Engine:
    @enough_gpu_memory("load this model")
    def __init__(
        self,
        files: ModelFiles,
        kernels: Kernels,
        max_context: int,
        progress: Progress = silent,
        remember_costs: bool = False,
        conversations: int = 1,
    ) -> None:
        self.max_context, self.memory = max_context, files.memory(max_context, conversations)
        self.requests = requests = RequestBuilder(files, max_context)
        self.drafters, self.reserved = requests.drafters, requests.reserved
        self.exit_layers, self.exit_layer = requests.exit_layers, requests.exit_layer
        self.pack, self.tokenizer = files.pack, files.checkpoint.tokenizer
        self.setup = files.describe(describe(kernels))

        if self.setup.pack_from:
            about = "%s has no pack of its own, and borrows that of %s."
            logging.getLogger("dssd").warning(about, self.setup.model, self.setup.pack_from)
        for notice in files.checkpoint.notices:
            logging.getLogger("dssd").warning(f"{self.setup.model}: {notice}")

        self.model = load_model(files.checkpoint, kernels, progress)
        self.draft_model = (
            load_model(files.draft, kernels, progress, quantized=True) if files.draft else None
        )
        self._scorer = self.pack.scorer if self.pack else None
        self._workspaces = Workspaces(
            self.model, self.pack, self.draft_model, max_context, files.custom, conversations
        )
        built_in = [name for name in self.drafters if name not in files.custom]
        with (
            compiling(progress),
            self._workspaces.lease(built_in, self.exit_layer) as (runner, drafters),
        ):
            measured = remembered_costs(runner) if remember_costs else measure_costs(runner)
            self.costs = CostTracker(measured)
            warm_up(runner, Planner(Ensemble(drafters, self._scorer), self.costs, pinned=drafters))

    @classmethod
    def load(
        cls,
        model: Location,
        *,
        device: str = "auto",
        kernels: str = "auto",
        draft_model: Location | Literal[False] | None = None,
        pack: Location | Literal[False] | None = None,
        custom_drafters: Sequence[str | Callable[[], Drafter]] = (),
        max_context: int | None = None,
        max_memory: int | None = None,
        remember_costs: bool = False,
        progress: Progress = silent,
    ) -> "Engine":
        """Load a Hub id or a folder, with the pack that was made for it if there is one."""
        if max_context is not None:
            check_number("max_context", max_context, int, least=2)
        if max_memory is not None:
            check_number("max_memory", max_memory, int, least=1)
        custom = load_drafters(custom_drafters)
        with enough_gpu_memory("load this model"):
            chosen = choose_kernels(device, kernels)
        memory = chosen.memory().within(max_memory)
        files = ModelFiles.find(
            model,
            draft_model,
            pack,
            custom,
            memory=memory.free,
            expands_to=chosen.expands_to,
            tuned=kernels != "transformers",
            progress=progress,
        )
        return cls(files, chosen, files.fit_context(max_context, memory), progress, remember_costs)

    @enough_gpu_memory("time larger passes")
    def measure_batches(self) -> None:
        """Time passes that several requests share, for the estimates of later runs."""
        self.setup = replace(self.setup, batch_seconds=measure_batches(self.model))

    def generate(self, prompt: Prompt | list[int], **options: Any) -> Generation:
        """Answer a prompt. docs/python.md lists the options."""
        stream = self.stream(prompt, **options)
        deque(stream, maxlen=0)
        assert stream.generation is not None
        return stream.generation

    def stream(self, prompt: Prompt | list[int], **options: Any) -> Stream:
        """Answer round by round. Bad input is refused here, before the first round."""
        return self.start(self.requests.build(prompt, options))

    def start(self, request: Request) -> Stream:
        """Answer a request that was built earlier, perhaps in another process."""
        check_room(len(request.prompt_ids), self.max_context)
        costs = self.costs.by_rows(len(request.prompt_ids))
        setup = replace(self.setup, pass_seconds=tuple(costs))
        private = bool(self.pack and self.pack.private)
        recorder = Recorder(request, setup, self.requests.labels, private)
        begin = partial(Answer, request, self.model.checkpoint, self.requests, self.max_context)
        return Stream(request, begin, partial(self._lease, request), self.costs, recorder)

    @contextmanager
    def _lease(self, request: Request) -> Iterator[tuple[Runner, Planner]]:
        chosen, reuse = request.drafters, request.prompt_ids if request.reuse_cache else ()
        lease = self._workspaces.lease(
            chosen, request.exit_layer, request.prediction_ids, reuse, request.owner
        )
        with enough_gpu_memory("answer this request"), lease as (runner, drafters):
            built = zip(chosen, drafters, strict=True)
            pinned = [drafter for name, drafter in built if name in request.pinned]
            yield runner, Planner(Ensemble(drafters, self._scorer), self.costs, pinned)
