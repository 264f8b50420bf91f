"""The `dssd` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

from dssd import defaults
from dssd.arguments import full_path, make_parser
from dssd.errors import InputError
from dssd.files import check_writable, write_atomically

LOADING = ("device", "draft_model", "pack", "max_context")


def _demo(args: argparse.Namespace) -> None:
    import app

    app.main()


def _read_text(file: str | int, name: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", closefd=isinstance(file, str)) as opened:
            return opened.read()
    except UnicodeDecodeError as error:
        raise InputError(f"The {name} is not UTF-8 text: {error.reason}.") from error
    except OSError as error:
        raise InputError(f"Cannot read the {name} from {file}: {error.strerror}.") from error


def _read_prompt(given: str | None) -> str:
    if given not in (None, "-"):
        return str(given)
    if given is None and sys.stdin.isatty():
        raise InputError("Give a prompt, or pipe one in.")
    return _read_text(sys.stdin.fileno(), "prompt")


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if name in args}


def _check_outputs(args: argparse.Namespace, *names: str) -> None:
    """Before any work, and so that no file is written over an input or another output."""
    taken = [*map(full_path, _given(args, ("prompts", "prediction_file")).values())]
    for name, path in _given(args, names).items():
        if path.is_dir() or path in taken:
            raise InputError(f"--{name} needs a file of its own, not {path}.")
        check_writable(path.parent)
        taken.append(path)


def _generate(args: argparse.Namespace) -> None:
    prompt: Any = _read_prompt(args.prompt)
    if "prediction_file" in args:
        args.prediction = _read_text(args.prediction_file, "prediction")
    args.compare = args.compare or "html" in args  # a replay needs both runs

    _check_outputs(args, "html", "save")

    from rich.console import Console

    from dssd import Engine, save_run, terminal
    from dssd.options import Options
    from render import run_html
    from render.sources import describe

    options = _given(args, Options.names())
    if "allow_reserved" in args:
        options["reserved"] = args.allow_reserved
    if args.system is not None:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    with terminal.progress_bars(keep=False) as progress:
        engine = Engine.load(args.model, progress=progress, **_given(args, LOADING))
    stream, out = engine.stream(prompt, **options), Console()
    for round_ in stream:
        if not round_.plain:
            terminal.write_pieces(out, round_.pieces)
    print()

    run, err = stream.generation, Console(stderr=True)
    if run and run.inputs.dropped:
        print(
            f"The tokenizer dropped {run.inputs.dropped[:40]!r} from the prompt.", file=sys.stderr
        )
    if run and "save" in args:
        save_run(run, args.save)
    if run and "html" in args:
        write_atomically(args.html, run_html(run).encode())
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
    if "json" in args:
        write_atomically(args.json, f"{json.dumps(report, indent=2)}\n".encode())
    if "html" in args:
        write_atomically(args.html, report_html(report).encode())
    console = Console(width=None if sys.stdout.isatty() else 120)
    for part in tables(report):
        console.print(part)
    if report["prompts"]["unfinished"]:
        raise KeyboardInterrupt


def _train(args: argparse.Namespace) -> None:
    from dssd import terminal
    from dssd.training.train import train

    names = ("out", "minutes", "tokens", "steps", "prompts", "start_from", "keep_corpus", *LOADING)
    with terminal.progress_bars(keep=True) as progress:
        pack, folder = train(args.model, progress=progress, **_given(args, names))
    for layer, fit in pack.exits.items():
        shares = f"{fit.top_1:.0%} for the first choice, {fit.top_4:.0%} within four"
        print(f"Held-out accuracy at exit layer {layer}: {shares}.")
    print(terminal.harmless(f"Saved the pack in {folder}"))
    if pack.user_prompts:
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
        COMMANDS[args.command](args)
    except InputError as error:
        from dssd.terminal import harmless

        print(f"dssd: {harmless(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Run the same command to go on." if args.command == "train" else ""
        print(f"\nStopped.{hint}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has had enough; keep the last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
