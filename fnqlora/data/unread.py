"""The one rule for a field that nothing has read: it is refused, unless it is no part of what a model could learn."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from fnqlora.data import verdicts
from fnqlora.data.rows import BadRow, Fields, as_switch, fold, is_empty, is_list, without_indices

LEARN = re.compile(
    r"(is_|do_|should_|use_|compute_|calculate_)?(train(ing|able)?|learn|(step_)?loss)(_on|_flag|_mask)?"
)
SKIP = re.compile(r"(is_)?(masked|ignored?|skip(ped)?|excluded?)(_from)?(_loss|_training)?")
WEIGHT = re.compile(r"((loss|sample|example|train)_)?weight|loss_scale")
# Columns that describe a row, and are not a second half of it.
METADATA = re.compile(
    r"(.*[_ ])?(ids?|idx|index|urls?|source|meta|metadata|timestamp|date|held_out)|unnamed.*|column \d+|__.*|#"
)
ASKS = ("text", "prompt", "question", "instruction", "query", "problem", "input")
ANSWERS = ("completion", "answer", "response", "output", "solution", "reply", "target")
_OPTIONS = ("choices", "options")
_CONTENT = {*ASKS, *ANSWERS, *_OPTIONS, "context", "passage", "hint", "reasoning", "reasoning_content"}
_OF_A_REPLY = re.compile(
    rf"(?<![a-z])({'|'.join(ANSWERS)}|reasoning|thinking|thought|cot|rationale|explanation|generation|label)s?(?![a-z])"
)
_TAGS = re.compile(r"(.*[_ ])?(tags|keywords|labels|categories|topics|languages|ids|urls|sources)")

_MEDIA = re.compile(
    r"(image|img|photo|picture|video|audio)s?([_ ]?(urls?|paths?|files?|base64|bytes|\d+))?|pixel_values"
)
_MEDIA_FILE = re.compile(
    r"(?i)[^\n]{1,2000}\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif|mp[34]|webm|avi|wav|flac|ogg)(\?\S*)?\s*\Z"
    r"|data:(image|video|audio)/"
)
_OTHER_MEDIA = re.compile(r"(?i)^(video|audio)|\.(mp[34]|webm|avi|wav|flac|ogg)\b|data:(video|audio)/")
_OF_A_CONVERSATION = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")
_BY_TOKEN = re.compile(r"labels|((loss|completion|assistant)_)?masks?|train(ing)?_details?")

_PART_OF_A_DATE_OR_NUMBER = re.compile(
    r"(?i)\W*\d[\d\Wtz]*(st|nd|rd|th|[ap]m)?\W*|(am|pm|at|utc|gmt\S*|(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?"
    r"|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?)[.,]?"
)
_WITHOUT_SPACES = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{3}")  # about a word
_LOOKED_AT = 2000  # characters


class Field(NamedTuple):
    path: str
    name: str  # its last key
    value: Any
    depth: int  # 0 for a column, or a field of a turn


class Used(NamedTuple):
    """The texts that are read of a row."""

    prompts: list[str]
    replies: list[str]


class Leftovers(NamedTuple):
    """By their paths."""

    names: list[str]  # all of them, without indices
    prose: list[str]
    bad: list[str]  # those that mark the reply as bad
    doubtful: list[Field]  # those that may


def of(row: Fields, ignore: Collection[str], used: Callable[[], Used], layout_is_known: bool) -> Leftovers:
    """Unless the `layout_is_known`, a column's name may mean anything."""
    found = Leftovers([], [], [], [])
    texts = functools.cache(used)
    for field in _fields(row, ignore):
        if fault := _fault(field) or (layout_is_known and not field.depth and _fault_in_conversation(field)):
            raise refusal(field.path, fault, ignore)
        if not field.depth and not verdicts.says_bad(field.name):
            found.names.append(without_indices(field.path, "[]"))
        if verdicts.is_bad(field.name, field.value):
            found.bad.append(field.path)
        elif _may_be_bad(field, layout_is_known):
            found.doubtful.append(field)
        elif is_list(field.value) and _is_picked_from(field.path, row):
            continue  # Its other items follow.
        elif _is_content(field) and not _is_repeated(field, texts()):
            found.prose.append(field.path)
    return found


def refuse_media(row: Fields, ignore: Collection[str]) -> None:
    for field in _fields(row, ignore):
        if _is_media(field):
            raise refusal(field.path, _unseen(field), ignore)


def refusal(path: str, fault: str, ignore: Collection[str]) -> BadRow:
    return BadRow(f"field {path!r} {fault}. If it means something else, pass {ignoring([path], ignore)}.")


def ignoring(paths: list[str], already: Collection[str]) -> str:
    """The argument that leaves them out."""
    names = tuple(dict.fromkeys([*already, *map(without_indices, paths)]))
    return f"`ignore={names[0] if len(names) == 1 else names!r}`"


def belongs_to_a_reply(path: str) -> bool:
    """By its name."""
    return bool(_OF_A_REPLY.search(path))


def is_prose(text: str, words: int = 2) -> bool:
    """An id, a number, a date or a label is not."""
    pieces = _WITHOUT_SPACES.sub(" word ", text[:_LOOKED_AT]).split()
    return len(pieces) >= words and sum(not _PART_OF_A_DATE_OR_NUMBER.fullmatch(piece) for piece in pieces) >= words


