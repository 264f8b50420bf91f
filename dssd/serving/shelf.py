"""The loaded engines, within a memory budget."""

import gc
from collections import OrderedDict
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING

from dssd.records import Setup
from dssd.serving.job import Order, Update

if TYPE_CHECKING:
    from dssd.engine import Engine
    from dssd.stream import Stream

SHARE = 0.8  # of the memory that is free at the start, if the operator sets no budget


class Shelf:
    """Only the worker's thread may load and answer. The least recently used engine leaves first."""

    def __init__(
        self,
        budget: int | None = None,
        packs: Mapping[str, str] = {},
        device: str = "auto",
        remember_costs: bool = False,
    ) -> None:
        """`packs` has the folders that the operator has named, by model."""
        self._budget, self._packs = budget, packs
        self._device, self._remember_costs = device, remember_costs
        self.engines: OrderedDict[str, Engine] = OrderedDict()
        self._owners: dict[str, str | None] = {}  # whose text each engine's cache holds
        self.loading: tuple[str, float] | None = None  # the stage and its fraction

    def setup(self, model: str) -> Setup | None:
        """None until the model is ready."""
        engine = self.engines.get(model)
        return engine.setup if engine else None

    def check(self, order: Order) -> None:
        """Refuse now what a loaded engine would refuse later. Any thread may ask."""
        if engine := self.engines.get(order.model):
            self._stream(engine, order)

    def answer(self, order: Order) -> Generator[Update, None, None]:
        engine = self.engines.get(order.model) or self._load(order.model)
        self.engines[order.model] = engine
        self.engines.move_to_end(order.model)
        if order.prompt is None:
            return
        stream, recorded = self._stream(engine, order), None
        self._owners.pop(order.model, None)
        yield stream.request
        try:
            for round_ in stream.steps:
                self._owners[order.model] = order.visitor
                yield round_ or stream.prefilled
                if stream.generation and stream.generation is not recorded:
                    yield (recorded := stream.generation)
        finally:
            stream.close()

    def _stream(self, engine: "Engine", order: Order) -> "Stream":
        assert order.prompt is not None
        options = dict(order.options)
        if order.fit:
            if usable := [name for name in options["drafters"] if name in engine.drafters]:
                options["drafters"] = usable
            if isinstance(wanted := options["exit_layer"], int):
                layers = sorted(engine.exit_layers, key=lambda layer: abs(layer - wanted))
                options["exit_layer"] = layers[0] if layers else "auto"
        # Reuse shows in the timing, so it would tell one visitor how another's prompt began.
        if not order.visitor or self._owners.get(order.model) != order.visitor:
            options["reuse_cache"] = False
        return engine.stream(order.prompt, **options)

    def _load(self, model: str) -> "Engine":
        try:
            self._report("Starting the engine", 0)
            # Here, so that the page is up before these are imported.
            from dssd.engine import Engine
            from dssd.kernels import choose_kernels
            from dssd.kernels.memory import Memory
            from dssd.loading import ModelFiles

            kernels = choose_kernels(self._device)
            total, free = kernels.memory()
            self._budget = budget = min(self._budget or int(SHARE * free), total)
            pack = self._packs.get(model)
            files = ModelFiles.find(
                model, None, pack, memory=budget, public=True, progress=self._report
            )
            # As if it were alone, so that its context does not depend on what was loaded first.
            context = files.fit_context(None, Memory(budget, budget))
            while self.engines and self._used() + files.memory(context) > budget:
                self.engines.popitem(last=False)
                gc.collect()
            return Engine(files, kernels, context, self._report, self._remember_costs)
        finally:
            self.loading = None

    def _used(self) -> int:
        return sum(engine.memory for engine in self.engines.values())

    def _report(self, stage: str, fraction: float) -> None:
        self.loading = stage, fraction
