"""llama.cpp, through llama-cpp-python, as a contender."""

import time
from collections.abc import Mapping
from typing import Any

import llama_cpp
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from dssd.bench.records import Measurement
from dssd.progress import Progress


class LlamaCppEngine:
    def __init__(
        self,
        path: str,
        context: int,
        setup: Mapping[str, Any],
        progress: Progress,
    ) -> None:
        self._path, self._context, self._ends, self._setup = path, context, setup["end_ids"], setup
        self._settings: Mapping[str, Any] | None = None
        self._llama: Any = None

    def version(self) -> str:
        return f"llama-cpp-python {llama_cpp.__version__}"

    def _configure(self, settings: Mapping[str, Any]) -> None:
        if self._llama:
            self._llama.close()
        lookup, threads = settings.get("lookup"), self._setup["threads"]
        self._llama = llama_cpp.Llama(
            self._path,
            n_ctx=self._context,
            n_threads=threads,
            n_threads_batch=threads,
            n_gpu_layers=-1 if self._setup["device"] == "cuda" else 0,
            flash_attn=settings["flash_attn"],
            use_mmap=settings["use_mmap"],
            draft_model=LlamaPromptLookupDecoding(3, lookup) if lookup else None,
            logits_all=bool(lookup),
            no_perf=True,
            verbose=False,
        )
        self._settings = settings

    def run(
        self, prompt: Any, ids: list[int], limit: int, settings: Mapping[str, Any]
    ) -> Measurement:
        if settings != self._settings:
            self._configure(settings)
        sampling = self._setup["sampling"]
        self._llama.reset()  # or it would reuse the last prompt's cache
        self._llama.set_seed(sampling["seed"] % 2**31)
        answer, marks, start = [], [], time.perf_counter()
        for token in self._llama.generate(
            ids,
            temp=sampling["temperature"],
            top_k=sampling["top_k"],
            top_p=sampling["top_p"],
            min_p=sampling["min_p"],
            repeat_penalty=sampling["repetition_penalty"],
        ):
            marks.append(time.perf_counter())
            answer.append(int(token))
            if token in self._ends or len(answer) == limit:
                break
        return Measurement(answer, marks[0] - start, marks[-1] - marks[0], len(answer) - 1)
