"""The shapes that rows come in, and how each is read."""

import contextlib
import itertools
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from fnqlora.data.column_templates import fill
from fnqlora.data.images.pictures import Picture
from fnqlora.data.messages import Chat, Turn, as_context, read_history, read_tools, read_turns, turn
from fnqlora.data.rows import BadRow, Fields, Passage, as_list, fold, is_empty, is_list, parse_cell


class Pair(NamedTuple):
    chosen: Chat
    rejected: Chat


class TokenIds(NamedTuple):
    ids: list[int]
    mask: list[bool]
    images: tuple[Picture, ...] = ()


class Prompt(NamedTuple):
    """What a reply is to be sampled for."""

    chat: Chat
    as_messages: bool  # whether the row has it so, and not as text
    reference: str | None  # the row's own reply


Content = Chat | Pair | Passage | TokenIds | Prompt
# What rows are read as. Tasks are prompts that may be empty, as an environment will complete them.
Kind = Literal["examples", "pairs", "prompts", "tasks", "marked examples", "examples or prompts"]
AS_PROMPTS = "prompts", "tasks"


class RowShape(NamedTuple):
    name: str
    needs: tuple[str, ...]
    read: Callable[[Fields], Content]


MASKS = ("labels", "mask", "loss_mask", "assistant_masks", "completion_mask")
PROMPTS = ("prompt", "question", "instruction", "input")  # of a preference pair
_MESSAGES_AS_TEXT = re.compile(r'(?s)\[\s*\{\s*"(role|from|content|value)"(?=.*"(user|human|assistant|gpt)").*\}\s*\]')
REFERENCES = ("reference", "ground_truth", "answer", "solution", "completion", "output", "response", "target")
SETTING = ("system", "system_prompt", "tools", "functions", "history")  # the columns that `in_setting` reads
SIDES = [("chosen", "rejected"), ("preferred_output", "non_preferred_output")]  # of a pair. The second is OpenAI's.


def chats_of(record: Content) -> list[Chat]:
    if isinstance(record, Pair):
        return list(record)
    return [record.chat] if isinstance(record, Prompt) else [record] if isinstance(record, Chat) else []


def _turns(row: Fields, name: str, role: str) -> list[Turn]:
    """A column that holds either messages or the text of one turn."""
    return read_turns(row, name) if holds_messages(row.require(name)) else [turn(role, row.text(name))]


def holds_messages(value: object) -> bool:
    one_message = isinstance(value, Mapping) and not {"role", "from"}.isdisjoint(map(fold, value))
    return is_list(value) or one_message or bool(isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value))


def in_setting(row: Fields, turns: list[Turn]) -> Chat:
    """With what the row's other columns put around the turns."""
    opening = turns[:1] if turns and turns[0].message["role"] == "system" else []
    system_turns = [each.message["content"].strip() for each in turns if each.message["role"] == "system"]
    name, turns = row.first("system", "system_prompt"), turns[len(opening) :]
    if (system := row.text(name, default="")).strip() and not system_turns:
        opening = [turn("system", system)]
    elif system.strip() and system.strip() not in system_turns:
        raise BadRow(f"field {name!r} differs from the conversation's own system turn. Keep one.")
    history = read_history(row)
    repeated = as_context(turns[: len(history)]) == as_context(history) and len(turns) > len(history)
    return Chat([*opening, *([] if repeated else history), *turns], read_tools(row))


def _conversation(name: str, row: Fields) -> Chat:
    return in_setting(row, read_turns(row, name))


def _exchange(prompt: str, reply: str, row: Fields) -> Chat:
    return in_setting(row, as_context(_turns(row, prompt, "user")) + _turns(row, reply, "assistant"))


def _instruction(row: Fields) -> list[Turn]:
    instruction, given = row.text("instruction"), row.text("input", default="")
    return [turn("user", f"{instruction}\n\n{given}" if given.strip() else instruction)]


def _alpaca(row: Fields) -> Chat:
    return in_setting(row, [*_instruction(row), turn("assistant", row.text("output"))])


def _integers(row: Fields, name: str, length: int | None = None) -> list[int]:
    values = as_list(row.require(name), name)
    if not all(isinstance(value, int) for value in values):
        raise BadRow(f"field {name!r} must hold whole numbers only.")
    if length is not None and len(values) != length:
        raise BadRow(f"field {name!r} has {len(values)} values for {length} tokens.")
    return values


