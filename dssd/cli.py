"""The `dssd` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from dssd import defaults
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


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _check_outputs(args: argparse.Namespace, *names: str) -> None:
    """Before any work, and so that no file is written over an input or another output."""
    taken = [*map(_path, _given(args, ("prompts", "prediction_file")).values())]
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
        deploy.write_space(args.dry_run)
        print(f"Wrote the files of {args.space} to {args.dry_run}")
    else:
        print(f"Deployed to {deploy.deploy(args.space, args.hardware, args.private, args.update)}")


def _names(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def _exit_layer(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _draft_model(text: str) -> str | bool:
    return False if text == "none" else text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dssd", description="Speculative decoding: the text of plain decoding, sooner."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="serve the page").set_defaults(run=_demo)

    # An option that is not given is left out, so the engine's own default applies.
    generate, bench, train = (
        commands.add_parser(name, help=about, argument_default=argparse.SUPPRESS)
        for name, about in (
            ("generate", "answer a prompt"),
            ("bench", "measure what drafting gains on your prompts"),
            ("train", "make a pack of drafters for a model"),
        )
    )
    generate.set_defaults(run=_generate, compare=False, system=None)
    add = generate.add_argument
    add("prompt", nargs="?", default=None, help="read from standard input if left out")
    add("-n", "--max-new-tokens", type=int, metavar="N", help="the length limit (256)")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--seed", type=int, help="for sampling (a random one)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--system", metavar="TEXT", help="a system message")
    add("--drafters", type=_names, metavar="LIST", help="of copy, head, phrase, draft; or none")
    add(
        "--exit-layer", type=_exit_layer, metavar="N", help="where the head leaves the model (auto)"
    )
    add("--compare", action="store_true", help="also time plain decoding, and compare the ids")
    add(
        "--html",
        type=_path,
        metavar="FILE",
        help="also write the replay and inspector; implies --compare",
    )
    add("--save", type=_path, metavar="FILE", help="also save the run as JSON, for the page")
    add = generate.add_mutually_exclusive_group().add_argument
    add(
        "--reserved",
        choices=("ignore", "allow", "refuse"),
        help="what a typed <|im_end|> means (ignore)",
    )
    add(
        "--allow-reserved",
        action="append",
        metavar="TOKEN",
        help="allow this one and refuse others; may be repeated",
    )
    add = generate.add_mutually_exclusive_group().add_argument
    add("--prediction", metavar="TEXT", help="what you expect the answer to resemble")
    add("--prediction-file", metavar="FILE", help="the same, from a file")

    bench.set_defaults(run=_bench)
    add = bench.add_argument
    add("prompts", nargs="?", help="a .jsonl file, or text with a prompt a line (twelve of ours)")
    add("--count", type=int, metavar="N", help="use N prompts, evenly from each task (all)")
    add("-n", "--max-new-tokens", type=int, metavar="N", help="the length limit (128)")
    add("--seed", type=int, help="for sampling (0)")
    add("--peers", action="store_true", help="add transformers and llama.cpp")
    add("--ablate", action="store_true", help="show what each drafter and exit layer adds")
    add("--only", type=_names, metavar="LIST", help="of those, keep these, as in no-head,llama*")
    add("--transformers-count", type=int, metavar="N", help="it is slow: give it only N prompts")
    add("--assistant", metavar="MODEL", help="transformers' assistant (the draft model)")
    add("--json", type=_path, metavar="FILE", help="also save the figures")
    add("--html", type=_path, metavar="FILE", help="also write a report with charts")

    for command in (generate, bench):
        add = command.add_argument
        add("-m", "--model", default=defaults.models()[0], help="Hub id or folder (%(default)s)")
        add("-t", "--temperature", type=float, metavar="T", help="0, the default, is greedy")
        add("--draft-model", type=_draft_model, metavar="MODEL", help="or none (the pack's)")
        add("--pack", metavar="FOLDER", help="a pack made by dssd train --out")
        add("--max-context", type=int, metavar="N", help="tokens of prompt and answer together")

    train.set_defaults(run=_train)
    add = train.add_argument
    add("model", help="Hub id or folder")
    add("--out", metavar="FOLDER", help="where to save the pack (where the model will find it)")
    add("--minutes", type=float, metavar="M", help="take about this long")
    add("--tokens", type=int, metavar="N", help="text to write (300000, or what --minutes allows)")
    add("--steps", type=int, metavar="N", help="training steps (1000, or what --minutes allows)")
    add("--prompts", metavar="FILE", help="your own prompts for the model to answer, as in bench")
    add("--draft-model", metavar="MODEL", help="a smaller model that will draft beside the pack")
    add("--start-from", metavar="MODEL", help="begin with the head in this model's pack")
    add("--keep-corpus", action="store_true", help="keep the text, to train again with it")

    deploy = commands.add_parser("deploy", help="put the page on a Hugging Face Space")
    deploy.set_defaults(run=_deploy)
    add = deploy.add_argument
    add("space", metavar="USER/SPACE")
    add("--hardware", metavar="NAME", help="for a new Space: zero, or the Hub's name, as in l4x1")
    add("--private", action="store_true", help="for a new Space")
    add("--update", action="store_true", help="write over the files of a Space that exists")
    add("--dry-run", type=_path, metavar="DIR", help="write the files to this folder instead")

    for command in (generate, bench, train):
        command.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    defaults.collect_garbage_rarely()
    try:
        args.run(args)
    except InputError as error:
        from dssd.terminal import harmless

        print(f"dssd: {harmless(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = " Run the same command to go on." if args.run is _train else ""
        print(f"\nStopped.{hint}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader has had enough; keep the last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
