"""Recognises a shape from a file's columns, and reads each row as that shape."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from fnqlora.data.config import DataConfig
from fnqlora.data.messages import Chat, Turn, as_context, read_tools, read_turns, turn
from fnqlora.data.readers import Passage
from fnqlora.data.rows import BadRow, Row, as_list, as_text, fold, is_null, require
from fnqlora.errors import UserError


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class Tokens(NamedTuple):
    ids: list[int]
    mask: list[bool]


Record = Chat | Pair | Passage | Tokens


class Shape(NamedTuple):
    name: str
    needs: tuple[str, ...]
    uses: tuple[str, ...]  # further columns, read where present
    read: Callable[[Row], Record]


MASKS = ("labels", "mask", "loss_mask", "assistant_masks", "completion_mask")
PROMPTS = ("prompt", "question", "instruction", "input")
AROUND = ("system", "tools", "functions")
# Columns that describe a row, and are not a second half of it.
METADATA = re.compile(r"(.*[_ ])?(id|idx|index|url|source|meta|metadata|timestamp|date|held_out)|unnamed.*|__.*|#")
PLACEHOLDER = re.compile(r'\{\{|\}\}|\{([^{}"\n]+)\}')


def _text(row: Row, name: str) -> str:
    return as_text(require(row, name), name)


def _turns(row: Row, name: str, role: str) -> list[Turn]:
    """A column that holds either messages or the text of one turn."""
    value = require(row, name)
    return read_turns(value, name) if isinstance(value, list) else [turn(role, as_text(value, name))]


def _chat(row: Row, turns: list[Turn]) -> Chat:
    system = as_text(row.get("system"), "system", default="")
    if system.strip() and all(message["role"] != "system" for message, _ in turns):
        turns = [turn("system", system), *turns]
    return Chat(turns, read_tools(row))


def _conversation(name: str, row: Row) -> Chat:
    return _chat(row, read_turns(require(row, name), name))


def _exchange(prompt: str, reply: str, row: Row) -> Chat:
    return _chat(row, as_context(_turns(row, prompt, "user")) + _turns(row, reply, "assistant"))


def _instruction(row: Row) -> list[Turn]:
    instruction, given = _text(row, "instruction"), as_text(row.get("input"), "input", default="")
    return [turn("user", f"{instruction}\n\n{given}" if given.strip() else instruction)]


def _alpaca(row: Row) -> Chat:
    return _chat(row, [*_instruction(row), turn("assistant", _text(row, "output"))])


def _integers(row: Row, name: str, length: int | None = None) -> list[int]:
    values = as_list(require(row, name), name)
    if not all(isinstance(value, int) for value in values):
        raise BadRow(f"field {name!r} must hold whole numbers only.")
    if length is not None and len(values) != length:
        raise BadRow(f"field {name!r} has {len(values)} values for {length} tokens.")
    return values


def _tokens(row: Row) -> Tokens:
    ids = _integers(row, "input_ids")
    mask = [True] * len(ids)
    for name in MASKS:
        if not is_null(row.get(name)):
            values = _integers(row, name, len(ids))
            allowed = [(-100, token) if name == "labels" else (0, 1) for token in ids]
            if any(value not in pair for value, pair in zip(values, allowed, strict=True)):
                rule = "-100 or the token at the same position, not shifted" if name == "labels" else "0 or 1"
                raise BadRow(f"field {name!r} must hold {rule}.")
            mask = [on and value != off for on, value, (off, _) in zip(mask, values, allowed, strict=True)]
    if is_null(row.get("attention_mask")):
        return Tokens(ids, mask)
    real = [index for index, value in enumerate(_integers(row, "attention_mask", len(ids))) if value]
    return Tokens([ids[index] for index in real], [mask[index] for index in real])


def _fill(template: str, row: Row) -> str:
    return PLACEHOLDER.sub(lambda match: _text(row, fold(match[1])) if match[1] else match[0][0], template)


def _filled(prompt: str, completion: str, row: Row) -> Chat:
    return Chat([turn("user", _fill(prompt, row)), turn("assistant", _fill(completion, row))])


def _pair(template: str | None, row: Row) -> Pair:
    chosen, rejected = _turns(row, "chosen", "assistant"), _turns(row, "rejected", "assistant")
    for name, turns in (("chosen", chosen), ("rejected", rejected)):
        if not turns or turns[-1].message["role"] != "assistant":
            raise BadRow(f"field {name!r} must end with the assistant's reply.")
    if chosen[:-1] != rejected[:-1]:
        raise BadRow("fields 'chosen' and 'rejected' may differ only in their last turn.")
    prompt = chosen[:-1]
    if template is not None:
        prompt = [turn("user", _fill(template, row))]
    elif not prompt or prompt[0].message["role"] == "assistant":  # The replies do not repeat the prompt.
        name = next((name for name in PROMPTS if name in row), "prompt")
        prompt = (_instruction(row) if name == "instruction" else _turns(row, name, "user")) + prompt
    return Pair(*(_chat(row, [*as_context(prompt), turns[-1]]) for turns in (chosen, rejected)))


SHAPES = [
    Shape("messages", ("messages",), AROUND, partial(_conversation, "messages")),
    Shape("sharegpt", ("conversations",), AROUND, partial(_conversation, "conversations")),
    Shape("alpaca", ("instruction", "output"), ("input", *AROUND), _alpaca),
    Shape("prompt-completion", ("prompt", "completion"), AROUND, partial(_exchange, "prompt", "completion")),
    Shape("question-answer", ("question", "answer"), AROUND, partial(_exchange, "question", "answer")),
    Shape("text", ("text",), (), lambda row: Passage(_text(row, "text"))),
    Shape("token-ids", ("input_ids",), (*MASKS, "attention_mask"), _tokens),
]


def _placeholders(template: str | None) -> tuple[str, ...]:
    return tuple(fold(name) for name in PLACEHOLDER.findall(template or "") if name)


def candidates(config: DataConfig, preference: bool) -> list[Shape]:
    """The shapes that the settings allow."""
    return [shape._replace(uses=(*shape.uses, *map(fold, config.extras))) for shape in _allowed(config, preference)]


def _allowed(config: DataConfig, preference: bool) -> list[Shape]:
    for name, template in (("prompt", config.prompt), ("completion", config.completion)):
        if template is not None and not _placeholders(template):
            raise UserError(f'`{name}` {template!r} names no column. Put one in braces, as in "{{text}}".')
    named = _placeholders(config.prompt) + _placeholders(config.completion)
    if preference:
        if config.completion is not None or config.shape != "auto" or config.train_on_all:
            others = "`completion`, `shape` or `train_on_all`"
            raise UserError(f"Preference data is read from the columns 'chosen' and 'rejected'. Do not pass {others}.")
        uses = AROUND if named else AROUND + PROMPTS
        return [Shape("preference", (*named, "chosen", "rejected"), uses, partial(_pair, config.prompt))]
    if config.prompt is None:
        return [shape for shape in SHAPES if config.shape in ("auto", shape.name)]
    if config.completion is None:
        raise UserError("`prompt` needs `completion`, such as `completion='{category}'`.")
    return [Shape("table", named, (), partial(_filled, config.prompt, config.completion))]


def unused(shape: Shape, columns: Collection[str]) -> list[str]:
    return [name for name in columns if name not in shape.needs + shape.uses and not METADATA.fullmatch(name)]


def recognise(columns: Collection[str], shapes: list[Shape]) -> Shape:
    """The one shape that fits. Where the settings leave a choice, nothing is guessed."""
    fitting = [shape for shape in shapes if all(name in columns for name in shape.needs)]
    if len(shapes) == 1 and fitting:
        return fitting[0]
    found = f"the columns are {', '.join(map(repr, columns)) or 'none'}"
    first, second, *_ = [name for name in columns if not METADATA.fullmatch(name)] + ["COLUMN"] * 2
    if "text" in columns and (others := [name for name in (first, second) if name != "text"]):
        first, second = "text", others[0]
    templates = f"`prompt={'{' + first + '}'!r}, completion={'{' + second + '}'!r}`"
    choices = " or ".join(f"`shape={shape.name!r}`" for shape in fitting)

    if shapes[0].name == "preference" and not ("chosen" in columns and "rejected" in columns):
        raise BadRow(f"`preference=True` needs the columns 'prompt', 'chosen' and 'rejected', but {found}.")
    if len(shapes) == 1:
        missing = next(name for name in shapes[0].needs if name not in columns)
        raise BadRow(f"field {missing!r} is missing: {found}.")
    if "chosen" in columns and "rejected" in columns:
        raise BadRow(f"{found}, which is preference data. Pass `preference=True`{choices and ', or '}{choices}.")
    if len(fitting) > 1:
        raise BadRow(f"{found}, which can be read in more than one way. Pass {choices}.")
    if not fitting:
        near = [name for s in shapes if set(s.needs) & set(columns) for name in s.needs if name not in columns]
        problem = f"field {near[0]!r} is missing: {found}" if near else f"{found}, which fit no known shape"
        raise BadRow(f"{problem}. Name the columns to use, as in {templates}.")
    if fitting[0].name == "text" and unused(fitting[0], columns):
        ways = f"Pass {templates} to learn one from the other, or {choices} to learn the text alone."
        raise BadRow(f"{found}, which can be read in more than one way. {ways}")
    return fitting[0]
