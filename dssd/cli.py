"""The `dssd` command. Each subcommand imports what it needs, so that help comes at once."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from dssd import defaults
from dssd.errors import InputError


def _demo(args: argparse.Namespace) -> None:
    import app

    app.main()


def _read_prompt(given: str | None) -> str:
    if given not in (None, "-"):
        return str(given)
    if given is None and sys.stdin.isatty():
        raise InputError("Give a prompt, or pipe one in.")
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as piped:
            return piped.read()
    except UnicodeDecodeError as error:
        raise InputError(f"The prompt is not UTF-8 text: {error.reason}.") from error


def _generate(args: argparse.Namespace) -> None:
    prompt: Any = _read_prompt(args.prompt)

    from rich.console import Console

    from dssd import Engine, terminal
    from dssd.options import Options
    from render.sources import describe

    options = {name: value for name, value in vars(args).items() if name in Options.names()}
    if args.system is not None:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    with terminal.progress_bars(keep=False) as progress:
        loading = {"device": args.device, "pack": args.pack, "max_context": args.max_context}
        engine = Engine.load(args.model, progress=progress, **loading)
    stream, out = engine.stream(prompt, **options), Console()
    for round_ in stream:
        if not round_.plain:
            terminal.write_pieces(out, round_.pieces)
    print()

    run, err = stream.generation, Console(stderr=True)
    if run and (err.is_terminal or args.compare):
        labels = {source: describe(source, run.exit_layer).label for source in run.possible_sources}
        err.print("", terminal.summary(run, labels), sep="\n", soft_wrap=True)


def _train(args: argparse.Namespace) -> None:
    from dssd import terminal
    from dssd.training.train import train

    names = ("out", "tokens", "steps", "device", "keep_corpus")
    given = {name: value for name, value in vars(args).items() if name in names}
    with terminal.progress_bars(keep=True) as progress:
        pack, folder = train(args.model, progress=progress, **given)
    first, four = pack.held_out["top_1"], pack.held_out["top_4"]
    print(f"Held-out accuracy: {first:.0%} for the first choice, {four:.0%} within four.")
    print(terminal.harmless(f"Saved the pack in {folder}"))
    print("Pass that folder as --pack." if "out" in given else "The model will use it from now on.")


def _drafter_names(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dssd", description="Speculative decoding: the text of plain decoding, sooner."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="serve the page").set_defaults(run=_demo)

    # An option that is not given is left out, so the engine's own default applies.
    generate = commands.add_parser(
        "generate", help="answer a prompt", argument_default=argparse.SUPPRESS
    )
    generate.set_defaults(run=_generate, compare=False, pack=None, max_context=None, system=None)
    add = generate.add_argument
    add("prompt", nargs="?", default=None, help="read from standard input if left out")
    add("-m", "--model", default=defaults.models()[0], help="Hub id or folder (%(default)s)")
    add("-n", "--max-new-tokens", type=int, metavar="N", help="the length limit (256)")
    add("-t", "--temperature", type=float, metavar="T", help="0, the default, is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--seed", type=int, help="for sampling (a random one)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--system", metavar="TEXT", help="a system message")
    add("--drafters", type=_drafter_names, metavar="LIST", help="copy, head, copy,head or none")
    add("--compare", action="store_true", help="also time plain decoding, and compare the ids")
    add("--pack", metavar="FOLDER", help="a pack made by dssd train --out")
    add("--max-context", type=int, metavar="N", help="tokens of prompt and answer together")

    train = commands.add_parser(
        "train", help="make an exit head for a model", argument_default=argparse.SUPPRESS
    )
    train.set_defaults(run=_train)
    add = train.add_argument
    add("model", help="Hub id or folder")
    add("--out", metavar="FOLDER", help="where to save the pack (where the model will find it)")
    add("--tokens", type=int, metavar="N", help="how much text the model writes (300000)")
    add("--steps", type=int, metavar="N", help="training steps (1000)")
    add("--keep-corpus", action="store_true", help="keep the text, to train again with it")

    for command in (generate, train):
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