def _fields(row: Fields, ignore: Collection[str]) -> Iterator[Field]:
    """At every depth, an object before what it holds."""

    def walk(path: str, name: str, value: Any, depth: int) -> Iterator[Field]:
        if is_empty(value) or path in row.paths_read:
            return
        if ignore and (named := {name, without_indices(path)}.intersection(ignore)):
            row.ignored.update(named)
            return
        yield Field(path, name, value, depth)
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from walk(f"{path}.{fold(key)}", fold(key), item, depth + 1)
        elif is_list(value) and not _is_one_field(path, value, row):
            for index, item in enumerate(value):
                if isinstance(item, str | Mapping | list | tuple):
                    yield from walk(f"{path}[{index}]", name, item, depth + 1)

    for fields, name, value in row.unread():
        yield from walk(fields.name(name), name, value, 0)


def _is_one_field(path: str, items: Any, row: Fields) -> bool:
    """A list of texts is judged whole, as its items may be the words of a sentence, or the options of a question."""
    is_plain = all(isinstance(item, str | int | float) for item in items)
    names_a_file = any(isinstance(item, str) and _MEDIA_FILE.match(item) for item in items)
    return is_plain and not names_a_file and not _is_picked_from(path, row)


def _is_picked_from(path: str, row: Fields) -> bool:
    return any(read.startswith(f"{path}[") for read in row.paths_read)


def _texts(field: Field) -> list[str]:
    """Its own, and not those of the objects inside it."""
    if isinstance(field.value, str):
        return [field.value]
    if not is_list(field.value) or not all(isinstance(item, str | int | float) for item in field.value):
        return []
    return [str(item) for item in field.value if isinstance(item, str) or _is_an_option(field)]


def _is_an_option(field: Field) -> bool:
    return not set(_OPTIONS).isdisjoint(without_indices(field.path).split("."))


def _may_be_bad(field: Field, layout_is_known: bool) -> bool:
    parent = without_indices(field.path).removesuffix(field.name).strip(".").rpartition(".")[2]
    if field.depth and verdicts.may_rate(parent) and field.name in verdicts.OF_A_RATING:
        return verdicts.may_be_bad(parent, field.value, layout_is_known)
    return verdicts.may_be_bad(field.name, field.value, layout_is_known and not field.depth)


def _is_content(field: Field) -> bool:
    if not (text := " ".join(_texts(field))).strip():
        return False
    if _is_an_option(field):
        return is_list(field.value) or bool(field.depth) or is_prose(text, words=1)
    if is_list(field.value) and _TAGS.fullmatch(field.name):
        return any(is_prose(item, words=4) for item in _texts(field))
    return is_prose(text, words=1 if field.name in _CONTENT else 4 if METADATA.fullmatch(field.name) else 2)


def _is_repeated(field: Field, used: Used) -> bool:
    """A text that only the reply has may be the input that the reply was made from."""
    prompts, replies = ([fold(text) for text in side] for side in used)
    if field.path == "text":  # Many datasets have their other columns there, in a template.
        pieces = (fold(piece) for side in used for text in side for piece in text.split("\n\n"))
        if all(piece in fold(field.value) for piece in pieces):
            return True
    within = prompts + replies if belongs_to_a_reply(field.path) else prompts
    equal = () if _is_an_option(field) else replies
    return all(text in equal or any(text in each for each in within) for text in map(fold, _texts(field)))


def _is_media(field: Field) -> bool:
    if isinstance(field.value, str):
        encoded = len(field.value) >= 256 and " " not in field.value
        by_name = field.name == "image_url" or (encoded and _MEDIA.fullmatch(field.name))
        return bool(by_name or _MEDIA_FILE.match(field.value))
    return bool(_MEDIA.fullmatch(field.name)) and not isinstance(field.value, int | float)


def _unseen(field: Field) -> str:
    if _OTHER_MEDIA.search(f"{field.name} {field.value!s:.2000}"):
        return "would not be seen, as video and sound are not supported. Take such rows out"
    if field.path.removesuffix("[0]") == field.name:
        return f"holds an image that would not be seen. Pass `image={field.name!r}`"
    return "holds an image that would not be seen. Move it into a turn, or into a column of its own"


def _fault(field: Field) -> str | None:
    if _is_media(field):
        return _unseen(field)
    is_word = isinstance(field.value, bool | str) and str(field.value).lower() in ("true", "false")
    return _fault_if_excluded(field) if is_word else None  # A number may be a measure.


def _fault_if_excluded(field: Field) -> str | None:
    _, name, value, _ = field
    if (LEARN.fullmatch(name) and as_switch(value) is False) or (SKIP.fullmatch(name) and as_switch(value)):
        return f"is {value!r}, so this is not to be learned. Take such rows out"
    return None


def _fault_in_conversation(field: Field) -> str | None:
    _, name, value, _ = field
    if name == "mask" and as_switch(value) is not None:
        return "could mean to learn this or not to. Write it as 'train'"
    if WEIGHT.fullmatch(name) and not as_switch(value) and re.fullmatch(r"[\d.e-]+|False", str(value)):
        return f"is {value!r}, but all examples weigh the same. Name it in `extras`, for a loss of your own"
    flags = is_list(value) and len(value) and not isinstance(value[0], str)
    if name in _OF_A_CONVERSATION or (flags and any(kind.fullmatch(name) for kind in (_BY_TOKEN, LEARN, SKIP, WEIGHT))):
        return "would change the example, and cannot be read here. Take it out"
    return _fault_if_excluded(field)
