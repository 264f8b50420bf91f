"""Fills in what runs that were saved by DSSD 0.3 lack."""

from collections.abc import Sequence
from dataclasses import replace

from dssd.records.generation import Generation
from dssd.records.parts import Origin

LONGEST_MATCH = 12  # of that release's copy drafter
WINDOW = 40_000  # tokens that are searched, which bounds the time for a file of any size


def with_origins(run: Generation) -> Generation:
    """A copied token's origin is taken to be the newest of its longest matches."""
    if all(round_.origins or "copy" not in round_.sources for round_ in run.rounds):
        return run
    letters: dict[int, str] = {}

    def as_text(ids: Sequence[int]) -> str:
        """A character for each token, so that `rfind` can search them."""
        return "".join(letters.setdefault(id_, chr(len(letters) % 0x110000)) for id_ in ids)

    prompt = as_text([token.id for token in run.inputs.tokens])
    written = prompt + as_text(run.ids)
    predicted = prompt + as_text([token.id for token in run.inputs.prediction])

    def origin(at: int) -> Origin | None:
        for matched in range(min(at, LONGEST_MATCH), 0, -1):
            for part, text, end in (
                ("answer", written, at),
                ("prediction", predicted, len(predicted)),
            ):
                found = text.rfind(written[at - matched : at + 1], max(0, end - WINDOW), end)
                if found >= 0 and (place := found + matched) < len(prompt):
                    return Origin("prompt", place, matched)
                if found >= 0:
                    return Origin(part, place - len(prompt), matched)  # type: ignore[arg-type]
        return None

    rounds, first = [], len(prompt)
    for round_ in run.rounds:
        sources = enumerate(round_.sources, first)
        if "copy" in round_.sources and not round_.origins:
            found = tuple(origin(at) if source == "copy" else None for at, source in sources)
            round_ = replace(round_, origins=found)
        rounds.append(round_)
        first += len(round_.ids)
    return replace(run, rounds=tuple(rounds))
