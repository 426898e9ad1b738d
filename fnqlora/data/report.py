"""A dataset's counts, in words."""

from fnqlora.data.dataset import Dataset
from fnqlora.data.stats import Stats


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(dataset: Dataset) -> str:
    noun = "pair" if dataset.holds_pairs else "example"
    tokens, targets = int(dataset.lengths.sum()), int(dataset.target_counts.sum())
    return f"{counted(len(dataset), noun)}, {counted(tokens, 'token')}, {counted(targets, 'target')}"


def tallies(stats: Stats) -> list[str]:
    """What was dropped, cut or noted, each with the first place where it happened."""
    lines = []
    for verb, group in (("Dropped", stats.dropped), ("Cut", stats.cut), ("Note on", stats.noted)):
        for reason, (rows, source, place) in group.items():
            where = f"{stats.sources[source]}, {place}" if len(stats.sources) > 1 else place
            lines.append(f"{verb} {counted(rows, 'row')}: {reason} (first at {where})")
    return lines + [f"Note on {stats.sources[t.source]}: {note}" for note, t in stats.file_notes.items()]


def summary(dataset: Dataset) -> list[str]:
    """The short form that `fnqlora train` prints."""
    stats = dataset.stats
    names = ", ".join(stats.sources[:3]) + (f" and {len(stats.sources) - 3} more" * (len(stats.sources) > 3))
    template = f", template: {stats.template}" if stats.template else ""
    shapes = " + ".join(stats.shapes)
    return [f"{names}: {counted(stats.rows, 'row')}, shape: {shapes}{template}", size(dataset), *tallies(stats)]
