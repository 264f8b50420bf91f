"""`dssd bench`, and its report for a terminal."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from dssd.bench.records import DRAFTING, PLAIN, Plan
from dssd.bench.run import run_benchmark
from dssd.bench.verdict import next_step
from dssd.cli.arguments import LOADING, check_outputs, given
from dssd.cli.terminal import printable, progress_bars
from dssd.files import write_atomically
from render.report import cells, report_html


def run(args: argparse.Namespace) -> None:
    check_outputs(args, "json", "html")
    plan = Plan(**given(args, (f.name for f in fields(Plan))), loading=given(args, LOADING))
    with progress_bars(keep=True) as progress:
        report = run_benchmark(plan, progress)
    try:
        if "json" in args:
            write_atomically(args.json, f"{json.dumps(report, indent=2)}\n".encode())
        if "html" in args:
            write_atomically(args.html, report_html(report).encode())
    finally:  # a write that fails must not cost the figures
        console = Console(width=None if sys.stdout.isatty() else 120)
        for part in tables(report):
            console.print(part, soft_wrap=isinstance(part, Text))
        # The files name a folder only by its last part, and here the command should run as it is.
        console.print(Text(printable(f"\nNext: {next_step(report, plan.model)}")), soft_wrap=True)
    if report["prompts"]["unfinished"]:
        raise KeyboardInterrupt


def _table(heading: str, rows: Mapping[str, Mapping[str, Any]], lead: bool = False) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    table.add_column(heading, overflow="fold")
    for title in cells(next(iter(rows.values())), lead):
        table.add_column(
            title.replace(" (", "\n(") if "(" in title else title.replace(" ", "\n", 1),
            justify="right",
            no_wrap=True,
        )
    for name, figures in rows.items():
        table.add_row(Text(printable(name)), *cells(figures, lead).values())
    return table


def tables(report: Mapping[str, Any]) -> Iterator[RenderableType]:
    setup, contenders = report["setup"], report["contenders"]
    answer, *rest = map(printable, report["verdict"])
    yield Text(answer, "bold")
    yield Text("\n".join([*rest, ""]))
    machine = ", ".join([setup["hardware"], setup["kernels"], *setup["peers"]])
    yield Text(printable(f"{setup['model']} ({setup['weights']}) on {machine}\n"), "bold")
    if len(tasks := contenders[DRAFTING]["tasks"]) > 1:
        yield _table("DSSD by task", tasks)
        yield ""
    overall = {name: each["overall"] for name, each in contenders.items()}
    yield _table("All tasks", overall, lead=len(contenders) > 2)
    yield Text(
        f"\nSpeedups are over {PLAIN}, on the prompts that a contender ran. Same text counts the "
        "answers that equal its own plain decoding's.",
        "dim",
    )
    for name, each in contenders.items():
        if name not in (PLAIN, DRAFTING):
            peer = name.startswith(("llama.cpp", "transformers"))
            chosen = [f"{key}={value}" for key, value in each["settings"].items() if peer]
            yield Text(printable(f"{name}: {', '.join([each['about'], *chosen])}"), "dim")
    yield ""
    for line in report["notes"]:
        yield Text(printable(f"- {line}"))
