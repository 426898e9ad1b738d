"""Which shape a file's rows have, from the settings and the first row's columns."""

import itertools
from collections.abc import Collection
from functools import partial

from fnqlora.data import suggestions, verdicts
from fnqlora.data.column_templates import column_of, is_among, placeholders
from fnqlora.data.config import DataConfig
from fnqlora.data.images.columns import USUAL as USUAL_IMAGE_COLUMNS
from fnqlora.data.images.columns import ImageColumns
from fnqlora.data.rows import BadColumn, BadRow, Fields, fold
from fnqlora.data.shapes import (
    AS_PROMPTS,
    PROMPT_SHAPES,
    SETTING,
    SHAPES,
    SIDES,
    WITHOUT_A_PROMPT,
    Kind,
    RowShape,
    captioned,
    ends_in_a_reply,
    filled,
    filled_prompt,
    pair,
    uncaptioned,
)
from fnqlora.data.unread import ASKS, METADATA
from fnqlora.errors import UserError

CAPTIONS = "captions"  # the shape of a row that is an image and its reply
_NAMES_NO_COLUMN = '`{}` {!r} names no column. Put one in braces, as in "{{text}}".'
USUAL_CAPTIONS = ("text", "caption", "label")


def candidates(config: DataConfig, kind: Kind) -> list[RowShape]:
    """The shapes that the settings allow."""
    if config.completion is not None and not placeholders(config.completion):
        raise UserError(_NAMES_NO_COLUMN.format("completion", config.completion))
    named = tuple(dict.fromkeys(placeholders(config.prompt) + placeholders(config.completion)))
    if kind == "marked examples" and (config.train_on_all or config.shape == "text"):
        raise UserError("A mark is for a reply, so `train_on_all` and that `shape` do not apply. Leave them out.")
    if kind == "marked examples" and (marks := [name for name in config.extras if verdicts.may_judge(name)]):
        raise UserError(f"`extras` names {marks[0]!r}, which `marked=True` reads by itself. Leave it out.")
    if kind in AS_PROMPTS:
        if config.train_on_all or config.shape in ("text", "token-ids"):
            raise UserError("Only prompts are read, so `train_on_all` and that `shape` do not apply. Leave them out.")
        if config.prompt is not None:
            return [RowShape("table", named, partial(filled_prompt, config.prompt, config.completion))]
        return [shape for shape in PROMPT_SHAPES if config.shape in ("auto", shape.name)]
    if kind == "pairs":
        if config.completion is not None or config.shape != "auto" or config.train_on_all:
            others = "`completion`, `shape` or `train_on_all`"
            raise UserError(f"Preference data is read from the columns 'chosen' and 'rejected'. Do not pass {others}.")
        return [RowShape("preference", (*named, *sides), partial(pair, sides, config.prompt)) for sides in SIDES]
    if config.prompt is None:
        return [shape for shape in SHAPES if config.shape in ("auto", shape.name)]
    if config.completion is None:
        raise UserError("`prompt` needs `completion`, such as `completion='{category}'`.")
    return [RowShape("table", named, partial(filled, config.prompt, config.completion))]


class Recogniser:
    """Of one source. The first row that is an example gives its shape to the rest, and so does the first prompt."""

    def __init__(self, config: DataConfig, kind: Kind) -> None:
        kinds: list[Kind] = [kind]
        if kind == "examples or prompts":  # The settings may leave only one.
            only_examples = config.train_on_all or config.shape in ("text", "token-ids")
            only_prompts = config.prompt is not None and config.completion is None
            kinds = ["examples"] if only_examples else ["prompts"] if only_prompts else ["examples", "prompts"]
        self._config, self._candidates = config, {each: candidates(config, each) for each in kinds}
        self._found: dict[Kind, RowShape] = {}

    @property
    def headers(self) -> list[tuple[str, ...]]:
        return headers([shape for shapes in self._candidates.values() for shape in shapes], self._config)

    def shape(self, row: Fields, images: ImageColumns) -> RowShape:
        kind = self._kind(row)
        if kind not in self._found:
            self._found[kind] = self._first(row, kind, images)
        return self._found[kind]

    def _kind(self, row: Fields) -> Kind:
        if len(self._candidates) == 1:
            return next(iter(self._candidates))
        shape = _first_with_values(row, self._candidates["prompts"])
        return "examples" if shape is None or holds_pairs(row.values) or ends_in_a_reply(row, shape) else "prompts"

    def _first(self, row: Fields, kind: Kind, images: ImageColumns) -> RowShape:
        config, shapes = self._config, self._candidates[kind]
        if images.names and (shape := of_captions(row, config, kind)):
            return shape
        check_prompt(config, images.declared)
        if kind == "tasks" and len(shapes) > 1 and not _first_with_values(row, shapes):
            return WITHOUT_A_PROMPT
        return first_fitting(row, shapes) if kind in AS_PROMPTS else recognise(row, shapes, config.extras)


