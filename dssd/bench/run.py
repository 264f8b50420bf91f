"""Runs a benchmark: after a warm-up, the contenders take turns at each prompt."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib import resources
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dssd.bench.contenders import NO_PACK, OWN, choose_contenders
from dssd.bench.process import Remote
from dssd.bench.records import Contender, Measurement, Plan, Trial
from dssd.bench.report import report
from dssd.errors import InputError, check_number
from dssd.pack.shipped import SHIPPED_MODELS, SMALLEST_MODEL
from dssd.progress import Progress, silent
from dssd.text.prompt_file import Entry, read_prompts

FOLDER = Path(str(resources.files("dssd.bench")))
WARM_UP_TOKENS = 64


def choose_evenly(entries: Sequence[Entry], count: int | None) -> list[Entry]:
    """Spread over each task, with the tasks taking turns, so that any start of it is even too."""
    by_task = defaultdict(list)
    for entry in entries:
        by_task[entry.task].append(entry)

    def interleave(groups: Sequence[Sequence[Entry]]) -> list[Entry]:
        return [entry for row in zip_longest(*groups) for entry in row if entry]

    tasks = [entry.task for entry in interleave(list(by_task.values()))[:count]]
    shares = [(group, tasks.count(task)) for task, group in by_task.items()]
    return interleave([[group[at * len(group) // n] for at in range(n)] for group, n in shares])


def fastest[T](options: Sequence[T], seconds: Callable[[T], float]) -> T:
    """Time them all, then the better half again, and so on, so that no one timing decides."""
    totals, left = [0.0] * len(options), list(range(len(options)))
    while len(left) > 1:
        for index in left:
            totals[index] += seconds(options[index])
        left = sorted(left, key=totals.__getitem__)[: (len(left) + 1) // 2]
    return options[left[0]]


def run_benchmark(plan: Plan, progress: Progress = silent) -> dict[str, Any]:
    """The report. If it is interrupted, that holds the prompts that were finished."""
    for name in ("count", "transformers_count"):
        if vars(plan)[name] is not None:
            check_number(name, vars(plan)[name], int, least=1)
    if plan.peers and plan.json_schema:
        raise InputError("--peers cannot be used with --json-schema, which they would not follow.")
    if plan.llama_server and not shutil.which(plan.llama_server):
        raise InputError(f"--llama-server must name a program, and {plan.llama_server} is none.")
    entries = read_prompts(plan.prompts) if plan.prompts else []
    with ExitStack() as stack:
        benchmark = _Benchmark(plan, stack, progress)
        ours = "prompts.jsonl" if benchmark.setup["chat"] else "openings.jsonl"
        entries = entries or read_prompts(FOLDER / ours)
        trained = set(benchmark.own.call("trained_on"))
        fresh = [entry for entry in entries if trained.isdisjoint(entry.hashes)]
        if not fresh:
            raise InputError("The pack was trained on all of these prompts. Use others.")
        prompts = [(entry, benchmark.encode(entry)) for entry in choose_evenly(fresh, plan.count)]
        benchmark.warm_up(max(len(ids) for _, ids in prompts))

        benchmark.notes |= benchmark.own.call("costs") | {"own_prompts": bool(plan.prompts)}
        trials: list[Trial] = []
        with suppress(KeyboardInterrupt):
            for number, (entry, ids) in enumerate(prompts):
                measurements, order = dict[str, Measurement](), benchmark.order(number)
                for contender in order:
                    progress(
                        "Taking turns", (number + len(measurements) / len(order)) / len(prompts)
                    )
                    measurements[contender.name] = benchmark.measure(
                        contender, entry, ids, plan.max_new_tokens
                    )
                trials.append(Trial(entry.task, len(ids), measurements))
            progress("Taking turns", 1)
    if not trials:
        raise KeyboardInterrupt
    counts = {"trained_on": len(entries) - len(fresh), "unfinished": len(prompts) - len(trials)}
    return report(benchmark.setup | benchmark.notes, benchmark.contenders, trials, counts)


class _Benchmark:
    def __init__(self, plan: Plan, stack: ExitStack, progress: Progress) -> None:
        self._plan, self._stack, self._progress = plan, stack, progress
        self._folder = Path(stack.enter_context(TemporaryDirectory(prefix="dssd-bench-")))
        self._files: dict[tuple[str, str | None], str] = {}  # GGUF, by model and rounding
        self.own = self._start("own:DssdEngine", plan)
        self._processes = {OWN: self.own}
        self.setup: dict[str, Any] = self.own.call("describe")
        self._context: int = self.own.call("context")
        self._assistant = (
            plan.assistant
            or self.own.call("assistant")
            or _assistant_for(self.setup["pack_from"] or plan.model)
        )
        self.contenders = choose_contenders(plan, self.setup, bool(self._assistant))
        self.notes: dict[str, Any] = {"max_new_tokens": plan.max_new_tokens, "peers": []}
        self._llama_server = shutil.which(plan.llama_server or "llama-server")
        if not self._llama_server:
            kept = [each for each in self.contenders if not each.name.startswith("llama.cpp")]
            self.notes["lacks_llama_cpp"], self.contenders = kept != self.contenders, kept

    def encode(self, entry: Entry) -> list[int]:
        try:
            return list(self.own.call("encode", entry.prompt))
        except InputError as error:
            raise InputError(f"{entry.place}: {error}") from error

    def warm_up(self, longest: int) -> None:
        """Start the peers, and leave each contender with the fastest of its settings."""
        prompts = []
        for entry in read_prompts(FOLDER / "warm_up.jsonl"):
            with suppress(InputError):  # too long for this context
                prompts.append((entry, self.encode(entry)))
        longest = max([longest, *(len(ids) for _, ids in prompts)])
        context = longest + max(self._plan.max_new_tokens, WARM_UP_TOKENS) + 16  # with drafts

        for index, contender in enumerate(self.contenders):
            self._progress("Warming up", index / len(self.contenders))
            if contender.process == NO_PACK:
                plan = replace(self._plan, loading={**self._plan.loading, "pack": False})
                self._processes[NO_PACK] = self._start("own:DssdEngine", plan)
            elif contender.process not in self._processes:
                process = self._processes[contender.process] = self._start_peer(
                    contender.name, context
                )
                self.notes["peers"] = sorted({*self.notes["peers"], process.call("version")})
            tried = [replace(contender, settings=[settings]) for settings in contender.settings]
            for entry, ids in prompts[:1]:
                self.measure(tried[0], entry, ids, 8)
            self.contenders[index] = fastest(tried, lambda each: self._pace(each, prompts))
        self._progress("Warming up", 1)

    def order(self, number: int) -> list[Contender]:
        """Each prompt starts with another contender, so that none always follows the same one."""
        late = number >= (self._plan.transformers_count or number + 1)
        running = [c for c in self.contenders if not (late and c.baseline == "transformers")]
        turned = running[number % len(running) :] + running[: number % len(running)]
        return turned[::-1] if number // len(running) % 2 else turned

    def measure(
        self, contender: Contender, entry: Entry, ids: list[int], limit: int
    ) -> Measurement:
        process, limit = self._processes[contender.process], min(limit, self._context - len(ids))
        measured: Measurement = process.call("run", entry.prompt, ids, limit, contender.settings[0])
        return replace(measured, peak_bytes=process.peak_bytes)

    def _pace(self, contender: Contender, prompts: Sequence[tuple[Entry, list[int]]]) -> float:
        """Seconds a token: of decoding, or of the prefill if the benchmark has nothing else."""
        limit = min(WARM_UP_TOKENS, self._plan.max_new_tokens)
        measurements = [self.measure(contender, entry, ids, limit) for entry, ids in prompts]
        if limit == 1:
            return sum(measured.first_token_seconds for measured in measurements)
        return sum(t.decode_seconds for t in measurements) / max(
            1, sum(t.timed_tokens for t in measurements)
        )

    def _start(self, module: str, *arguments: Any) -> Remote:
        return self._stack.enter_context(closing(Remote(module, arguments, self._progress)))

    def _start_peer(self, name: str, context: int) -> Remote:
        setup: Mapping[str, Any] = self.setup
        if name.startswith("transformers"):
            assistant = self._assistant if name.endswith("assistant") else None
            return self._start(
                "peer_transformers:TransformersEngine", self.own.call("address"), assistant, setup
            )
        files = {
            "model": self._gguf(self.own.call("address"), "Q8_0" if name.endswith("q8") else None)
        }
        if name.endswith("draft"):
            files["draft"] = self._gguf(str(self._assistant), "Q8_0")
        return self._start("peer_llama:LlamaCppEngine", self._llama_server, files, context, setup)

    def _gguf(self, model: str, rounding: str | None) -> str:
        if (model, rounding) not in self._files:
            with closing(Remote("gguf_file:GgufWriter", (model,), self._progress)) as writer:
                path = self._folder / f"{len(self._files)}.gguf"
                self._files[model, rounding] = str(writer.call("file", path, rounding))
        return self._files[model, rounding]


def _assistant_for(model: str) -> str | None:
    """The smallest of the shipped family drafts for the others."""
    family = SHIPPED_MODELS
    return SMALLEST_MODEL if model in family and model != SMALLEST_MODEL else None
