"""The `dssd` command's arguments."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dssd import __version__
from dssd.errors import InputError
from dssd.files import check_writable, is_stream
from dssd.serving import defaults

# For `Engine.load`.
LOADING = ("device", "kernels", "draft_model", "pack", "custom_drafters", "max_context")
SMALLEST_OUTPUT = 1000  # bytes


def full_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _names(text: str) -> list[str]:
    return [] if text == "none" else [name.strip() for name in text.split(",")]


def _exit_layer(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _draft_model(text: str) -> str | bool:
    return False if text == "none" else text


def _add_answer_options(command: argparse.ArgumentParser, length: str) -> None:
    add = command.add_argument
    add("-n", "--max-new-tokens", type=int, metavar="N", help=length)
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--min-p", type=float, metavar="P", help="sample among those P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="1 is none")
    add("--frequency-penalty", type=float, metavar="X", help="for each time that a token came (0)")
    add("--presence-penalty", type=float, metavar="X", help="for a token that came at all (0)")
    add("--seed", type=int, help="for sampling (a random one)")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")
    about = "of copy, head, phrase, draft, grammar; or none"
    add("--drafters", type=_names, metavar="LIST", help=about)
    about = "where the head leaves the model (auto)"
    add("--exit-layer", type=_exit_layer, metavar="N", help=about)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dssd", description="Speculative decoding: the text of plain decoding, sooner."
    )
    parser.add_argument("--version", action="version", version=f"dssd {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    demo = commands.add_parser("demo", help="serve the page")
    demo.set_defaults(custom_drafters=[])
    add = demo.add_argument
    add("-m", "--model", help="Hub id or folder: the model that the page opens on")
    add("--pack", help="that model's pack; a private one has to be named here")
    add("--port", type=int, metavar="N", help="the port to listen on (7860, or the next free one)")

    # An option that is not given is left out, so the engine's own default applies.
    generate, chat, serve, bench, train = (
        commands.add_parser(name, help=about, argument_default=argparse.SUPPRESS)
        for name, about in (
            ("generate", "answer a prompt"),
            ("chat", "hold a conversation in the terminal"),
            ("serve", "serve the OpenAI API"),
            ("bench", "measure what drafting gains on your prompts"),
            ("train", "make a pack of drafters for a model"),
        )
    )
    generate.set_defaults(compare=False)
    add = generate.add_argument
    add("prompt", nargs="?", default=None, help="read from standard input if left out")
    _add_answer_options(generate, "the length limit (256)")
    _add_answer_options(chat, "the length limit (the rest of the context)")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--compare", action="store_true", help="also time plain decoding, and compare the ids")
    add(
        "--html",
        type=full_path,
        metavar="FILE",
        help="also write the replay and inspector; implies --compare",
    )
    add("--save", type=full_path, metavar="FILE", help="also save the run as JSON, for the page")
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

    add = bench.add_argument
    add(
        "prompts",
        nargs="?",
        help="a JSON or CSV file, or text with a prompt a line (twelve of ours)",
    )
    add("--count", type=int, metavar="N", help="use N prompts, evenly from each task (all)")
    add("-n", "--max-new-tokens", type=int, metavar="N", help="the length limit (128)")
    add("--seed", type=int, help="for sampling (0)")
    add("--peers", action="store_true", help="add transformers and llama.cpp")
    add("--ablate", action="store_true", help="show what each drafter and exit layer adds")
    add("--only", type=_names, metavar="LIST", help="of those, keep these, as in no-head,llama*")
    add("--transformers-count", type=int, metavar="N", help="it is slow: give it only N prompts")
    add("--assistant", metavar="MODEL", help="the peers' draft model (DSSD's)")
    add("--llama-server", metavar="PROGRAM", help="llama.cpp's server (the one on PATH)")
    add("--json", type=full_path, metavar="FILE", help="also save the figures")
    add("--html", type=full_path, metavar="FILE", help="also write a report with charts")

    add = serve.add_argument
    add("--host", default="127.0.0.1", help="any but loopback needs an --api-key (%(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes a free one (%(default)s)")
    add("--api-key", action="append", default=[], metavar="KEY", help="may be repeated")

    for command in (generate, chat, serve, bench):
        add = command.add_argument
        add(
            "-m",
            "--model",
            default=defaults.models()[0],
            help="Hub id, folder or GGUF file, and any :TYPE (%(default)s)",
        )
        add("--draft-model", type=_draft_model, metavar="MODEL", help="or none (the pack's)")
        add("--pack", help="a pack's folder or Hub repository, a model whose pack to use, or none")
        add("--max-context", type=int, metavar="N", help="tokens of prompt and answer together")

    for command in (generate, chat, bench):
        add = command.add_argument
        add("-t", "--temperature", type=float, metavar="T", help="0, the default, is greedy")
        add("--json-schema", metavar="SCHEMA", help="hold answers to this: JSON, or a file of it")
        about = "the tuned ones where there are any, or else transformers (auto)"
        add("--kernels", choices=("auto", "reference", "transformers"), help=about)

    for command in (demo, generate, chat, serve, bench):
        command.add_argument(
            "--drafter",
            action="append",
            dest="custom_drafters",
            metavar="MODULE:CLASS",
            help="add a drafter of your own; may be repeated",
        )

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
    add = deploy.add_argument
    add("space", metavar="USER/SPACE")
    about = "for a new Space: zero (ZeroGPU, the default), or the Hub's name, as in cpu-basic"
    kind = deploy.add_mutually_exclusive_group().add_argument
    kind("--hardware", default="zero", metavar="NAME", help=about)
    about = "only the recordings and the tour, with no server: free for every account"
    kind("--static", dest="hardware", action="store_const", const="static", help=about)
    add("--private", action="store_true", help="for a new Space")
    add("--update", action="store_true", help="write over the files of a Space that exists")
    add("--dry-run", type=full_path, metavar="DIR", help="write the files to this folder instead")

    for command in (generate, chat, serve, bench, train):
        command.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (auto)")
    for command in (generate, chat, bench, train):
        add = command.add_argument
        add("--system", metavar="TEXT", help="a system message")
        about = """arguments for the chat template, as in '{"enable_thinking": false}'"""
        add("--chat-template-kwargs", metavar="JSON", help=about)
    return parser


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: vars(args)[name] for name in names if name in args}


def answer_options(args: argparse.Namespace) -> dict[str, Any]:
    """For `Engine.stream`, checked as far as that needs no model."""
    from dssd.decoding.options import Options  # here, so that help waits for no import

    options = given(args, Options.model_fields)
    if "allow_reserved" in args:
        options["reserved"] = args.allow_reserved
    Options.parse(options)
    return options


def keep_own_drafters(options: dict[str, Any], loaded: Iterable[str]) -> None:
    """--drafters narrows down the built-in ones only."""
    from dssd.drafters.protocol import SOURCES

    if "drafters" in options:
        options["drafters"] += [name for name in loaded if name not in SOURCES]


def check_outputs(args: argparse.Namespace, *names: str) -> None:
    """Before any work, and so that no file is written over an input or another output."""
    inputs = given(args, ("prompts", "prediction_file")).values()
    taken = [full_path(name).resolve() for name in inputs]
    for name, path in given(args, names).items():
        if is_stream(path):
            continue
        if path.is_dir() or path.resolve() in taken:
            raise InputError(f"--{name} needs a file of its own, not {path}.")
        check_writable(path.resolve().parent, SMALLEST_OUTPUT)
        taken.append(path.resolve())
