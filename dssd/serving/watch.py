"""Follows a job from an event loop."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from dssd.records.status import JobStatus
from dssd.serving.job import Job, JobRequest
from dssd.serving.worker import Worker

# Seconds between updates. Each costs a browser on the same machine 25 to 45 ms, which a run on the
# processor would otherwise have.
GPU_TICK, CPU_TICK, WAITING_TICK = 0.1, 0.3, 0.5


def _pause(status: JobStatus) -> float:
    if status.header is None:
        return WAITING_TICK
    return CPU_TICK if status.header.setup.threads else GPU_TICK


async def watch(worker: Worker, asked: JobRequest) -> AsyncGenerator[JobStatus, None]:
    """Yields the job's status until it is over. If the reader leaves, the job is cancelled.

    It yields even when nothing is new, since Gradio notices a closed connection only then.
    """
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    job = Job(asked, wake=lambda: loop.is_closed() or loop.call_soon_threadsafe(woken.set))
    try:
        await asyncio.to_thread(worker.submit, worker.claim(job))
        while True:
            woken.clear()
            yield (status := worker.status(job))
            if status.over:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), _pause(status))
    finally:
        job.cancel()
