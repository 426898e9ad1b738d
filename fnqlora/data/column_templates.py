"""Templates over a row's columns, such as "Sort: {text}", which may reach inside one, as "{answers.text[0]}" does."""

import re
from collections.abc import Collection, Mapping

from fnqlora.data.rows import BadRow, Fields, as_text, fold, is_list, kind, parse_cell

PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}')
_STEP = re.compile(r"[^.\[\]]+")
_INDEX = re.compile(r"-?[0-9]{1,9}")


def placeholders(template: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(fold(name) for name in PLACEHOLDER.findall(template or "") if name))


def split(template: str) -> tuple[list[str], list[str]]:
    """The texts around its placeholders, and the placeholders' names as they are spelled."""
    texts, names, position = [""], [], 0
    for match in PLACEHOLDER.finditer(template):
        texts[-1] += template[position : match.start()]
        if match[1]:
            names.append(match[1])
            texts.append("")
        else:
            texts[-1] += match[0][0]
        position = match.end()
    texts[-1] += template[position:]
    return texts, names


def replaced(template: str, by_name: Mapping[str, str]) -> str:
    """With these texts in the place of some placeholders."""
    return PLACEHOLDER.sub(lambda match: by_name.get(fold(match[1]), match[0]) if match[1] else match[0], template)


def column_of(placeholder: str) -> str:
    """The one that it reaches into."""
    return re.split(r"[.\[]", placeholder)[0] or placeholder


def is_among(placeholder: str, columns: Collection[str]) -> bool:
    return placeholder in columns or column_of(placeholder) in columns


def fill(template: str, row: Fields, lists: bool = True) -> str:
    """With `lists`, as in a prompt, a list of texts stands one to a line."""
    return PLACEHOLDER.sub(lambda match: text_at(fold(match[1]), row, lists) if match[1] else match[0][0], template)


def is_blank(template: str | None, row: Fields) -> bool:
    """Whether it would give only its own words, as in a table's row of totals."""
    return template is not None and not any(text_at(name, row, lists=True).strip() for name in placeholders(template))


def text_at(placeholder: str, row: Fields, lists: bool) -> str:
    """A column that has the whole name, dots and all, comes first."""
    path, steps = placeholder, []
    if placeholder not in row.values and column_of(placeholder) in row.values:
        path, *steps = _STEP.findall(placeholder)
    value = row.values[path] if steps else row.require(path)
    if steps and isinstance(value, str):  # as a table's cell holds it
        value = row.replace(path, parse_cell(value, path))
    for step in steps:
        path, value = _inside(path, value, step.strip("'"))
    if lists and is_list(value) and not any(isinstance(item, Mapping) or is_list(item) for item in value):
        value = "\n".join(as_text(item, path) for item in value)
    if isinstance(value, Mapping) or is_list(value):
        part = f".{next(iter(value), 'NAME')}" if isinstance(value, Mapping) else "[0]"
        raise BadRow(f"field {path!r} is {kind(value)}, where text belongs. Name a part of it, as in {{{path}{part}}}.")
    row.paths_read.add(path)
    return as_text(value, path)


def _inside(path: str, value: object, step: str) -> tuple[str, object]:
    if isinstance(value, Mapping):
        return f"{path}.{step}", Fields(value, path).require(step)
    if not is_list(value) or not _INDEX.fullmatch(step):
        raise BadRow(f"field {path!r} is {kind(value)}, which has no {step!r} inside it. Mend the template.")
    items, index = list(value), int(step)  # type: ignore[call-overload]
    if not -len(items) <= index < len(items):
        raise BadRow(f"field {path!r} has {len(items)} items, so none is [{index}]. The first is [0].")
    return f"{path}[{index % len(items)}]", items[index]
