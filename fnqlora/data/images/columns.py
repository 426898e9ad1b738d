"""Which of a row's columns hold its images."""

import re
from typing import Any, NamedTuple

import numpy as np

from fnqlora.data.column_templates import placeholders
from fnqlora.data.config import DataConfig
from fnqlora.data.images import pictures
from fnqlora.data.rows import IMAGE_MARK, BadColumn, Fields, as_list, is_empty

USUAL = ("image", "images", "file_name")
_NAMES = re.compile(r"(image|img|photo|picture)s?([_ ]?(url|path|file|name)s?)?|(.*_)?file[_ ]?(name|path)s?")


class ImageColumns(NamedTuple):
    names: list[str]
    values: list[tuple[Any, str]]  # each image as it is written, with its field
    declared: bool  # whether the row has a place for images, even an empty one


NONE = ImageColumns([], [], False)


def take(row: Fields, config: DataConfig) -> ImageColumns:
    """They leave the row. Where a template names one, its marks stand in its place."""
    in_the_prompt = placeholders(config.prompt)
    names = [name for name in config.image if name in row.values] or _recognised(row, config)
    names.sort(key=[*in_the_prompt, *names].index)
    is_left_empty = any(is_empty(row.values[name]) for name in USUAL[:2] if name in row.values)
    found = ImageColumns(names, [], bool(names or config.image or is_left_empty))
    for name in names:
        values = _listed(row.get(name), name)
        found.values.extend(values)
        del row.values[name]
        if (placed := config.image[0] if len(config.image) == 1 else name) in in_the_prompt:
            row.values[placed] = IMAGE_MARK * len(values)
    row.values |= {name: "" for name in config.image if name in in_the_prompt and name not in row.values}
    return found


def _recognised(row: Fields, config: DataConfig) -> list[str]:
    """By its value, which is an image. If that is only an image's name, by the column's name too."""
    as_text = set(config.named) - set(USUAL[:2])
    spare = {name: value for name, value in row.values.items() if name not in as_text and not is_empty(value)}
    inside = [name for name, value in spare.items() if pictures.is_inside(value[0] if _is_a_list(value) else value)]
    named = [name for name, value in spare.items() if _NAMES.fullmatch(name) and pictures.looks_like_one(value)]
    if len(found := list(dict.fromkeys(inside + named))) > 1:
        raise BadColumn(
            f"the columns {' and '.join(map(repr, found))} hold images. Name them in order, as in "
            f"`image={tuple(found)!r}`, or those that are not to be seen in `ignore`."
        )
    return found


def _is_a_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _listed(value: Any, name: str) -> list[tuple[Any, str]]:
    if isinstance(value, str) and re.fullmatch(
        r'(?s)\s*\[\s*(["\'{].*)?\]\s*', value
    ):  # as a table's cell holds a list
        value = as_list(value, name)
    if _is_a_list(value) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return [(item, f"{name}[{index}]") for index, item in enumerate(value) if not is_empty(item)]
    return [] if is_empty(value) or (isinstance(value, str) and not value.strip()) else [(value, name)]
