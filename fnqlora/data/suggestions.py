"""Templates that would read a row, for the messages that refuse it."""

from collections.abc import Collection, Iterable, Mapping

from fnqlora.data import unread
from fnqlora.data.config import DataConfig
from fnqlora.data.rows import Fields, fold, is_list
from fnqlora.data.shapes import PROMPTS, RowShape, holds_messages

_UNKNOWN = "COLUMN"
_MOST_FIELDS = 12


def prompt(columns: Collection[str]) -> str:
    return _template(_asked(columns))


def templates(row: Fields, columns: Collection[str]) -> str:
    """The completion is named only if its name, or its being the one column left, tells it."""
    asked = _asked(columns)
    left = [name for name in _content(columns) if name not in asked]
    answers = [name for name in unread.ANSWERS if name in left] + list(filter(unread.belongs_to_a_reply, left))
    reply = next(iter(answers), left[0] if len(left) == 1 else _UNKNOWN)
    return f"`prompt={_template(asked)!r}, completion={_template([_first_text(reply, row.values.get(reply))])!r}`"


def how_to_use(paths: list[str], row: Fields, shape: RowShape, config: DataConfig, is_prompt: bool) -> str:
    """For fields that nothing reads: templates that read all that the shape did, and these too."""
    paths = paths[:_MOST_FIELDS]
    fault = f"field {paths[0]!r} holds text that nothing reads"
    if len(paths) > 1:
        fault += f", like {', '.join(map(repr, paths[1:]))}"
    if shape.name == "text":
        return f"{fault}. To learn the text from it, pass `prompt={_template(paths)!r}, completion='{{text}}'`"

    for_the_reply = list(filter(unread.belongs_to_a_reply, paths))
    for_the_prompt = [path for path in paths if path not in for_the_reply]
    asked, reply = _as_templates(row, shape, config, paths)
    if for_the_reply and is_prompt:
        return f"{fault}. To use it, name it among the arguments of a reward"
    if asked is None or (for_the_reply and reply is None):
        return f"{fault}. To use it, move it into a turn"
    arguments = f"prompt={_template(for_the_prompt, asked)!r}"
    if reply is not None and not is_prompt:
        arguments += f", completion={_template(for_the_reply, reply)!r}"
    return f"{fault}. To put it in the {'prompt' if for_the_prompt else 'reply'}, pass `{arguments}`"


def _as_templates(row: Fields, shape: RowShape, config: DataConfig, spare: list[str]) -> tuple[str | None, str | None]:
    """What the shape reads as the prompt and as the reply, where that is text in columns."""
    if config.prompt is not None:
        return config.prompt, config.completion
    is_pair = shape.name == "preference"
    ask = next((name for name in PROMPTS if name in row), None) if is_pair else next(iter(shape.needs), None)
    if ask is None or holds_messages(row.values[ask]):
        return None, None
    asked = [name for name in dict.fromkeys(("context", ask, "input")) if name in row and name not in spare]
    return _template(asked), None if is_pair or len(shape.needs) < 2 else _template(shape.needs[1:])


def _content(columns: Collection[str]) -> list[str]:
    return [name for name in columns if not unread.METADATA.fullmatch(name)]


def _asked(columns: Collection[str]) -> list[str]:
    content = [name for name in _content(columns) if name not in unread.ANSWERS]
    first = next((name for name in (*unread.ASKS, *content) if name in content), _UNKNOWN)
    if len(_content(columns)) <= 2:  # The other is the reply.
        return [first]
    return [name for name in dict.fromkeys(("context", first, "input")) if name == first or name in columns]


def _first_text(path: str, value: object) -> str:
    if isinstance(value, Mapping) and value:
        key = next((key for key in value if fold(key) in ("text", "value", "content")), next(iter(value)))
        return _first_text(f"{path}.{fold(key)}", value[key])
    return _first_text(f"{path}[0]", value[0]) if is_list(value) and len(value) else path  # type: ignore[arg-type, index]


def _template(paths: Iterable[str], after: str = "") -> str:
    return " ".join([*("{" + path + "}" for path in paths), *filter(None, [after])])
