"""A benchmark's report, for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from dssd.bench.records import DRAFTING, PLAIN
from dssd.terminal import harmless

COLUMNS = {
    "tokens_per_s": ("Tokens/s", "{:.1f}"),
    "speedup": ("Speedup", "{:.2f}x"),
    "speedup_quartiles": ("Median (middle half)", "{0[2]:.2f} ({0[1]:.2f}-{0[3]:.2f})"),
    "tau": ("Tau", "{:.2f}"),
    "first_token_seconds": ("First token", "{:.2f} s"),
    "end_to_end_speedup": ("End to end", "{:.2f}x"),
    "peak_mb": ("Peak MB", "{:,.0f}"),
}


def cells(figures: Mapping[str, Any], lead: bool) -> dict[str, str]:
    """One row of a table, by the titles of its columns."""
    columns = COLUMNS | ({"dssd_lead": ("DSSD's lead", "{:.2f}x")} if lead else {})
    row = {
        title: "-" if figures[key] is None else form.format(figures[key])
        for key, (title, form) in columns.items()
    }
    return row | {"Same text": f"{figures['identical']}/{figures['prompts']}"}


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
        table.add_row(Text(harmless(name)), *cells(figures, lead).values())
    return table


def tables(report: Mapping[str, Any]) -> Iterator[RenderableType]:
    setup, contenders = report["setup"], report["contenders"]
    machine = ", ".join([setup["hardware"], setup["kernels"], *setup["peers"]])
    yield Text(harmless(f"{setup['model']} on {machine}\n"), "bold")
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
            yield Text(f"{name}: {', '.join([each['about'], *chosen])}", "dim")
    yield Text("\nVerdict", "bold")
    for line in report["verdict"]:
        yield Text(f"- {line}")
