"""What the API's endpoint yields. docs/api.md describes it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dssd.errors import InputError
from dssd.records.generation import Generation
from dssd.serving.job import JobRequest
from dssd.serving.watch import watch
from dssd.serving.worker import Worker

FIGURES = ("text", "ids", "sources", "finish_reason", "seed", "decode_tokens_per_s")
COMPARISON = ("speedup", "end_to_end_speedup", "identical", "drifted")


async def messages(worker: Worker, asked: JobRequest) -> AsyncGenerator[dict[str, Any], None]:
    sent = 0
    async with aclosing(watch(worker, asked)) as ticks:
        async for status in ticks:
            rounds = status.rounds[sent:]
            sent += len(rounds)
            pieces = [piece for each in rounds if not each.plain for piece in each.pieces]
            if not status.over:
                yield {"pieces": pieces, "ahead": status.ahead}
            elif status.generation and not (status.error or status.cancelled):
                yield {"pieces": pieces, "ahead": 0, "stats": _statistics(status.generation)}
            else:
                if pieces:
                    yield {"pieces": pieces, "ahead": 0}
                raise InputError(status.error or "The request was stopped.")


def _statistics(run: Generation) -> dict[str, Any]:
    figures = {name: getattr(run, name) for name in (*FIGURES, *COMPARISON)}
    return {**run.stats, "prompt_tokens": len(run.prompt_ids), **figures}
