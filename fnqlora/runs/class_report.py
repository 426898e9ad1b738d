"""A classifier's part of the report, from the figures of `evaluate/figures.py`."""

import html
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnqlora.runs import charts
from fnqlora.runs.page import paragraph, table

_OPEN = 15  # classes that are shown without a click, the weakest first
_LARGEST_MATRIX, _FEW = 100, 20  # classes
_LONGEST_PROMPT, _LONGEST_LABEL = 400, 32  # characters


def sections(found: dict[str, Any], whose: str) -> Iterator[str]:
    yield "<h2>Classification</h2>"
    yield paragraph(_summary(found, whose))

    yield "<h3>Precision, recall and F1 by class, the weakest first</h3>"
    header = ["Class", "Precision", "Recall", "F1", "Rows"]
    classes = [
        [row["label"], *(f"{row[name]:.2f}" for name in ("precision", "recall", "f1")), row["rows"]]
        for row in sorted(found["classes"], key=lambda row: (row["f1"], -row["rows"]))
    ]
    yield table(header, classes[:_OPEN])
    if rest := classes[_OPEN:]:
        yield f"<details><summary>The other {len(rest):,} classes</summary>{table(header, rest)}</details>"

    yield "<h3>The commonest confusions</h3>"
    yield _or_none(["In the data", "Predicted", "Rows"], [list(row.values()) for row in found["confusions"][:10]])
    yield "<h3>Confusion matrix</h3>"
    yield from _matrix(**found["matrix"])
    yield "<h3>Accuracy against coverage</h3>"
    yield paragraph(["If only rows of at least some confidence are answered, and the others are left to a person."])
    yield f'<div class="narrow">{charts.coverage(found["coverage"])}</div>'
    yield "<h3>Invalid outputs of free generation</h3>"
    yield _or_none(["Output", "Rows"], [list(row.values()) for row in found["invalid_outputs"]])
    yield "<h3>The worst rows: wrong, and most confident</h3>"
    wrong = [
        [Path(place).name, prompt._replace(text=_cut(prompt.text, _LONGEST_PROMPT)), *labels, f"{confidence:.2f}"]
        for place, prompt, *labels, confidence in map(dict.values, found["worst"])
    ]
    yield _or_none(["Row", "Prompt", "In the data", "Predicted", "Confidence"], wrong)


def _summary(found: dict[str, Any], whose: str) -> Iterator[str]:
    low, high = found["interval"]
    yield f"Held to the training labels, {whose} has an accuracy of {found['accuracy']:.1%}"
    yield f"on {found['rows']:,} held-out rows (95% interval {low:.1%} to {high:.1%}),"
    yield f"and a macro F1 of {found['macro_f1']:.3f}. Generating freely it has {found['free_accuracy']:.1%},"
    yield f"and {found['invalid']:,} of its outputs are no label."


def _matrix(labels: list[str], rows: list[list[int]]) -> Iterator[str]:
    """A cell is the darker the more of its row it has."""
    yield paragraph(["A row is a class in the data, and a column a prediction."])
    shown = list(range(len(labels)))
    if len(labels) > _LARGEST_MATRIX:
        mistakes = [sum(rows[i]) + sum(row[i] for row in rows) - 2 * rows[i][i] for i in shown]
        shown = sorted(sorted(shown, key=lambda i: -mistakes[i])[:_LARGEST_MATRIX])
        yield paragraph([f"These are the {_LARGEST_MATRIX} classes with the most mistakes."])

    def cell(i: int, j: int) -> str:
        if not (count := rows[i][j]):
            return "<td>"
        colour = f"rgba({'31,119,180' if i == j else '214,39,40'},{0.15 + 0.55 * count / sum(rows[i]):.2f})"
        title = html.escape(f"{labels[i]} as {labels[j]}")
        return f'<td style="background:{colour}" title="{title}">{count}'

    names = {i: html.escape(_cut(labels[i], _LONGEST_LABEL)) for i in shown}
    head = "".join(f"<th><span>{name}</span>" for name in names.values())
    body = "".join(f"<tr><th>{names[i]}" + "".join(cell(i, j) for j in shown) for i in shown)
    kind = "matrix few" if len(shown) <= _FEW else "matrix"
    yield f'<div class="wide"><table class="{kind}"><thead><tr><th>{head}<tbody>{body}</table></div>'


def _or_none(header: list[str], rows: list[list[Any]]) -> str:
    return table(header, rows) if rows else "<p>None.</p>"


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}..."
