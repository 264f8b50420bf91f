"""`dssd demo`."""

import argparse

import app
from dssd.errors import check_number


def run(args: argparse.Namespace) -> None:
    if args.port is not None:
        check_number("--port", args.port, int, least=1, most=65535)
    if args.pack not in (None, "none"):
        from dssd.pack.finding import named_pack  # which imports torch

        named_pack(args.pack)
    app.main(args.model, args.pack, args.port, args.custom_drafters)
