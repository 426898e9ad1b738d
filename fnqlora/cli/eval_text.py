"""What `fnqlora eval` prints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fnqlora.evaluate import built_in

_SHOWN, _WIDTH = 3, 100  # wrong answers, and characters of each text
_LISTED, _CLASSES = 5, 100  # of confusions and invalid outputs; of classes, the weakest first
_MATRIX = 12  # the most classes whose matrix fits a terminal


def table(results: Mapping[str, Mapping[str, float]]) -> Iterator[str]:
    names = list(list(results.values())[-1])
    names = [name for name in names if name != "exact_match" or "exact-match" not in names]
    rows = (
        [row, *(_number(name, found[name]) if name in found else "" for name in names)]
        for row, found in results.items()
    )
    yield from _columns([["", *(name.replace("exact_match", "exact match") for name in names)], *rows])


def details(found: Mapping[str, Any], whose: str) -> Iterator[str]:
    if (headline := found.get("headline")) and headline["interval"]:
        low, high = (_number(headline["metric"], end) for end in headline["interval"])
        name = headline["metric"].replace("exact_match", "exact match")
        yield f"The {whose}'s {name} has a 95% interval of {low} to {high}."
    if by_class := found.get("classification"):
        yield from _classification(by_class)
    if wrong := (by_class or found).get("worst"):
        order = "first" if wrong[0]["confidence"] is None else "most confident"
        yield from ("", f"The {whose}'s {order} wrong answers:")
        for row in wrong[:_SHOWN]:
            asked, expected, given = (_quoted(row[name]) for name in ("prompt", "reference", "prediction"))
            sure = "" if row["confidence"] is None else f" ({row['confidence']:.2f})"
            reference = f"\n    expected {expected}" if row["reference"] else ""
            yield f"  {row['place']}: {asked}{reference}\n    got      {given}{sure}"


def tasks(results: Mapping[str, Any]) -> Iterator[str]:
    def cell(found: Mapping[str, Any]) -> str:
        return f"{found['value']:.4f}" + ("" if found["stderr"] is None else f" +- {found['stderr']:.4f}")

    rows = [["", *results, *["change"] * (len(results) > 1)]]
    for task, metrics in next(iter(results.values())).items():
        for metric in metrics:
            found = [side[task][metric] for side in results.values()]
            change = [f"{found[1]['value'] - found[0]['value']:+.4f}"] if len(found) > 1 else []
            rows.append([f"{task} {metric}", *map(cell, found), *change])
    yield from _columns(rows)


def _classification(found: Mapping[str, Any]) -> Iterator[str]:
    classes = sorted(found["classes"], key=lambda row: (row["f1"], -row["rows"]))
    rows = (
        [_short(row["label"]), *(f"{row[x]:.2f}" for x in ("precision", "recall", "f1")), row["rows"]]
        for row in classes
    )
    yield from ("", f"Accuracy {found['accuracy']:.1%}, macro F1 {found['macro_f1']:.3f}. By class, the weakest first:")
    yield from _columns([["", "precision", "recall", "F1", "rows"], *list(rows)[:_CLASSES]])
    if len(classes) > _CLASSES:
        yield f"--json has the other {len(classes) - _CLASSES:,}."
    if found["confusions"]:
        yield from ("", "The commonest confusions:")
        for row in found["confusions"][:_LISTED]:
            yield f"  {row['rows']:4,}  {_short(row['reference'])} -> {_short(row['prediction'])}"
    yield ""
    yield from _matrix(**found["matrix"])
    if points := found["coverage"]:
        yield from ("", "Accuracy against coverage:")
        rows = (
            [f"confidence >= {x['confidence']:.3f}", f"{x['coverage']:.0%}", f"{x['accuracy']:.1%}"] for x in points
        )
        yield from _columns([["", "coverage", "accuracy"], *list(rows)[:: -(-len(points) // _LISTED)]])
    yield from (
        "",
        f"Invalid outputs of free generation, which are no label: {found['invalid']:,} of {found['rows']:,}",
    )
    yield from (f"  {row['rows']:4,}  {_quoted(row['output'])}" for row in found["invalid_outputs"][:_LISTED])


def _matrix(labels: list[str], rows: list[list[int]]) -> Iterator[str]:
    if len(labels) > _MATRIX:
        yield "The confusion matrix is too wide for a terminal. --json has it, and so has a run's report."
        return
    yield "Confusion matrix, with a column for each prediction:"
    named = [f"{number} {_short(label)}" for number, label in enumerate(labels, 1)]
    numbers = [*range(1, len(rows) + 1), *["other"] * (len(labels) > len(rows))]
    yield from _columns([["", *numbers], *([name, *row] for name, row in zip(named, rows, strict=False))])


def _number(metric: str, value: float) -> str:
    is_a_share = metric.replace("_", "-").partition("/")[0] in built_in.REWARDS
    return f"{value:.1%}" if is_a_share else f"{value:.4f}"


def _columns(rows: Sequence[Sequence[Any]]) -> Iterator[str]:
    """The first is flush left, and the others flush right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        yield f"{first:{widths[0]}}" + "".join(
            f"{cell:>{width + 3}}" for cell, width in zip(rest, widths[1:], strict=True)
        )


def _quoted(text: str) -> str:
    return repr(text[:_WIDTH] + "..." * (len(text) > _WIDTH))


def _short(label: str) -> str:
    return label if label.isprintable() and len(label) <= _WIDTH else _quoted(label)
