"""A benchmark's report: the cells of its tables, and a page with charts."""

from collections.abc import Mapping
from typing import Any

import static
from render.markup import fill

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


def report_html(report: Mapping[str, Any]) -> str:
    return fill("files", "report", report, cells, static.styles())
