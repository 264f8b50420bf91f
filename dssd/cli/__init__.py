"""The `dssd` command. Each subcommand is a module, imported only to run, so help comes at once."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dssd.cli.arguments import make_parser
from dssd.errors import InputError
from dssd.files import read_text
from dssd.startup import collect_garbage_rarely
from dssd.text.template import parse_options


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    collect_garbage_rarely()
    try:
        if "chat_template_kwargs" in args:
            args.chat_template_kwargs = parse_options(args.chat_template_kwargs)
        if "json_schema" in args and not args.json_schema.lstrip().startswith("{"):
            args.json_schema = read_text(args.json_schema, "The schema")
        import_module(f"dssd.cli.{args.command}").run(args)
        sys.stdout.flush()
    except InputError as error:
        from dssd.cli.terminal import printable

        print(f"dssd: {printable(str(error))}", file=sys.stderr)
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
