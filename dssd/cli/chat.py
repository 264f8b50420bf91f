"""`dssd chat`."""

import argparse
import signal
import sys
from collections.abc import Iterator
from typing import Any

from prompt_toolkit import PromptSession
from rich.console import Console

from dssd.cli import terminal
from dssd.cli.arguments import LOADING, answer_options, given, keep_own_drafters
from dssd.decoding.stream import Stream
from dssd.engine import Engine
from dssd.errors import InputError
from dssd.text.messages import with_system

HELP = "Ctrl-C stops an answer. /clear starts a new conversation, and /exit or Ctrl-D leaves."


def run(args: argparse.Namespace) -> None:
    options, system = {"max_new_tokens": None} | answer_options(args), vars(args).get("system")
    with terminal.progress_bars(keep=False) as progress:
        engine = Engine.load(args.model, progress=progress, **given(args, LOADING))
    keep_own_drafters(options, engine.drafters)
    engine.stream(with_system("Hi", system), **options)  # so that a bad setting is refused now
    base = "This is a base model, so it continues each text by itself. " * (not engine.setup.chat)
    print(base + HELP, file=sys.stderr)

    turns: list[dict[str, Any]] = []
    for line in _lines():
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            turns = []
        elif line.strip():
            asked = [*turns, {"role": "user", "content": line}]
            try:
                prompt = with_system(asked, system) if engine.setup.chat else line
                turns = [
                    *asked,
                    {"role": "assistant", "content": _show(engine.stream(prompt, **options))},
                ]
            except InputError as error:  # the conversation stays as it was
                print(f"dssd: {terminal.printable(str(error))}", file=sys.stderr)


def _lines() -> Iterator[str]:
    """On a terminal, with editing and history, and a pasted text as one turn."""
    if not sys.stdin.isatty():
        yield from (
            line.decode(errors="surrogateescape").rstrip("\r\n") for line in sys.stdin.buffer
        )
        return
    session: PromptSession[str] = PromptSession("\n> ", prompt_continuation="  ")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _show(stream: Stream) -> str:
    """Write an answer as it comes. Returns as much of it as came."""
    out, text = Console(), ""
    before = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        for round_ in stream:
            terminal.write_pieces(out, round_.pieces)
            text += round_.said
    finally:
        signal.signal(signal.SIGINT, before)
        print(flush=True)
    figures = terminal.summary(stream.generation) if stream.generation else "Stopped."
    Console(stderr=True).print(figures, style="dim", soft_wrap=True)
    return text
