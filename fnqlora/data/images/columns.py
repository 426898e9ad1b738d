"""Which of a source's columns hold images."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fnqlora.data.column_templates import placeholders
from fnqlora.data.config import DataConfig
from fnqlora.data.images import pictures
from fnqlora.data.rows import IMAGE_MARK, BadColumn, Fields, Unreadable, as_list, is_empty

USUAL = ("image", "images", "file_name")
OF_IMAGES = re.compile(r"(image|img|photo|picture)s?([_ ]?(url|path|file|name)s?)?")
_OF_FILES = re.compile(r"(.*_)?file[_ ]?(name|path)s?")


class ImageColumns(NamedTuple):
    names: list[str]  # in the order of their images
    values: list[tuple[Any, str]]  # each image as it is written, with its field
    declared: bool  # whether the row has a place for images, even an empty one

    @property
    def filled(self) -> list[str]:
        return [
            name
            for name in self.names
            if any(field.partition("[")[0] == name.partition("[")[0] for _, field in self.values)
        ]


NONE = ImageColumns([], [], False)


class Finder:
    """For one source. A column that holds an image in one row holds images in all."""

    def __init__(self, config: DataConfig, folder: Path, model_sees: bool) -> None:
        self._config, self._folder, self._model_sees = config, folder, model_sees
        self._in_the_prompt, self._named = placeholders(config.prompt), set(config.named)
        self._found: list[str] = []
        self._read_as_text: set[str] = set()

    def take(self, row: Fields) -> ImageColumns:
        """They leave the row. Where the prompt names one, its marks stand in its place."""
        given = self._config.image
        placed = [name for name in given if name in self._in_the_prompt]
        names = [name for name in given if name in row.values]
        if not names and len(placed) < 2:  # A file to label may call its one column otherwise.
            names = self._recognised(row)
        names.sort(key=[*self._in_the_prompt, *names].index)
        is_left_empty = any(is_empty(row.values[name]) for name in USUAL[:2] if name in row.values)
        found = ImageColumns(names, [], bool(names or given or is_left_empty))
        for name in names:
            found.values.extend(values := _listed(row.get(name), name))
            del row.values[name]
            if (place := placed[0] if placed and name not in given else name) in self._in_the_prompt:
                row.values[place] = IMAGE_MARK * len(values)
        row.values |= {name: "" for name in placed if name not in row.values}
        if any(pictures.is_inside(value) for value, _ in found.values):  # Then a path only says where it was from.
            for name in [name for name in row.values if _is_only_a_name(name, row.values[name])]:
                row.get(name)
        return found

    def _recognised(self, row: Fields) -> list[str]:
        """By a value that is an image. If it only names one, also by the column's name or its being in the prompt."""
        filled = {name: value for name, value in row.values.items() if not is_empty(value)}
        found = [name for name, value in filled.items() if pictures.is_inside(value[0] if _is_a_list(value) else value)]
        found = found or [name for name, value in filled.items() if name in self._found or self._names_one(name, value)]
        if len(found) > 1 and not set(found) <= set(self._in_the_prompt):
            raise BadColumn(
                f"the columns {' and '.join(map(repr, found))} hold images. Name them in order, as in "
                f"`image={tuple(found)!r}`, or those that are not to be seen in `ignore`."
            )
        if late := self._read_as_text.intersection(found):
            raise BadColumn(
                f"field {min(late)!r} is an image here, and was none in a row above. Pass `image={min(late)!r}`."
            )
        self._read_as_text.update(
            name for name in filled if name not in found and self._may_name_one(name, filled[name])
        )
        self._found += [name for name in found if name not in self._found]
        return [name for name in self._found if name in row.values]

    def _may_name_one(self, name: str, value: Any) -> bool:
        by_name = OF_IMAGES.fullmatch(name) or _OF_FILES.fullmatch(name) or name in self._in_the_prompt
        return bool(by_name and str(value)[:99].strip()) and (name not in self._named or name in self._in_the_prompt)

    def _names_one(self, name: str, value: Any) -> bool:
        """In a prompt a file's name may be meant as text, unless the model sees and the file is there."""
        if isinstance(value, Unreadable):  # which is refused when it is taken
            return self._model_sees and bool(OF_IMAGES.fullmatch(name))
        if not self._may_name_one(name, value):
            return False
        is_usual, by_suffix = bool(OF_IMAGES.fullmatch(name)), pictures.looks_like_one(value)
        if by_suffix and (name in USUAL[:2] or name not in self._named or (is_usual and self._model_sees)):
            return True
        could_be = self._model_sees and (by_suffix or is_usual or name == "file_name")
        return could_be and any(pictures.is_a_file(each, self._folder) for each, _ in _listed(value, name)[:1])


def _is_only_a_name(name: str, value: Any) -> bool:
    is_usual = OF_IMAGES.fullmatch(name) or _OF_FILES.fullmatch(name)
    return bool(is_usual) and isinstance(value, str | os.PathLike) and not pictures.is_inside(value)


def _is_a_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1 and len(value) > 0)


def _listed(value: Any, name: str) -> list[tuple[Any, str]]:
    """A table's cell holds a list as JSON, or as pandas writes one."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[(\s*'[^']*',?)+\]\s*", value):
        value = [item.replace("\\\\", "\\") for item in re.findall("'([^']*)'", value)]
    elif isinstance(value, str) and re.fullmatch(r'(?s)\s*\[\s*(["{].*)?\]\s*', value):
        value = as_list(value, name)
    if _is_a_list(value):
        return [(item, f"{name}[{index}]") for index, item in enumerate(value) if not is_empty(item)]
    return [] if is_empty(value) or (isinstance(value, str) and not value.strip()) else [(value, name)]
