"""Starts a worker, and serves a Gradio page within the limits of docs/deploying.md."""

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from dssd.errors import InputError
from dssd.records.saved import MAX_BYTES
from dssd.serving import defaults
from dssd.serving.backend import Backend, Offer
from dssd.serving.engine_cache import EngineCache
from dssd.serving.gradio_internals import Housekeeping
from dssd.serving.request_filter import RequestFilter
from dssd.serving.worker import MAX_WAITING, Worker

MAX_EVENTS = 4 * MAX_WAITING


def start_worker(
    model: str | None, pack: str | None, drafters: Sequence[str]
) -> tuple[Worker, Offer]:
    """`model` comes first in its list, and `pack` is that model's."""
    if zero_gpu := os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true"):
        import spaces  # noqa: F401 (it must patch torch before anything imports that)
    models = defaults.models(zero_gpu or _has_gpu(), first=model)
    offer = Offer({models[0]: pack} if pack else {})
    if drafters:
        from dssd.drafters.custom import load_drafters

        offer = Offer(offer.packs, load_drafters(drafters))
    budget, seconds = defaults.memory_budget(), defaults.max_seconds()
    backend: Backend = EngineCache(budget, offer, measure_batches=True)
    if zero_gpu:
        from dssd.serving.zero_gpu import ZeroGpu

        backend = ZeroGpu(budget, offer, seconds)
    return Worker(backend, models, seconds), offer


def _has_gpu() -> bool:
    """torch takes seconds to import, so the page waits for it only where there is a driver."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def launch(
    page: gr.Blocks,
    housekeeping: Housekeeping,
    files: Sequence[Path],
    port: int | None,
    **options: Any,
) -> None:
    """On loopback, unless Gradio's own variables say otherwise. Only these `files` are served."""
    middleware = [
        Middleware(RequestBodyLimitMiddleware, max_body_size=3 * MAX_BYTES // 2),
        Middleware(RequestFilter, files=[path.as_posix() for path in files]),
    ]
    try:
        page.queue(max_size=MAX_EVENTS, api_open=False).launch(
            server_port=port,
            allowed_paths=list(map(str, files)),
            app_kwargs={"middleware": middleware, "lifespan": housekeeping.lifespan},
            ssr_mode=False,
            enable_monitoring=False,
            run_history=False,
            max_threads=MAX_EVENTS,  # Gradio runs no more events than this, though ours need none
            max_file_size=1,  # saved runs come as calls, so nothing is written to disk
            prevent_thread_lock=True,
            **options,
        )
    except OSError as error:
        which = f"port {port}" if port else "its port"
        raise InputError(
            f"The demo cannot listen on {which}. Choose another with --port."
        ) from error