def _tokens(row: Fields) -> TokenIds:
    ids = _integers(row, "input_ids")
    mask = [True] * len(ids)
    for name in MASKS:
        if name in row:
            values = _integers(row, name, len(ids))
            allowed = [(-100, token) if name == "labels" else (0, 1) for token in ids]
            if any(value not in pair for value, pair in zip(values, allowed, strict=True)):
                rule = "-100 or the token at the same position, not shifted" if name == "labels" else "0 or 1"
                raise BadRow(f"field {name!r} must hold {rule}.")
            mask = [on and value != off for on, value, (off, _) in zip(mask, values, allowed, strict=True)]
    attended = _integers(row, "attention_mask", len(ids)) if "attention_mask" in row else [1] * len(ids)
    real = [index for index, value in enumerate(attended) if value]
    positions = _integers(row, "position_ids", len(ids)) if "position_ids" in row else range(len(ids))
    restarts = any(positions[index] <= positions[before] for before, index in itertools.pairwise(real))
    if restarts or max(attended, default=0) > 1 or len(list(row.items("seq_lengths"))) > 1:
        raise BadRow("the row holds several examples packed together, which would see each other. Give each a row.")
    return TokenIds([ids[index] for index in real], [mask[index] for index in real])


def filled(prompt: str, completion: str, row: Fields) -> Chat:
    return Chat([turn("user", fill(prompt, row)), turn("assistant", fill(completion, row, lists=False))])


def captioned(name: str, row: Fields) -> Chat:
    """The user's turn is the row's images alone."""
    return in_setting(row, [turn("user", ""), turn("assistant", row.text(name))])


def uncaptioned(name: str | None, row: Fields) -> Prompt:
    return Prompt(in_setting(row, [turn("user", "")]), False, name and row.text(name, default=""))


def pair(sides: tuple[str, str], template: str | None, row: Fields) -> Pair:
    chosen, rejected = (_turns(row, name, "assistant") for name in sides)
    for name, turns in zip(sides, (chosen, rejected), strict=True):
        if not turns or turns[-1].message["role"] != "assistant":
            raise BadRow(f"field {name!r} must end with the assistant's reply.")
    if as_context(chosen[:-1]) != as_context(rejected[:-1]):
        raise BadRow(f"fields {sides[0]!r} and {sides[1]!r} may differ only in their last turn.")
    if template is None and "messages" in (request := _request(row)):
        row = request
    before = in_setting(row, _prompt_of_pair(template, row, chosen))
    replies = chosen[-1], rejected[-1]._replace(target=True)  # though it is marked as bad
    return Pair(*(before._replace(turns=[*as_context(before.turns), reply]) for reply in replies))


def _request(row: Fields) -> Fields:
    """OpenAI's pairs have their messages and tools in an object under `input`."""
    value = row.values.get("input")
    if isinstance(value, str) and re.match(r'\s*\{\s*"(messages|tools)"', value):
        value = parse_cell(value, "input")
    if not isinstance(value, Mapping) or "messages" not in value:
        return Fields({})
    row.get("input")
    return Fields(value, "input", row)


def _prompt_of_pair(template: str | None, row: Fields, chosen: list[Turn]) -> list[Turn]:
    """The turns before the reply in `chosen` may repeat the prompt, or continue it."""
    systems = list(itertools.takewhile(lambda each: each.message["role"] == "system", chosen))
    shared, name = chosen[len(systems) : -1], next((name for name in PROMPTS if name in row), None)
    repeated = bool(shared) and shared[0].message["role"] != "assistant"
    if template is not None:
        if repeated and len(shared) > 1:
            raise BadRow("`prompt` would replace the conversation in 'chosen' and 'rejected'. Leave it out.")
        return [*systems, turn("user", fill(template, row)), *([] if repeated else shared)]
    if repeated or (systems and not name):
        return _prepend_prompt(row, name, chosen[:-1])
    if not (prompt := _conversation_before(row, chosen[-1])):
        if name is None and "prompt" not in row.values:
            raise BadRow(
                "field 'prompt' is missing. Give the pair's prompt that column or name its own in `prompt`, or write "
                "both sides as lists of messages."
            )
        prompt = _instruction(row) if name == "instruction" else _turns(row, name or "prompt", "user")
    return [each for each in systems if each not in prompt] + prompt + shared


