"""`dssd generate`."""

import argparse
import sys
from collections import deque
from typing import Any

from rich.console import Console

from dssd.cli import terminal
from dssd.cli.arguments import LOADING, answer_options, check_outputs, given, keep_own_drafters
from dssd.errors import InputError
from dssd.files import read_text, write_atomically
from dssd.records.generation import Generation
from dssd.records.saved import save_run
from dssd.text.messages import with_system
from render import run_html


def run(args: argparse.Namespace) -> None:
    prompt: Any = _read_prompt(args.prompt)
    if "prediction_file" in args:
        args.prediction = read_text(args.prediction_file, "The prediction")
    args.compare = args.compare or "html" in args  # a replay needs both runs

    check_outputs(args, "html", "save")

    options, prompt = answer_options(args), with_system(prompt, vars(args).get("system"))
    from dssd.engine import Engine  # here, so that a bad argument is refused first

    with terminal.progress_bars(keep=False) as progress:
        engine = Engine.load(args.model, progress=progress, **given(args, LOADING))
    if "html" in args or "save" in args:
        engine.measure_batches()
    keep_own_drafters(options, engine.drafters)
    stream, out = engine.stream(prompt, **options), Console()
    try:
        for round_ in stream:
            if not round_.plain:
                terminal.write_pieces(out, round_.pieces)
        print(flush=True)
    except OSError:  # as when the reader has had enough. The files are still wanted.
        if "save" in args or "html" in args:
            deque(stream, maxlen=0)
            _write_run(args, stream.generation)
        raise

    generation, err = stream.generation, Console(stderr=True)
    _write_run(args, generation)
    if generation and generation.inputs.dropped:
        print(
            f"The tokenizer dropped {generation.inputs.dropped[:40]!r} from the prompt.",
            file=sys.stderr,
        )
    if generation and (err.is_terminal or args.compare):
        err.print("", terminal.summary(generation), sep="\n", soft_wrap=True)


def _read_prompt(given: str | None) -> str:
    if given not in (None, "-"):
        return str(given)
    if given is None and sys.stdin.isatty():
        raise InputError("Give a prompt, or pipe one in.")
    return read_text(sys.stdin.fileno(), "The prompt")


def _write_run(args: argparse.Namespace, run: Generation | None) -> None:

    if run and "save" in args:
        save_run(run, args.save)
    if run and "html" in args:
        write_atomically(args.html, run_html(run).encode())
