"""Reading whether a row's reply is good or bad, for an objective that learns from both."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fnqlora.data import unread, verdicts
from fnqlora.data.messages import Chat, as_context
from fnqlora.data.rows import BadColumn, BadRow, Fields, Passage, as_switch, fold, is_empty
from fnqlora.data.shapes import Content

COLUMN = "label"  # of a dataset's `extras`: 1 for a good reply, and 0 for a bad one
NO_MARK, DROPPED_AS_BAD = "no mark", "marks the reply as bad"  # why a row is dropped, with marks and without
TO_LEARN_FROM_THEM = "To learn from bad replies too, pass `marked=True`."
HOW_TO_MARK = "Mark each reply in a column such as 'label', with true or false, 1 or 0, good or bad, or up or down."
_MISSING = "", "-", "nan", "na", "n/a", "none", "null"  # as tables write it
_BUTTONS = "vote", "thumb", "thumbs", "reaction"  # within an object
_OF_A_TURN = re.compile(r"\w+(\[\d+\])?")


class _Mark(NamedTuple):
    path: str
    name: str
    value: Any

    @property
    def is_good(self) -> bool | None:
        return verdicts.is_good(self.name, self.value)


class Marker:
    """Of one source."""

    def __init__(self) -> None:
        self._spellings_of_bad: dict[str, set[bool]] = {}  # by column: whether it was -1, and not 0

    def take(self, record: Content, row: Fields) -> tuple[Content, bool | None]:
        """The record with only the reply that is marked as its target, and whether that is good."""
        if isinstance(record, Passage):
            raise BadColumn("plain text has no reply to mark. Name a `prompt` and a `completion`.")
        turns = [fields for fields in row.inner() if _is_a_turn(fields)]
        if earlier := [mark for fields in turns[:-1] for mark in _marks(fields) if mark.is_good is not None]:
            raise BadRow(f"field {earlier[0].path!r} marks a turn before the last. Give each marked reply a row.")
        of_the_turn = [mark for fields in turns[-1:] for mark in _marks(fields)]
        buttons = sum(verdicts.is_a_button(name) for fields in (row, *turns[-1:]) for name in fields.values)
        is_good = self._verdict([*_marks(row), *of_the_turn], has_both_buttons=buttons > 1)
        return _with_its_reply(record, bool(of_the_turn)) if isinstance(record, Chat) else record, is_good

    def _verdict(self, marks: list[_Mark], has_both_buttons: bool) -> bool | None:
        if marks and all(mark.is_good is None for mark in marks):
            path, _, value = marks[0]
            is_a_scale = re.fullmatch(r"-?[\d.]+", str(value).strip())  # Skipping this row would leave its 1 as good.
            kind = BadColumn if is_a_scale else BadRow
            raise kind(f"field {path!r} is {value!r:.40}, which is neither good nor bad. {HOW_TO_MARK}")
        marks = [mark for mark in marks if mark.is_good is not None]
        if has_both_buttons:  # One that was not pressed then says nothing.
            marks = [x for x in marks if not verdicts.is_a_button(x.name) or as_switch(x.value) is not False]
        for mark in marks:
            self._refuse_three_values(mark)
        for one, other in itertools.pairwise(marks):
            if one.is_good != other.is_good:
                cure = f"Keep one, as with {unread.ignoring([other.path], ())}."
                raise BadRow(f"field {one.path!r} is {one.value!r} and {other.path!r} is {other.value!r}. {cure}")
        return marks[0].is_good if marks else None

    def _refuse_three_values(self, mark: _Mark) -> None:
        if verdicts.is_minus_one(mark.value) or str(mark.value).strip() in ("0", "0.0"):
            (spellings := self._spellings_of_bad.setdefault(mark.name, set())).add(verdicts.is_minus_one(mark.value))
            if len(spellings) > 1:
                fault = f"field {mark.path!r} has both -1 and 0, so 0 may be no verdict"
                raise BadColumn(f"{fault}. Leave such cells empty.")


def _is_a_turn(fields: Fields) -> bool:
    return bool(_OF_A_TURN.fullmatch(fields.path)) and ("role" in fields or "from" in fields)


def _marks(fields: Fields) -> Iterator[_Mark]:
    """Those that can be read then count as read. A column that a template has taken is none."""
    for name, value in list(fields.values.items()):
        is_free = fields.is_unread(name) or (bool(fields.path) and verdicts.is_bad(name, value))
        if not (is_free and verdicts.may_judge(name)) or fields.name(name) in fields.paths_read:
            continue
        if isinstance(value, Mapping):
            inner = next((key for key in (*verdicts.OF_A_RATING, *_BUTTONS) if not is_empty(value.get(key))), None)
            mark = inner and _Mark(f"{fields.name(name)}.{inner}", name, value[inner])
        else:
            mark = _Mark(fields.name(name), name, value) if fold(value) not in _MISSING else None
        if mark and mark.is_good is not None:
            fields.get(name)
        yield from [mark] if mark else ()


def _with_its_reply(chat: Chat, is_marked_itself: bool) -> Chat:
    """That is all which follows the user's last turn. One that says that it is bad has been left out so far."""
    start = max((number for number, turn in enumerate(chat.turns, 1) if turn.message["role"] == "user"), default=0)
    reply = chat.turns[start:]
    if is_marked_itself and reply and reply[-1].message["role"] == "assistant":
        reply[-1] = reply[-1]._replace(target=True, flag=None)
    return chat._replace(turns=as_context(chat.turns[:start]) + reply)
