"""The `dssd` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from dssd import defaults
from dssd.arguments import full_path, make_parser
from dssd.errors import InputError, check_number
from dssd.files import check_writable, is_stream, read_text, write_atomically
from dssd.generation import Generation
from dssd.text.messages import with_system
from dssd.text.template import parse_options

LOADING = ("device", "draft_model", "pack", "max_context")
SMALLEST_OUTPUT = 1000  # bytes


def _demo(args: argparse.Namespace) -> None:
    if args.port is not None:
        check_number("--port", args.port, int, least=1, most=65535)
    if args.pack is not None:
        from dssd.pack import Pack

        Pack.load(full_path(args.pack))

    import app

    app.main(args.model, args.pack, args.port)


def _read_prompt(given: str | None) -> str:
    if given not in (None, "-"):
        return str(given)
    if given is None and sys.stdin.isatty():
        raise InputError("Give a prompt, or pipe one in.")
    return read_text(sys.stdin.fileno(), "The prompt")


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if name in args}


def _check_outputs(args: argparse.Namespace, *names: str) -> None:
    """Before any work, and so that no file is written over an input or another output."""
    inputs = _given(args, ("prompts", "prediction_file")).values()
    taken = [full_path(name).resolve() for name in inputs]
    for name, path in _given(args, names).items():
        if is_stream(path):
            continue
        if path.is_dir() or path.resolve() in taken:
            raise InputError(f"--{name} needs a file of its own, not {path}.")
        check_writable(path.resolve().parent, SMALLEST_OUTPUT)
        taken.append(path.resolve())


def _write_run(args: argparse.Namespace, run: Generation | None) -> None:
    from dssd import save_run
    from render import run_html

    if run and "save" in args:
        save_run(run, args.save)
    if run and "html" in args:
        write_atomically(args.html, run_html(run).encode())


def _generate(args: argparse.Namespace) -> None:
    prompt: Any = _read_prompt(args.prompt)
    if "prediction_file" in args:
        args.prediction = read_text(args.prediction_file, "The prediction")
    args.compare = args.compare or "html" in args  # a replay needs both runs

    _check_outputs(args, "html", "save")

    from rich.console import Console

    from dssd import Engine, terminal
    from dssd.options import Options
    from render.sources import describe

    options = _given(args, Options.model_fields)
    if "allow_reserved" in args:
        options["reserved"] = args.allow_reserved
    prompt = with_system(prompt, vars(args).get("system"))
    Options.parse(options)  # before the model loads
    with terminal.progress_bars(keep=False) as progress:
        engine = Engine.load(args.model, progress=progress, **_given(args, LOADING))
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

    run, err = stream.generation, Console(stderr=True)
    _write_run(args, run)
    if run and run.inputs.dropped:
        print(
            f"The tokenizer dropped {run.inputs.dropped[:40]!r} from the prompt.", file=sys.stderr
        )
    if run and (err.is_terminal or args.compare):
        labels = {source: describe(source, run.exit_layer).label for source in run.possible_sources}
        err.print("", terminal.summary(run, labels), sep="\n", soft_wrap=True)


def _bench(args: argparse.Namespace) -> None:
    from rich.console import Console

    from dssd import terminal
    from dssd.bench.records import Plan
    from dssd.bench.run import run_benchmark
    from dssd.bench.tables import tables
    from render.views import report_html

    _check_outputs(args, "json", "html")
    plan = Plan(**_given(args, (f.name for f in fields(Plan))), loading=_given(args, LOADING))
    with terminal.progress_bars(keep=True) as progress:
        report = run_benchmark(plan, progress)
    try:
        if "json" in args:
            write_atomically(args.json, f"{json.dumps(report, indent=2)}\n".encode())
        if "html" in args:
            write_atomically(args.html, report_html(report).encode())
    finally:  # a write that fails must not cost the figures
        console = Console(width=None if sys.stdout.isatty() else 120)
        for part in tables(report):
            console.print(part)
    if report["prompts"]["unfinished"]:
        raise KeyboardInterrupt


def _train(args: argparse.Namespace) -> None:
    from dssd import terminal
    from dssd.training.train import train

    names = ["out", "minutes", "tokens", "steps", "start_from", "keep_corpus", *LOADING]
    names += "prompts", "system", "chat_template_kwargs"
    with terminal.progress_bars(keep=True) as progress:
        pack, folder = train(args.model, progress=progress, **_given(args, names))
    for layer, fit in pack.exits.items():
        shares = f"{fit.top_1:.0%} for the first choice, {fit.top_4:.0%} within four"
        print(f"Held-out accuracy at exit layer {layer}: {shares}.")
    print(terminal.harmless(f"Saved the pack in {folder}"))
    if pack.private:
        print("It holds text from your prompts. Share it only where you would share them.")
    print("Pass that folder as --pack." if "out" in args else "The model will use it from now on.")


def _deploy(args: argparse.Namespace) -> None:
    from dssd import deploy

    deploy.check_name(args.space)
    if args.dry_run:
        deploy.write_space(args.dry_run, args.hardware)
        print(f"Wrote the files of {args.space} to {args.dry_run}")
    else:
        print(f"Deployed to {deploy.deploy(args.space, args.hardware, args.private, args.update)}")


COMMANDS = {
    "demo": _demo,
    "generate": _generate,
    "bench": _bench,
    "train": _train,
    "deploy": _deploy,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    defaults.collect_garbage_rarely()
    try:
        if "chat_template_kwargs" in args:
            args.chat_template_kwargs = parse_options(args.chat_template_kwargs)
        COMMANDS[args.command](args)
        sys.stdout.flush()
    except InputError as error:
        from dssd.terminal import harmless

        print(f"dssd: {harmless(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Run the same command to go on." if args.command == "train" else ""
        print(f"\nStopped.{hint}", file=sys.stderr)
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails
        if isinstance(error, BrokenPipeError):  # the reader has had enough
            return 141
        place = f"use {error.filename}" if error.filename else "write"
        print(f"dssd: Cannot {place}: {error.strerror or error}.", file=sys.stderr)
        return 2
    return 0
