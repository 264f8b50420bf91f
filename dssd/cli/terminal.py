"""What the command line shows: progress bars, streamed text and a run's figures."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from rich import progress as bars
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from dssd.progress import Progress
from dssd.records.generation import Generation
from dssd.records.parts import Piece
from render.sources import describe

STYLES = {
    "copy": Style(color="cyan"),
    "head": Style(color="yellow", underline=True),
    "star": Style(color="magenta", italic=True),
    "phrase": Style(color="blue", bold=True),
    "draft": Style(color="red", underline=True, italic=True),
    "grammar": Style(color="green", bold=True),
}
# A terminal would obey these, so it is shown their pictures instead.
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}
_CONTROLS |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)


def style_of(source: str) -> Style | None:
    """All other sources are those of a user's own drafters."""
    return None if source == "model" else STYLES.get(source, Style(color="green", underline=True))


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


@contextmanager
def progress_bars(keep: bool) -> Iterator[Progress]:
    """A bar for each stage, on standard error. With `keep`, they stay, and a log gets lines."""
    console = Console(stderr=True)
    console.quiet = not console.is_terminal
    columns = bars.Progress.get_default_columns()
    tasks: dict[str, bars.TaskID] = {}
    logged: set[tuple[str, int]] = set()
    with bars.Progress(
        *columns,
        bars.TimeElapsedColumn(),
        console=console,
        transient=not keep,
        refresh_per_second=4,
    ) as display:

        def report(stage: str, fraction: float) -> None:
            if stage not in tasks:
                tasks[stage] = display.add_task(stage, total=1)
            display.update(tasks[stage], completed=fraction)
            if keep and console.quiet and (stage, int(10 * fraction)) not in logged:
                logged.add((stage, int(10 * fraction)))
                with suppress(OSError):  # the work is worth more than its log
                    print(f"{stage}: {fraction:.0%}", file=sys.stderr, flush=True)

        yield report


def write_pieces(console: Console, pieces: Iterable[Piece]) -> None:
    """Coloured on a terminal. Anything else gets the exact text, in UTF-8."""
    if console.is_terminal:
        parts = (Segment(printable(text), style_of(source)) for text, source in pieces)
        console.print(Segments(parts), soft_wrap=True)
    else:
        sys.stdout.buffer.write("".join(text for text, _ in pieces).encode())
        sys.stdout.buffer.flush()


def summary(run: Generation) -> Text:
    stats, text = run.stats, Text()
    for source in run.possible_sources:
        label = describe(source, run.exit_layer).label
        share = stats["by_source"].get(source, 0) / stats["tokens"]
        text.append(label, style_of(source)).append(f" {share:.0%}   ")
    text.append(f"\nTokens: {stats['tokens']} ({run.finish_reason})")
    if run.seed is not None:
        text.append(f", seed {run.seed}")
    if stats["passes"]:
        text.append(
            f", {run.decode_tokens_per_s:.1f} a second, {stats['tau']:.2f} per verification"
        )
    if run.ar is not None:
        if run.speedup is not None:
            text.append(f"\nSpeedup: {run.speedup:.2f}x", "bold")
            text.append(f" over {run.ar.decode_tokens_per_s:.1f} tokens a second")
            text.append(f", {run.ar.stats['passes']} → {stats['passes']} passes")
        verdict = ("✓ identical", "green") if run.identical else ("✗ outputs differ", "red")
        text.append("\n").append(*verdict)
        if run.drifted:
            text.append(
                "\nThe machine's speed changed between the runs, so the speedup may be off."
            )
    return text
