"""Every row of some files, in order, each with what it asks. Nothing is kept in memory or cached."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from fnqlora.data import column_templates, companions, recognition, shapes, sources, unread
from fnqlora.data.config import DataConfig
from fnqlora.data.images import columns, marks, pictures
from fnqlora.data.messages import Chat, turn
from fnqlora.data.readers.common import PlacedRows, ReadOptions
from fnqlora.data.rows import BadRow, Fields, Passage, as_row
from fnqlora.data.shapes import Prompt, RowShape, TokenIds


class Question(NamedTuple):
    place: str
    columns: Mapping[Any, Any]
    asked: Chat | TokenIds | BadRow


def read(
    config: DataConfig, trained_on: Collection[str] = (), note: Callable[[str], None] = lambda text: None,
    model_sees: bool = False,
) -> Iterator[Question]:  # fmt: skip
    """Beside the prompts of GRPO, it reads preference pairs, a `text` column, token ids, and a document's lines.

    Of several shapes that fit, it takes one that was `trained_on`, or else the one that training would.
    """
    others = [RowShape("text", ("text",), _text), *(shape for shape in shapes.SHAPES if shape.name == "token-ids")]
    candidates = [shape for shape in others if shape.name == config.shape] or recognition.candidates(config, "prompts")
    if config.shape == "auto" and config.prompt is None:
        pairs = [RowShape("preference", sides, partial(_prompt_of_pair, sides)) for sides in shapes.SIDES]
        candidates = [*pairs, *candidates, *others]
    column = next(iter(column_templates.placeholders(config.prompt)), "text")
    hidden = config.hidden
    for source in sources.resolve(config.path):
        shape, finder = None, columns.Finder(config, source.folder, model_sees)
        rows = source.read(ReadOptions(recognition.headers(candidates, config), config.encoding, note))
        for place, value in _by_line(rows, column):
            asked: Any = value
            try:
                if not isinstance(value, BadRow):
                    row = as_row(value, hidden)
                    images = finder.take(row)
                    shape = shape or _shape(row, images, candidates, config, trained_on)
                    asked = marks.attach(companions.add(shape.read(row), row, shape), images, source.folder)
                    unread.refuse_media(row, config.ignore)
            except BadRow as fault:
                asked = fault
            fields = pictures.without_content(value, keep_urls=True) if isinstance(value, Mapping) else {}
            yield Question(f"{source.name}, {place}", fields, asked.chat if isinstance(asked, Prompt) else asked)


def _shape(
    row: Fields,
    images: columns.ImageColumns,
    candidates: list[RowShape],
    config: DataConfig,
    trained_on: Collection[str],
) -> RowShape:
    recognition.check_prompt(config, images.declared)
    if images.names and config.prompt is None and config.shape == "auto":
        asking = {shape.name for shape in candidates if all(name in row for name in shape.needs)}
        is_captioned = recognition.CAPTIONS in trained_on
        if asking <= {"text"} if is_captioned else not asking and recognition.of_captions(row, config, "prompts"):
            return RowShape(recognition.CAPTIONS, (), partial(shapes.uncaptioned, None))
    return recognition.first_fitting(row, _by_preference(candidates, row, trained_on))


def _by_preference(candidates: list[RowShape], row: Fields, trained_on: Collection[str]) -> list[RowShape]:
    labelled = {shape.name for shape in shapes.SHAPES if all(name in row for name in shape.needs)} - {"text"}
    return sorted(candidates, key=lambda shape: (shape.name not in trained_on, shape.name not in labelled))


def _prompt_of_pair(sides: tuple[str, str], row: Fields) -> Prompt:
    chat = shapes.pair(sides, None, row).chosen
    return Prompt(chat._replace(turns=chat.turns[:-1]), True, None)


def _text(row: Fields) -> Prompt:
    return Prompt(Chat([turn("user", row.text("text"))]), False, None)


def _by_line(rows: PlacedRows, column: str) -> PlacedRows:
    """A document becomes a row for each line that is not blank."""
    rest, number = "", 0
    for place, value in rows:
        if not isinstance(value, Passage):
            yield place, value
            continue
        *lines, rest = (rest + value.text + "\n" * value.last).split("\n")
        for line in lines:
            number += 1
            if line.strip():
                yield f"line {number}", {column: line}
