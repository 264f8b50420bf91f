"""The loaded engines, within a memory budget. The least recently used leaves first."""

import gc
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING

from dssd.progress import Progress, silent
from dssd.serving.backend import Offer
from dssd.serving.job import Update

if TYPE_CHECKING:
    from dssd.decoding.request import Request
    from dssd.engine import Engine

SHARE = 0.8  # of the memory that is free at the start, if the operator sets no budget


class EngineCache:
    def __init__(
        self,
        budget: int | None = None,
        offer: Offer | None = None,
        device: str = "auto",
        remember_costs: bool = False,
        conversations: int = 1,
        measure_batches: bool = False,
    ) -> None:
        """An engine keeps the caches of up to so many `conversations`, if they fit."""
        self._conversations, self._measure_batches = conversations, measure_batches
        self._budget, self._offer = budget, offer or Offer()
        self._device, self._remember_costs = device, remember_costs
        self.engines: OrderedDict[str, Engine] = OrderedDict()

    def ready(self, model: str) -> "Engine | None":
        return self.engines.get(model)

    def load(self, model: str, progress: Progress = silent) -> "Engine":
        if model not in self.engines:
            self.engines[model] = self._new_engine(model, progress)
        self.engines.move_to_end(model)
        return self.engines[model]

    def check(self, model: str, request: "Request") -> None:
        """Any request that could be built can be answered."""

    def answer(
        self, model: str, request: "Request", visitor: str | None, progress: Progress = silent
    ) -> Generator[Update, None, None]:
        # Reuse shows in the timing, so it would tell one visitor how another's prompt began.
        request = replace(request, owner=visitor, reuse_cache=request.reuse_cache and bool(visitor))
        stream, recorded = self.load(model, progress).start(request), None
        yield stream.header
        try:
            for round_ in stream.steps:
                yield round_ or stream.prefilled
                if stream.generation and stream.generation is not recorded:
                    yield (recorded := stream.generation)
        finally:
            stream.close()

    def _new_engine(self, model: str, progress: Progress) -> "Engine":
        progress("Starting the engine", 0)
        # Here, so that the page is up before these are imported.
        from dssd.engine import Engine
        from dssd.kernels import choose_kernels
        from dssd.kernels.memory import Memory

        kernels = choose_kernels(self._device)
        total, free = kernels.memory()
        self._budget = budget = min(self._budget or int(SHARE * free), total)
        files = replace(self._offer.find(model, budget, progress), expands_to=kernels.expands_to)
        # As if it were alone, so that its context does not depend on what was loaded first.
        context = files.fit_context(self._offer.max_context, Memory(budget, budget))
        counts = range(self._conversations, 1, -1)
        caches = next((count for count in counts if files.memory(context, count) <= budget), 1)
        while self.engines and self._used() + files.memory(context, caches) > budget:
            self.engines.popitem(last=False)
            gc.collect()
        engine = Engine(files, kernels, context, progress, self._remember_costs, caches)
        if self._measure_batches:
            engine.measure_batches()
        return engine

    def _used(self) -> int:
        return sum(engine.memory for engine in self.engines.values())
