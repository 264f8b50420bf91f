"""`dssd serve`."""

import argparse
import math
import os
import socket
import sys
import time

import uvicorn

from dssd.cli import terminal
from dssd.errors import InputError, check_number
from dssd.serving import defaults
from dssd.serving.backend import Offer
from dssd.serving.engine_cache import EngineCache
from dssd.serving.job import Job, JobRequest
from dssd.serving.openai.access import is_loopback
from dssd.serving.openai.app import make_app
from dssd.serving.worker import Worker

CONVERSATIONS = 4  # that keep their caches, if they fit


def run(args: argparse.Namespace) -> None:
    keys = args.api_key or os.environ.get("DSSD_API_KEYS", "").split()
    if not all(key and key.isascii() and key.isprintable() and key == key.strip() for key in keys):
        raise InputError("An API key must be printable ASCII, and not empty.")
    if not (keys or is_loopback(args.host)):
        raise InputError(f"Others could reach {args.host}, so it needs an --api-key.")
    check_number("--port", args.port, int, least=0, most=65535)
    with _listen(args.host, args.port) as listener:
        app = make_app(_load(args), keys)
        host = f"[{args.host}]" if ":" in args.host else args.host
        address = f"http://{host}:{listener.getsockname()[1]}/v1"
        print(terminal.printable(f"Serving {args.model} at {address}"), file=sys.stderr, flush=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1, ws="none")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    return listener


def _load(args: argparse.Namespace) -> Worker:
    from dssd.drafters.custom import load_drafters  # here, so that a bad argument waits for nothing

    given = vars(args)
    if "max_context" in args:
        check_number("--max-context", args.max_context, int, least=2)
    packs = {args.model: args.pack} if "pack" in args else {}
    drafters = load_drafters(given.get("custom_drafters", ()))
    offer = Offer(packs, drafters, given.get("draft_model"), given.get("max_context"))
    engines = EngineCache(defaults.memory_budget(), offer, args.device, conversations=CONVERSATIONS)
    worker = Worker(engines, [args.model], defaults.max_seconds(math.inf), max_tokens=None)
    job = worker.submit(Job(JobRequest(args.model)))
    with terminal.progress_bars(keep=False) as progress:
        while not (status := worker.status(job)).over:
            if status.loading:
                progress(*status.loading)
            time.sleep(0.1)
    if status.error:
        raise InputError(status.error)
    return worker
