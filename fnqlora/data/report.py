"""A dataset's counts, in words."""

from fnqlora.data import marked
from fnqlora.data.dataset import Dataset
from fnqlora.data.stats import Stats, Tally


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(dataset: Dataset) -> str:
    images, image_tokens = dataset.image_facts[:, :2].sum(0).tolist()
    shown = f", {counted(images, 'image')} in {counted(image_tokens, 'token')}" * dataset.has_images
    if dataset.holds_prompts:
        return f"{counted(len(dataset), 'prompt')}, {counted(int(dataset.lengths.sum()), 'token')}{shown}"
    noun = "pair" if dataset.holds_pairs else "example"
    if dataset.stats.marked:
        good = int(dataset.extras[marked.COLUMN].sum())
        shown += f", {good:,} marked good and {len(dataset) - good:,} bad"
    if prompts := int((dataset.target_counts == 0).sum()):
        shown += f", {prompts:,} with only a prompt"
    tokens, targets = int(dataset.lengths.sum()), int(dataset.target_counts.sum())
    return f"{counted(len(dataset), noun)}, {counted(tokens, 'token')}, {counted(targets, 'target')}{shown}"


def tallies(stats: Stats) -> list[str]:
    """What was dropped, cut or noted, each with the first place where it happened."""

    def first_at(tally: Tally) -> str:
        return f"{stats.sources[tally.source]}, {tally.place}" if len(stats.sources) > 1 else tally.place

    lines = []
    for verb, group in (("Dropped", stats.dropped), ("Cut", stats.cut), ("Note on", stats.noted)):
        lines += [f"{verb} {counted(t.rows, 'row')}: {reason} (first at {first_at(t)})" for reason, t in group.items()]
    alike: dict[Tally, list[str]] = {}
    for name, tally in stats.unused.items():
        alike.setdefault(tally, []).append(repr(name))
    for tally, names in alike.items():
        lines.append(f"Note on {counted(tally.rows, 'row')}: not used: {', '.join(names)} (first at {first_at(tally)})")
    return lines + [f"Note on {stats.sources[t.source]}: {note}" for note, t in stats.file_notes.items()]


def on_bad_replies(stats: Stats) -> list[str]:
    were_dropped = any(reason.endswith(marked.DROPPED_AS_BAD) for reason in stats.dropped)
    return [marked.TO_LEARN_FROM_THEM] if were_dropped and not stats.marked else []


def removals(dataset: Dataset) -> list[str]:
    return [f"Removed {counted(number, 'example')}: {reason}" for reason, number in dataset.removed.items()]


def as_json(dataset: Dataset) -> dict[str, dict[str, int]]:
    """How many rows were dropped and cut, by reason."""
    stats = dataset.stats
    dropped, cut = ({reason: tally.rows for reason, tally in group.items()} for group in (stats.dropped, stats.cut))
    return {"dropped": dropped | dict(dataset.removed), "cut": cut}


def summary(dataset: Dataset) -> list[str]:
    """The short form that `fnqlora train` prints."""
    stats = dataset.stats
    names = ", ".join(stats.sources[:3]) + (f" and {len(stats.sources) - 3} more" * (len(stats.sources) > 3))
    template = f", template: {stats.template}" if stats.template else ""
    shapes = " + ".join(stats.shapes)
    read = f"{names}: {counted(stats.rows, 'row')}, shape: {shapes}{template}"
    return [read, size(dataset), *tallies(stats), *on_bad_replies(stats), *removals(dataset)]


def of_held_out(train: Dataset, held_out: Dataset | None) -> list[str]:
    """One that was read apart from the training set has counts of its own."""
    if held_out is None:
        return []
    held_out_tallies = [] if held_out.stats is train.stats else tallies(held_out.stats)
    return [f"Held out: {line}" for line in (size(held_out), *held_out_tallies)]
