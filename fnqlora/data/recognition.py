"""Which shape a file's rows have, from the settings and the first row's columns, or which settings would read them."""

from collections.abc import Collection
from functools import partial

from fnqlora.data.column_templates import column_of, is_among, placeholders
from fnqlora.data.config import DataConfig
from fnqlora.data.rows import BadRow, Fields, fold
from fnqlora.data.shapes import (
    PROMPT_SHAPES,
    PROMPTS,
    SHAPES,
    SIDES,
    Kind,
    RowShape,
    filled,
    filled_prompt,
    holds_messages,
    pair,
)
from fnqlora.data.unread import ANSWERS, ASKS, METADATA
from fnqlora.errors import UserError


def candidates(config: DataConfig, kind: Kind) -> list[RowShape]:
    """The shapes that the settings allow."""
    for name, template in (("prompt", config.prompt), ("completion", config.completion)):
        if template is not None and not placeholders(template):
            raise UserError(f'`{name}` {template!r} names no column. Put one in braces, as in "{{text}}".')
    named = tuple(dict.fromkeys(placeholders(config.prompt) + placeholders(config.completion)))
    if kind == "prompts":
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


def headers(shapes: list[RowShape]) -> list[tuple[str, ...]]:
    """The columns that each needs. A name with dots is a column's, or reaches into one."""
    both = (names for shape in shapes for names in (shape.needs, tuple(dict.fromkeys(map(column_of, shape.needs)))))
    return list(dict.fromkeys(both))


def holds_pairs(columns: Collection[str]) -> bool:
    return any(all(name in columns for name in sides) for sides in SIDES)


def recognise(row: Fields, shapes: list[RowShape], extras: Collection[str]) -> RowShape:
    """By the columns that are not null, if those are enough."""
    spare = set(map(fold, extras)) - {name for shape in shapes for name in shape.needs}
    present = [name for name in row.values if name not in spare]
    with_values = [name for name in present if name in row]
    enough = any(_fits(shape, with_values) for shape in shapes)
    return _recognise(with_values if enough else present, shapes)


def first_fitting(row: Fields, shapes: list[RowShape]) -> RowShape:
    """For prompts."""
    if len(shapes) == 1:
        return _recognise(row.values, shapes)
    if shape := next((shape for shape in shapes if all(name in row for name in shape.needs)), None):
        return shape
    columns = [name for name in row.values if not METADATA.fullmatch(name)]
    template = "{" + next(name for name in (*ASKS, *columns, "COLUMN") if name in (*columns, "COLUMN")) + "}"
    found = ", ".join(map(repr, row.values)) or "none"
    raise BadRow(
        f"field 'prompt' is missing: the columns are {found}. Name the ones to use, as in `prompt={template!r}`."
    )


def how_to_use(paths: list[str], row: Fields, shape: RowShape, config: DataConfig, is_prompt: bool) -> str:
    """Templates that read all that the shape did, and these fields too."""
    paths = paths[:12]
    fault = f"field {paths[0]!r} holds text that nothing reads"
    if len(paths) > 1:
        fault += f", like {', '.join(map(repr, paths[1:]))}"
    added = " ".join("{" + path + "}" for path in paths)
    if config.prompt is not None:
        return f"{fault}. To use it, pass `prompt={f'{added} {config.prompt}'!r}`"
    ask = next((name for name in PROMPTS if name in row), None) if shape.name == "preference" else shape.needs[0]
    if shape.name == "text":
        return f"{fault}. To learn the text from it, pass `prompt={added!r}, completion='{{text}}'`"
    if ask is None or shape.name == "token-ids" or holds_messages(row.values[ask]):
        return f"{fault}. To use it, move it into a turn, or name the fields in `prompt` and `completion`"
    asked = [name for name in dict.fromkeys(("context", ask, "input")) if name in row and name not in paths]
    prompt = " ".join([added, *("{" + name + "}" for name in asked)])
    if is_prompt or shape.name == "preference":
        return f"{fault}. To use it, pass `prompt={prompt!r}`"
    return f"{fault}. To use it, pass `prompt={prompt!r}, completion={'{' + shape.needs[1] + '}'!r}`"


def _fits(shape: RowShape, columns: Collection[str]) -> bool:
    return all(is_among(name, columns) for name in shape.needs)


def _recognise(columns: Collection[str], shapes: list[RowShape]) -> RowShape:
    """The one shape that fits. Where the settings leave a choice, nothing is guessed."""
    fitting = [shape for shape in shapes if _fits(shape, columns)]
    one_shape = len({shape.name for shape in shapes}) == 1
    if one_shape and fitting:
        return fitting[0]
    found = f"the columns are {', '.join(map(repr, columns)) or 'none'}"
    content = [name for name in columns if not METADATA.fullmatch(name)] + ["COLUMN"] * 2
    answers = [name for name in ANSWERS if name in columns]
    first = next(name for name in (*ASKS, *content) if name in content and name not in answers)
    second = next(name for name in (*answers, *content) if name != first or name == "COLUMN")
    asked = [name for name in ("context", first, "input") if name == first or (name in columns and name != second)]
    prompt = " ".join("{" + name + "}" for name in dict.fromkeys(asked))
    templates = f"`prompt={prompt!r}, completion={'{' + second + '}'!r}`"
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
