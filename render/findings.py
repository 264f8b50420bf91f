"""What a compared run shows, in plain sentences."""

from collections.abc import Iterator

from dssd.records.generation import Generation
from render.figures import Work, readable, work_by_source
from render.sources import DRAFTERS


def _time(seconds: float) -> str:
    return readable(seconds, "seconds")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def findings(run: Generation) -> dict[str, list[str]]:
    """By heading."""
    assert run.ar
    found = {"The outputs differ": list(_difference(run, run.ar))}
    if run.speedup:
        analysis = _Analysis(run, run.ar, run.speedup)
        found["Where the time went"] = list(analysis.time())
        found["Which drafters paid"] = list(analysis.drafters())
        found["What limits the speedup"] = list(analysis.limits())
        found["What to try"] = list(analysis.advice())
    else:
        found["What to try"] = ["Ask for a longer answer. One token has no speed to compare."]
    return {heading: sentences for heading, sentences in found.items() if sentences}


def _difference(run: Generation, plain: Generation) -> Iterator[str]:
    if (at := run.first_difference) is None:
        return
    ours, theirs = (
        next(iter([f"“{text}”" for r in each.rounds for text in r.texts][at:]), "nothing")
        for each in (run, plain)
    )
    yield f"At token {at + 1:,}, DSSD wrote {ours} and plain decoding wrote {theirs}."
    if (gap := run.logit_gap) is not None:
        cause = "a near tie, which rounding can tip" if abs(gap) < 1e-2 else "more than rounding"
        yield f"Their logits are {abs(gap):.2g} apart. That is {cause}."


class _Analysis:
    def __init__(self, run: Generation, plain: Generation, speedup: float) -> None:
        self._run, self._speedup, self._stats = run, speedup, run.stats
        self._step = 1 / plain.decode_tokens_per_s  # seconds of a plain pass
        self._passes, self._total = self._stats["passes"], self._stats["decode_seconds"]
        self._rows = sum(self._stats["drafted"].values())
        plain_pass = plain.stats["verify_seconds"] / plain.stats["passes"]
        self._for_rows = max(0.0, self._stats["verify_seconds"] - self._passes * plain_pass)
        self._gains = self._account()

    def _account(self) -> dict[str, tuple[Work, float, float]]:
        """For each drafter: its work, the seconds that it saved, and those that it cost."""
        work = work_by_source(self._run)
        if "head" in work and (star := work.pop("star", None)):
            head = work["head"]
            drafted, accepted = head.drafted + star.drafted, head.accepted + star.accepted
            work["head"] = Work(drafted, accepted, head.seconds)
        row = self._for_rows / max(1, self._rows)
        return {
            DRAFTERS.get(source, source): (
                each,
                each.accepted * self._step,
                (each.seconds or 0) + each.drafted * row,
            )
            for source, each in work.items()
        }

    def time(self) -> Iterator[str]:
        run, stats, total = self._run, self._stats, self._total
        verifying, drafting = stats["verify_seconds"] / total, stats["draft_seconds"] / total
        yield (
            f"Decoding took {_time(total)}: {verifying:.0%} verifying, {drafting:.0%} drafting, "
            f"and {max(0, 1 - verifying - drafting):.0%} moving the cache and making text."
        )
        yield (
            f"A round gave {stats['tau']:.2f} tokens and cost {stats['tau'] / self._speedup:.2f} "
            f"plain passes. The first over the second is the speedup, {self._speedup:.2f}×."
        )
        yield (
            f"The first token took {_time(stats['first_token_seconds'])}, which speculation cannot "
            f"shorten. With it, the speedup is {readable(run.end_to_end_speedup, 'times')}."
        )

    def drafters(self) -> Iterator[str]:
        for name, (work, saved, cost) in self._gains.items():
            if not work.drafted:
                yield f"{name}: none of its drafts was worth a row. Asking cost {_time(cost)}."
            else:
                yield (
                    f"{name} {'paid' if saved > cost else 'did not pay'}: {work.accepted:,} of "
                    f"{_count(work.drafted, 'draft')} kept, which saved {_time(saved)}. Its "
                    f"drafting and its share of the extra rows cost {_time(cost)}."
                )
        if len(self._gains) > 1:
            yield (
                "A token counts for the drafter that was surest of it, and another may have found "
                "it too. To see one's whole worth, add a baseline and run without it."
            )

    def limits(self) -> Iterator[str]:
        tau, rounds = self._stats["tau"], self._run.rounds[1:]
        if self._speedup < 1:
            yield (
                f"This run was {1 - self._speedup:.0%} slower than plain decoding. It saved "
                f"{_count(self._stats['tokens'] - 1 - self._passes, 'pass')} and spent "
                f"{_time(self._stats['draft_seconds'] + self._for_rows)} on drafts and their rows."
            )
        barren = sum(len(round_.path) == 1 for round_ in rounds) / len(rounds)
        if self._speedup > 0.7 * tau:
            yield (
                f"Acceptance is the limit. If drafts were free, the speedup would be {tau:.2f}×. "
                f"{barren:.0%} of the passes kept no draft."
            )
        else:
            drafting = self._stats["draft_seconds"]
            yield (
                f"The cost of {'drafting' if drafting > self._for_rows else 'the extra rows'} is "
                f"the limit. If drafts were free, the speedup would be {tau:.2f}×. Drafting took "
                f"{_time(drafting)}, and {self._rows / len(rounds):.1f} more rows a pass took "
                f"{_time(self._for_rows)}."
            )
        if self._run.drifted:
            yield "The machine's speed changed between the two runs, so these times may be off."

    def advice(self) -> Iterator[str]:
        run = self._run
        if run.drifted or self._passes < 10:
            yield "Run it again" + (
                "." if run.drifted else " with a longer answer: few passes time badly."
            )
        for name, (_, saved, cost) in self._gains.items():
            if cost - saved > 0.01 * self._total:
                yield f"Turn off {name}. It cost {_time(cost - saved)} more than it saved."
        if "head" not in run.setup.drafters and run.setup.model:
            yield f"Give this model an exit head and phrases: dssd train {run.setup.model}"
        if unused := [
            DRAFTERS.get(d, d) for d in run.setup.drafters if d not in run.possible_sources
        ]:
            yield f"Turn on what this run left out: {', '.join(unused)}."
        if run.exit_layer:
            yield f"Try an earlier exit. Each draft now runs {run.exit_layer} layers."
        if run.seed is not None:
            yield "Lower the temperature. Sampled tokens are harder to draft."
        if not run.inputs.prediction:
            yield "If you know roughly what the answer will say, give that as the predicted output."
        if self._stats["first_token_seconds"] > self._total:
            yield "Shorten the prompt. Reading it took longer than writing the answer."