def _prepend_prompt(row: Fields, name: str | None, turns: list[Turn]) -> list[Turn]:
    known = [each.message for each in turns]
    if name and is_list(row.values[name]):
        prompt = read_turns(row, name)
        return turns if all(each.message in known for each in prompt) else prompt + turns
    if name and any(row.values[name] == message["content"] for message in known):
        row.get(name)
    return turns


def _conversation_before(row: Fields, reply: Turn) -> list[Turn]:
    """ShareGPT's prompt, which may go on to the chosen reply. One that ends in another reply is no prompt."""
    if (name := row.first("conversations", "messages")) not in row:
        return []
    turns = read_turns(Fields({name: row.values[name]}), name)  # on a copy, as it may yet go unused
    prompt = turns[:-1] if turns and turns[-1].message == reply.message else turns
    if not prompt or prompt[-1].message["role"] == "assistant":
        return []
    return read_turns(row, name)[: len(prompt)]


SHAPES = [
    RowShape("messages", ("messages",), partial(_conversation, "messages")),
    RowShape("sharegpt", ("conversations",), partial(_conversation, "conversations")),
    RowShape("alpaca", ("instruction", "output"), _alpaca),
    RowShape("prompt-completion", ("prompt", "completion"), partial(_exchange, "prompt", "completion")),
    RowShape("question-answer", ("question", "answer"), partial(_exchange, "question", "answer")),
    RowShape("text", ("text",), lambda row: Passage(row.text("text"))),
    RowShape("token-ids", ("input_ids",), _tokens),
]


def _prompt(name: str, row: Fields) -> Prompt:
    """A conversation's last reply is its reference, and no part of the prompt."""
    if name == "instruction":
        turns, as_messages = _instruction(row), False
    else:
        turns = read_turns(row, name) if name in ("messages", "conversations") else _turns(row, name, "user")
        as_messages = holds_messages(row.values[name])
    reference = None
    while turns and turns[-1].message["role"] == "assistant":
        reference = reference or (turns[-1].message["content"] if turns[-1].target else None)
        turns = turns[:-1]
    return Prompt(in_setting(row, as_context(turns)), as_messages, reference or reference_of(row))


def ends_in_a_reply(row: Fields, shape: RowShape) -> bool:
    """Of a row that has one of the `PROMPT_SHAPES`, or a template's. The row is read on a copy."""
    copy = Fields(row.values)
    if shape.name in ("messages", "sharegpt"):
        return any(each.message["role"] == "assistant" for each in read_turns(copy, shape.needs[0])[-1:])
    if shape.name == "table":
        prompt = shape.read(copy)
        return isinstance(prompt, Prompt) and bool((prompt.reference or "").strip())
    replies = (copy.values.get(name) for name in REFERENCES)
    return any(not is_empty(reply) and str(reply).strip() for reply in replies)


def _without_a_prompt(row: Fields) -> Prompt:
    return Prompt(in_setting(row, [turn("user", "")]), True, reference_of(row))


def filled_prompt(prompt: str, completion: str | None, row: Fields) -> Prompt:
    reference = reference_of(row) if completion is None else fill(completion, row, lists=False)
    return Prompt(Chat([turn("user", fill(prompt, row))]), False, reference)


def reference_of(row: Fields) -> str | None:
    """A column that is neither text nor a reply is left to the user's own rewards."""
    for name in (name for name in REFERENCES if name in row):
        with contextlib.suppress(BadRow, IndexError):
            return _turns(row, name, "assistant")[-1].message["content"]
    return None


WITHOUT_A_PROMPT = RowShape("columns", (), _without_a_prompt)
PROMPT_SHAPES = [  # The first that fits is taken, since the other columns are for the rewards.
    RowShape(shape, (column,), partial(_prompt, column))
    for column, shape in {
        "prompt": "prompt-completion",
        "messages": "messages",
        "conversations": "sharegpt",
        "question": "question-answer",
        "problem": "question-answer",
        "instruction": "alpaca",
    }.items()
]
