"""What the tour takes from a run: one round to follow, and that round's attention mask."""

from dataclasses import dataclass

from dssd.records.generation import Generation
from dssd.records.parts import Round

MOST_DRAFTS = 9  # that can be drawn beside their mask


@dataclass(frozen=True)
class Row:
    text: str
    source: str
    sees: tuple[int, ...]  # the rows of its ancestors, and last its own
    kept: bool


@dataclass(frozen=True)
class Lesson:
    number: int
    round: Round
    before: str  # the end of the text that is already cached
    rows: list[Row]

    def children(self, parent: int) -> list[int]:
        """With any that was kept first, so that the accepted path is one straight line."""
        found = (number for number, row in enumerate(self.rows) if row.sees[-2:-1] == (parent,))
        return sorted(found, key=lambda number: not self.rows[number].kept)


def _clarity(round_: Round) -> tuple[int, ...]:
    """Best with drafts both kept and rejected, a fork, a few rows and several sources."""
    drafts, kept = len(round_.tree), len(round_.path) - 1
    forks = len({node.parent for node in round_.tree}) < drafts
    return 0 < kept < drafts, forks, -abs(kept - 2), -abs(drafts - 5), len(set(round_.drafted))


def lesson(run: Generation) -> Lesson | None:
    """None if no round has a tree that is small enough."""
    small = [n for n, each in enumerate(run.rounds) if n and 0 < len(each.tree) <= MOST_DRAFTS]
    if not small:
        return None
    number = max(small, key=lambda n: _clarity(run.rounds[n]))
    round_ = run.rounds[number]
    *earlier, last = (text for each in run.rounds[:number] for text in each.texts)
    rows = [Row(last, "model", (0,), True)]
    for own, node in enumerate(round_.tree, 1):
        rows.append(Row(node.text, node.source, (*rows[node.parent].sees, own), own in round_.path))
    return Lesson(number, round_, "".join(earlier[-8:]).lstrip(), rows)
