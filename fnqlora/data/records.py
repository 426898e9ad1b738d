"""A source's rows, read as their shape, with every field used or refused. Nothing here needs a tokenizer."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora.data import column_templates, companions, marked, recognition, shapes, suggestions, unread, verdicts
from fnqlora.data.config import DataConfig
from fnqlora.data.images import columns, marks
from fnqlora.data.messages import Chat
from fnqlora.data.readers.common import ReadOptions
from fnqlora.data.rows import (
    IMAGE_MARK,
    BadColumn,
    BadRow,
    Fields,
    Passage,
    as_number,
    as_row,
    fold,
    is_null,
    without_indices,
)
from fnqlora.data.shapes import Content, Prompt, RowShape, TokenIds
from fnqlora.data.sources import DataSource

_MARKS_A_BAD_REPLY = "is {!r}, which marks a bad reply that would be learned"
Decode = Callable[[list[int]], str]


class ParsedRow(NamedTuple):
    shape: str
    record: Content
    extras: list[float]
    columns: Mapping[Any, Any]  # the row itself
    content: list[str]  # what tells it from other rows, however a template words it
    ignored: Collection[str] = ()  # the names of `DataConfig.ignore` that it has
    unused: Collection[str] = ()  # the names of fields
    dropped: str | None = None  # why it is not to be learned
    unless_read: Mapping[str, str] = {}  # a fault by column, which a loss or a reward that reads the column clears
    image_columns: Collection[str] = ()


def read(
    source: DataSource, config: DataConfig, kind: shapes.Kind, note: Callable[[str], None],
    decode: Decode | None = None, model_sees: bool = False,
) -> Iterator[tuple[str, ParsedRow | BadRow]]:  # fmt: skip
    """Each row with its place."""
    recogniser, hidden = recognition.Recogniser(config, kind), config.hidden
    finder = columns.Finder(config, source.folder, model_sees)
    marker = marked.Marker() if kind == "marked examples" else None
    for place, value in source.read(ReadOptions(recogniser.headers, config.encoding, note)):
        try:
            if isinstance(value, BadRow):
                raise value
            row = Fields({"text": value.text}) if isinstance(value, Passage) else as_row(value, hidden)
            images = columns.NONE if config.as_in_format_2 else finder.take(row)
            shape = recogniser.shape(row, images)
            parsed = _parse(value, row, shape, images, source.folder, config, decode, kind, marker)
            yield place, parsed._replace(dropped=None) if kind == "tasks" else parsed
        except BadRow as fault:
            yield place, fault


def kind_of(source: DataSource, config: DataConfig) -> shapes.Kind:
    """Pairs, if its columns and the settings allow."""
    if config.completion is not None or config.shape != "auto" or config.train_on_all:
        return "examples"
    headers = [*shapes.SIDES, *(shape.needs for shape in shapes.SHAPES)]
    rows = (row for _, row in islice(source.read(ReadOptions(headers, config.encoding, lambda note: None)), 10))
    first: Any = next((row for row in rows if isinstance(row, Mapping)), {})
    filled = {fold(name) for name, value in first.items() if not is_null(value)} - set(config.ignore)
    return "pairs" if recognition.holds_pairs(filled) else "examples"


def texts(record: Content) -> list[str]:
    """All that a model is shown of it, or is compared with."""
    if isinstance(record, Passage):
        return [record.text]
    found = []
    for chat in shapes.chats_of(record):
        for message, *_ in chat.turns:
            content = message["content"].replace(IMAGE_MARK, " ") if "images" in message else message["content"]
            found += [content, message.get("reasoning_content"), _json(message.get("tool_calls"))]
        found.append(_json(chat.tools))
    return [text for text in (*found, record.reference if isinstance(record, Prompt) else None) if text]


def _used(record: Content) -> unread.Used:
    messages = [turn.message for chat in shapes.chats_of(record) for turn in chat.turns]
    replies = [message for message in messages if message["role"] == "assistant"]
    said = {message.get(key) for message in replies for key in ("content", "reasoning_content")}
    said |= {record.reference} if isinstance(record, Prompt) else set()
    every = texts(record)
    return unread.Used([text for text in every if text not in said], [text for text in every if text in said])


def _json(value: Any) -> str | None:
    return json.dumps(value, ensure_ascii=False, default=str) if value else None


def _parse(
    value: Any, row: Fields, shape: RowShape, images: columns.ImageColumns, folder: Path, config: DataConfig,
    decode: Decode | None, kind: shapes.Kind, marker: marked.Marker | None,
) -> ParsedRow:  # fmt: skip
    record = shape.read(row)
    if isinstance(value, Passage) and shape.name == "text":
        record = value
    if not config.as_in_format_2:
        record = marks.attach(companions.add(record, row, shape), images, folder)
    elif marks.pictures_of(record):
        raise BadRow("the row has an image, and its run was begun without such rows.")
    _check_flags(record, config)
    extras = [as_number(row.require(fold(name)), name) for name in config.extras]
    dropped = None
    if marker:
        record, is_good = marker.take(record, row)
        extras.append(float(bool(is_good)))
        dropped = marked.NO_MARK if is_good is None else None
    if shape.name == "table":
        content = [column_templates.text_at(name, row, lists=True) for name in shape.needs]
    else:
        content = texts(record.chosen if isinstance(record, shapes.Pair) else record)
    parsed = ParsedRow(shape.name, record, extras, {} if isinstance(value, Passage) else value, content, row.ignored)
    parsed = parsed._replace(image_columns=images.filled, dropped=dropped)
    if kind == "examples or prompts" and isinstance(record, Prompt):
        return _as_the_whole_row(parsed, row, shape, config)
    return _with_leftovers(parsed, row, shape, config, decode)


def _as_the_whole_row(parsed: ParsedRow, row: Fields, shape: RowShape, config: DataConfig) -> ParsedRow:
    """Of a prompt that no reward will be given. Another column may be the reply that was meant."""
    left = unread.of(row, config.ignore, lambda: _used(parsed.record), layout_is_known=False)
    references = [name for name in shapes.REFERENCES if name in row and name not in shape.needs]
    spare = [name for name in (*left.names, *references) if str(row.values.get(name, "")).strip()]
    if replies := [name for name in spare if name == "assistant" or unread.belongs_to_a_reply(name)]:
        prompt, ignoring = config.prompt or f"{{{shape.needs[0]}}}", unread.ignoring(replies, config.ignore)
        use = f"To learn on it, pass `prompt={prompt!r}, completion='{{{replies[0]}}}'`"
        raise BadColumn(f"field {replies[0]!r} may be the reply. {use}. To sample one, pass {ignoring}.")
    if left.prose:
        raise _unused_prose(left.prose, row, shape, config, is_prompt=True)
    is_blank = column_templates.is_blank(config.prompt, row) and not marks.pictures_of(parsed.record)
    return parsed._replace(unused=dict.fromkeys(left.names), dropped="an empty user turn" if is_blank else None)


def _unused_prose(paths: list[str], row: Fields, shape: RowShape, config: DataConfig, is_prompt: bool) -> BadColumn:
    use = suggestions.how_to_use(paths, row, shape, config, is_prompt)
    return BadColumn(f"{use}. To leave it out, pass {unread.ignoring(paths, config.ignore)}.")


def _with_leftovers(
    parsed: ParsedRow, row: Fields, shape: RowShape, config: DataConfig, decode: Decode | None
) -> ParsedRow:
    """The fields of a prompt may yet be read by a reward, and `extras` by a loss."""
    record = parsed.record

    def used() -> unread.Used:
        return unread.Used([decode(record.ids)], []) if isinstance(record, TokenIds) and decode else _used(record)

    is_prompt = isinstance(record, Prompt)
    layout_is_known = not is_prompt and shape.name not in ("table", "text")
    if config.as_in_format_2:  # Its run met no fault, or else skipped the row.
        if config.skip_bad_rows and layout_is_known:
            _refuse_doubtful(unread.of(row, config.ignore, used, layout_is_known).doubtful, config)
        return parsed
    if column_templates.is_blank(config.prompt, row) and not marks.pictures_of(record):
        is_fixed = not column_templates.placeholders(config.prompt)
        parsed = parsed._replace(dropped="no image" if is_fixed else "an empty user turn")
    elif not is_prompt and column_templates.is_blank(config.completion, row):
        parsed = parsed._replace(dropped="an empty assistant turn")
    left = unread.of(row, config.ignore, used, layout_is_known)
    parsed = parsed._replace(unused=() if is_prompt else dict.fromkeys(left.names))
    if isinstance(record, Prompt):
        for name in row.values:
            row.get(name)  # which refuses a cell that cannot be read
        judging = [*left.bad, *(field.path for field in left.doubtful)] if record.reference else []
        faults = {path: f"field {path!r} marks the reference as bad. Take such rows out" for path in judging}
        faults |= {path: suggestions.how_to_use([path], row, shape, config, is_prompt) for path in left.prose}
        return parsed._replace(unless_read={column_templates.column_of(path): faults[path] for path in faults})
    if left.bad:
        return parsed._replace(dropped=f"{without_indices(left.bad[0])!r} {marked.DROPPED_AS_BAD}")
    _refuse_doubtful(left.doubtful + _numeric_verdicts(row, config), config)
    if left.prose and (decode or not isinstance(record, TokenIds)):
        raise _unused_prose(left.prose, row, shape, config, is_prompt)
    return parsed._replace(unless_read=dict(_bad_among_extras(row, config)))


def _refuse_doubtful(fields: list[unread.Field], config: DataConfig) -> None:
    if fields:
        fault = f"{_MARKS_A_BAD_REPLY.format(fields[0].value)}. {marked.TO_LEARN_FROM_THEM} "
        fault += "Or take them out, as `skip_bad_rows` does"
        raise unread.refusal(fields[0].path, fault, config.ignore)


def _numeric_verdicts(row: Fields, config: DataConfig) -> list[unread.Field]:
    """A `label` of 0 beside a column such as `category` is that class. Beside a `response` it judges it."""
    names = column_templates.placeholders(config.completion)
    if not any(unread.belongs_to_a_reply(name) and "label" not in name for name in names):
        return []
    spare = (unread.Field(name, name, value, 0) for name, value in row.values.items() if row.is_unread(name))
    return [field for field in spare if verdicts.may_be_bad(field.name, field.value, numbers_count=True)]


def _bad_among_extras(row: Fields, config: DataConfig) -> Iterator[tuple[str, str]]:
    for name in map(fold, config.extras):
        value = row.values[name]
        is_bad = verdicts.is_bad(name, value) or verdicts.may_be_bad(name, value, numbers_count=True)
        if is_bad and name not in row.paths_read:
            yield name, f"field {name!r} {_MARKS_A_BAD_REPLY.format(value)}. Take such rows out"


def _check_flags(record: Content, config: DataConfig) -> None:
    if isinstance(record, Chat) and not config.train_on_all:
        for number, (message, _, flag, _) in enumerate(record.turns, 1):
            if flag and message["role"] != "assistant":
                raise BadRow(
                    f"turn {number} ({message['role']}) is flagged to be learned, and only replies are. "
                    "Take the flag out, or pass `train_on_all`."
                )