def headers(shapes: list[RowShape], config: DataConfig) -> list[tuple[str, ...]]:
    """The columns that each needs. A name with dots is a column's, or reaches into one."""
    needs = [tuple(dict.fromkeys((*config.image, *shape.needs))) for shape in shapes] * bool(config.image)
    needs += [shape.needs for shape in shapes]
    if config.prompt is None and config.shape == "auto":
        needs += [config.image] if config.image else itertools.product(USUAL_IMAGE_COLUMNS, USUAL_CAPTIONS)
    elif () in needs:  # A prompt of fixed words needs only an image.
        needs += [(name,) for name in USUAL_IMAGE_COLUMNS]
    both = (names for each in needs if each for names in (each, tuple(dict.fromkeys(map(column_of, each)))))
    return list(dict.fromkeys(both))


def check_prompt(config: DataConfig, may_have_images: bool) -> None:
    """One that names no column makes sense only beside an image."""
    if config.prompt is not None and not placeholders(config.prompt) and not may_have_images:
        if not config.prompt and config.completion:
            raise BadColumn("`completion` needs `prompt`, such as `prompt='{text}'`, or a column named in `image`.")
        raise BadColumn(f"{_NAMES_NO_COLUMN.format('prompt', config.prompt)} Or name a column in `image`.")


def of_captions(row: Fields, config: DataConfig, kind: Kind) -> RowShape | None:
    """For a row with images, that asks nothing and has one other column, or one that is called label or caption."""
    if config.prompt is not None or config.shape != "auto" or kind == "pairs":
        return None
    spare = {*map(fold, config.extras), *SETTING}
    content = [name for name in row.values if name not in spare and not METADATA.fullmatch(name)]
    if "text" not in content and len(named := [name for name in content if name in USUAL_CAPTIONS]) == 1:
        content = named
    asking = {*ASKS, *(shape.needs[0] for shape in (*SHAPES, *PROMPT_SHAPES))} - {"text"}
    if len(content) > 1 or asking.intersection(row.values) or (not content and kind not in AS_PROMPTS):
        return None
    name = next(iter(content), None)
    read = partial(uncaptioned, name) if kind in AS_PROMPTS else partial(captioned, content[0])
    return RowShape(CAPTIONS, tuple(content), read)


def holds_pairs(columns: Collection[str]) -> bool:
    return any(all(name in columns for name in sides) for sides in SIDES)


def recognise(row: Fields, shapes: list[RowShape], extras: Collection[str]) -> RowShape:
    """By the columns that are not null, if those are enough."""
    spare = set(map(fold, extras)) - {name for shape in shapes for name in shape.needs}
    present = [name for name in row.values if name not in spare]
    with_values = [name for name in present if name in row]
    enough = any(_fits(shape, with_values) for shape in shapes)
    return _recognise(row, with_values if enough else present, shapes)


def first_fitting(row: Fields, shapes: list[RowShape]) -> RowShape:
    """For prompts."""
    if len(shapes) == 1:
        return _recognise(row, row.values, shapes)
    if shape := _first_with_values(row, shapes):
        return shape
    template = suggestions.prompt(list(row.values))
    found = ", ".join(map(repr, row.values)) or "none"
    raise BadRow(
        f"field 'prompt' is missing: the columns are {found}. Name the ones to use, as in `prompt={template!r}`."
    )


def _first_with_values(row: Fields, shapes: list[RowShape]) -> RowShape | None:
    """A template's is taken as it is."""
    return next((shape for shape in shapes if shape.name == "table" or all(name in row for name in shape.needs)), None)


def _fits(shape: RowShape, columns: Collection[str]) -> bool:
    return all(is_among(name, columns) for name in shape.needs)


def _recognise(row: Fields, columns: Collection[str], shapes: list[RowShape]) -> RowShape:
    """The one shape that fits. Where the settings leave a choice, nothing is guessed."""
    fitting = [shape for shape in shapes if _fits(shape, columns)]
    one_shape = len({shape.name for shape in shapes}) == 1
    if one_shape and fitting:
        return fitting[0]
    found = f"the columns are {', '.join(map(repr, columns)) or 'none'}"
    templates = suggestions.templates(row, columns)
    choices = " or ".join(f"`shape={shape.name!r}`" for shape in fitting)

    if shapes[0].name == "preference" and not holds_pairs(columns):
        raise BadRow(f"`preference=True` needs the columns 'prompt', 'chosen' and 'rejected', but {found}.")
    if one_shape:
        missing = next(name for name in shapes[0].needs if not is_among(name, columns))
        raise BadRow(f"field {missing!r} is missing: {found}.")
    if holds_pairs(columns):
        raise BadRow(f"{found}, which is preference data. Pass `preference=True`{choices and ', or '}{choices}.")
    if len(fitting) > 1:
        raise BadRow(f"{found}, which can be read in more than one way. Pass {choices}.")
    if not fitting:
        near = [name for s in shapes if set(s.needs) & set(columns) for name in s.needs if name not in columns]
        problem = f"field {near[0]!r} is missing: {found}" if near else f"{found}, which fit no known shape"
        raise BadRow(f"{problem}. Name the columns to use, as in {templates}.")
    if fitting[0].name == "text" and any(name != "text" and not METADATA.fullmatch(name) for name in columns):
        ways = f"Pass {templates} to learn one from the other, or {choices} to learn the text alone."
        raise BadRow(f"{found}, which can be read in more than one way. {ways}")
    return fitting[0]
