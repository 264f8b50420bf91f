"""DSSD as a contender."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from dssd.bench.contenders import WRONG
from dssd.bench.records import Measurement, Plan
from dssd.drafters.protocol import Draft
from dssd.drafters.tree import Node
from dssd.engine import Engine
from dssd.kernels.cpu.threads import usable_cores
from dssd.model.weights import WEIGHT_TYPES
from dssd.progress import Progress
from dssd.sampling import Sampler
from dssd.text.messages import Prompt, with_system


class WrongDrafter:
    """The worst that a drafter can be: sure of a token that models do not write."""

    sources: tuple[str, ...] = ("wrong",)
    costly = False

    def start(self, prompt_ids: Sequence[int], sampler: Sampler) -> None: ...

    def commit(self, ids: Sequence[int]) -> None: ...

    def propose(self, nodes: Sequence[Node]) -> list[list[Draft]]:
        return [[Draft(0, 1.0, "wrong")] for _ in nodes]


class DssdEngine:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        self._engine = Engine.load(plan.model, progress=progress, **plan.loading)
        self._engine.measure_batches()
        names = "max_new_tokens", "temperature", "seed", "chat_template_kwargs", "json_schema"
        self._options, self._system = {name: vars(plan)[name] for name in names}, plan.system

    def describe(self) -> dict[str, Any]:
        engine, device = self._engine, self._engine.model.kernels.device
        sampler = engine.stream(with_system("Hi", self._system), **self._options).request.sampler
        return {
            "model": engine.model.checkpoint.label,
            "family": engine.model.checkpoint.config.model_type,
            "weights": engine.setup.weights,
            "safetensors": not (engine.model.checkpoint.gguf or engine.model.checkpoint.rounding),
            "has_gguf_form": bool(engine.model.checkpoint.family),
            "peer_dtype": str(WEIGHT_TYPES.get(str(engine.setup.weights), "")).removeprefix(
                "torch."
            ),
            "chat": engine.setup.chat,
            "has_pack": bool(engine.pack),
            "pack_from": engine.setup.pack_from,
            "notice": engine.setup.notice,
            "device": device.type,
            "hardware": engine.setup.device,
            "kernels": engine.model.kernels.name,
            "threads": usable_cores(),
            "torch": version("torch"),
            "drafters": engine.drafters + ("grammar",) * bool(self._options["json_schema"]),
            "exit_layers": engine.exit_layers,
            "exit_layer": engine.exit_layer,
            "draft_model": engine.draft_model and engine.draft_model.checkpoint.label,
            "sampling": sampler.settings(),
            "end_ids": sorted(engine.model.checkpoint.end_ids),
        }

    def costs(self) -> dict[str, Any]:
        engine = self._engine
        return {
            "pass_seconds": engine.costs.by_rows(0),
            "batch_seconds": engine.setup.batch_seconds,
        }

    def assistant(self) -> str | None:
        draft = self._engine.draft_model
        return draft.checkpoint.address if draft else None

    def trained_on(self) -> Sequence[str]:
        return self._engine.pack.user_prompts if self._engine.pack else ()

    def encode(self, prompt: Prompt) -> list[int]:
        prompt = with_system(prompt, self._system)
        return self._engine.stream(prompt, **self._options).request.prompt_ids

    def context(self) -> int:
        return self._engine.max_context

    def address(self) -> str:
        return self._engine.model.checkpoint.address

    def run(
        self, prompt: Prompt, ids: list[int], limit: int, settings: Mapping[str, Any]
    ) -> Measurement:
        options = {**self._options, "max_new_tokens": limit, "reuse_cache": False, **settings}
        if named := options.get("drafters"):
            options["drafters"] = [WrongDrafter() if each == WRONG else each for each in named]
        run = self._engine.generate(with_system(prompt, self._system), **options)
        stats, passes = run.stats, run.rounds[1:]
        return Measurement(
            run.ids,
            stats["first_token_seconds"],
            stats["decode_seconds"],
            timed_tokens=len(run.ids) - 1,
            rounds=[len(round_.ids) for round_ in passes],
            rows=sum(1 + len(round_.drafted) for round_ in passes),
            draft_seconds=stats["draft_seconds"],
            by_source=stats["by_source"],
            finish_reason=run.finish_reason,
        )
