"""`dssd demo`."""

import argparse

import app
from dssd.cli.arguments import full_path
from dssd.errors import check_number


def run(args: argparse.Namespace) -> None:
    if args.port is not None:
        check_number("--port", args.port, int, least=1, most=65535)
    if args.pack is not None:
        from dssd.pack.stored import Pack  # which imports torch

        Pack.load(full_path(args.pack))
    app.main(args.model, args.pack, args.port, args.custom_drafters)
