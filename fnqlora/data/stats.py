"""What happened to the rows on their way to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fnqlora.data.images import placing

TALLIED = "dropped", "cut", "noted", "unused", "file_notes", "unless_read"  # of `Stats`


class Where(NamedTuple):
    source: int  # an index into `Stats.sources`, so that a cache entry outlives a file's name
    place: str  # "line 7", "row 3"


class Tally(NamedTuple):
    rows: int
    source: int  # of the first such row
    place: str


@dataclass
class Stats:
    """Counts over everything that was read. A view of a dataset shares its parent's."""

    sources: list[str] = field(default_factory=list)
    shapes: list[str] = field(default_factory=list)
    template: str | None = None  # its name
    template_source: str | None = None
    # What all conversations have, or "" where they differ or have none: a system turn, and tools as JSON.
    common: list[str] = field(default_factory=list)
    rows: int = 0
    marked: bool = False  # whether each reply was read as good or bad
    dropped: dict[str, Tally] = field(default_factory=dict)  # by reason
    cut: dict[str, Tally] = field(default_factory=dict)
    noted: dict[str, Tally] = field(default_factory=dict)  # rows that were kept, but deserve a look
    unused: dict[str, Tally] = field(default_factory=dict)  # by the field's name
    file_notes: dict[str, Tally] = field(default_factory=dict)
    headers: list[list[str]] = field(default_factory=list)  # each column's folded name, and how a table wrote it
    ignored: list[str] = field(default_factory=list)  # the names of `DataConfig.ignore` that some row had
    image_columns: list[str] = field(default_factory=list)
    placing: dict[str, Any] = field(default_factory=dict)  # what all conversations have: see `images/placing.py`
    # What is wrong unless the objective reads a column. A key is the column, a line break, and the fault.
    unless_read: dict[str, Tally] = field(default_factory=dict)

    def narrow_common(self, system: str, tools: str) -> None:
        seen = [system, tools]
        self.common = [a if a == b else "" for a, b in zip(self.common or seen, seen, strict=True)]


def count(tallies: dict[str, Tally], reason: str, where: Where, more: int = 1) -> None:
    rows, source, place = tallies.get(reason, (0, *where))
    tallies[reason] = Tally(rows + more, source, place)


def joined(parts: Sequence[Stats]) -> Stats:
    """The counts of several readings together."""
    whole = Stats()
    for part in parts:
        for group in TALLIED:
            tallies = getattr(whole, group)
            for reason, (rows, source, place) in getattr(part, group).items():
                count(tallies, reason, Where(len(whole.sources) + source, place), rows)
        whole.sources += part.sources
        whole.shapes = list(dict.fromkeys(whole.shapes + part.shapes))
        whole.headers += part.headers
        whole.ignored += part.ignored
        whole.image_columns += part.image_columns
        whole.placing = placing.narrowed(whole.placing, part.placing)
        whole.template = whole.template or part.template
        whole.template_source = whole.template_source or part.template_source
        whole.rows += part.rows
        whole.marked |= part.marked
        if part.common:
            whole.narrow_common(*part.common)
    return whole
