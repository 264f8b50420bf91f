"""Follows a job from an event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from dssd.serving.job import Job, Order
from dssd.serving.worker import Worker

# Seconds between updates. Each costs a browser on the same machine some 25 ms, which a run on the
# processor would otherwise have.
GPU_TICK, CPU_TICK, WAITING_TICK = 0.1, 0.2, 0.5


def _pause(job: Job) -> float:
    if job.request is None:
        return WAITING_TICK
    return CPU_TICK if job.request.setup.threads else GPU_TICK


async def watch(worker: Worker, order: Order) -> AsyncGenerator[tuple[Job, bool], None]:
    """Yields the job and whether it is over. If the reader leaves, the job is cancelled.

    It yields even when nothing is new, since Gradio notices a closed connection only then.
    """
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    job = Job(order, wake=lambda: loop.is_closed() or loop.call_soon_threadsafe(woken.set))
    try:
        await asyncio.to_thread(worker.submit, worker.claim(job))
        while not job.over:
            woken.clear()
            yield job, False
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), _pause(job))
        yield job, True
    finally:
        job.cancel()
