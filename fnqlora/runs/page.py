"""The parts of a self-contained HTML page."""

import base64
import html
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora.io import files

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
h3 { font-size: 1rem; margin: 1.5rem 0 .3rem } details { margin-top: 1rem } summary { cursor: pointer }
svg { width: 100%; height: auto } table { border-collapse: collapse } .narrow svg { max-width: 36rem }
td, th { text-align: left; vertical-align: top; padding: .15rem 1.5rem .15rem 0; border-bottom: 1px solid #e4e4e4 }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4rem; max-width: 24rem }
td img { max-height: 8rem; max-width: 12rem; margin: .2rem .3rem .2rem 0; border: 1px solid #e4e4e4 }
.wide { overflow-x: auto }
.matrix td, .matrix th { font: 10px/12px system-ui, sans-serif; padding: 0; border: 1px solid #f0f0f0; min-width: 10px }
.matrix td { text-align: center; vertical-align: middle; white-space: nowrap; font-size: 9px }
.matrix th { text-align: right; vertical-align: middle; white-space: nowrap; border: 0; padding-right: .4rem }
.matrix thead th { vertical-align: bottom; padding: 0 0 .4rem; text-align: center }
.matrix thead span { writing-mode: vertical-rl; transform: rotate(180deg) }
.matrix tbody tr:hover th { font-weight: bold }
.few td, .few th { font-size: 13px; line-height: 2rem; min-width: 2rem }
"""


class Illustrated(NamedTuple):
    """A table's cell."""

    text: str
    thumbnails: Sequence[bytes]  # as JPEG


def write(path: Path, sections: list[str]) -> None:
    title = html.escape(path.resolve().parent.name)
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    files.write_text(path, "\n".join([head, f"<h1>{title}</h1>", *sections, "</html>\n"]))


def paragraph(sentences: Iterable[str]) -> str:
    return f"<p>{html.escape(' '.join(sentences))}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def text(value: Any) -> str:
        return "\n".join(map(text, value)) if isinstance(value, list) else "" if value is None else str(value)

    def cell(value: Any) -> str:
        if not isinstance(value, Illustrated):
            return f"<td>{html.escape(text(value))}"
        sources = (base64.b64encode(each).decode() for each in value.thumbnails)
        images = "".join(f'<img alt="An image of this row" src="data:image/jpeg;base64,{each}">' for each in sources)
        return f"<td>{images and f'<div>{images}</div>'}{html.escape(value.text)}"

    cells = ("<tr>" + "".join(map(cell, row)) for row in rows)
    return "<table><tr>" + "".join(f"<th>{html.escape(name)}" for name in header) + "".join(cells) + "</table>"
