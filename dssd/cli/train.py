"""`dssd train`."""

import argparse

from dssd.cli import terminal
from dssd.cli.arguments import LOADING, given
from dssd.training.train import train


def run(args: argparse.Namespace) -> None:

    names = ["out", "minutes", "tokens", "steps", "start_from", "keep_corpus", *LOADING]
    names += "prompts", "system", "chat_template_kwargs"
    with terminal.progress_bars(keep=True) as progress:
        pack, folder = train(args.model, progress=progress, **given(args, names))
    for layer, fit in pack.exits.items():
        shares = f"{fit.top_1:.0%} for the first choice, {fit.top_4:.0%} within four"
        print(f"Held-out accuracy at exit layer {layer}: {shares}.")
    if not pack.head:
        print("This model runs through transformers, so its pack has phrases and no exit head.")
    print(terminal.printable(f"Saved the pack in {folder}"))
    if pack.private:
        print("It holds text from your prompts. Share it only where you would share them.")
    print("Pass that folder as --pack." if "out" in args else "The model will use it from now on.")
