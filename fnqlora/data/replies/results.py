"""The tokens that stand between a reply that calls tools and the next: the results, in the template's markup."""

import bisect
import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from fnqlora.data.rows import BadRow, DataRow
from fnqlora.data.spans import common_start
from fnqlora.data.template import Template

_RESULT = "fnqresult"
_CUT = " [cut off]"
_LONGEST_TOKEN = 32  # in characters, on average over a text


class ResultWriter:
    """It renders the results after a stand-in for the conversation, whose own tokens therefore stay as they are."""

    def __init__(self, template: Template, stop: Collection[int]) -> None:
        self._template, self._vocabulary, self._stop = template, template.vocabulary, stop

    def fitted(
        self, results: Sequence[DataRow], tools: list[DataRow], room: int
    ) -> tuple[list[DataRow], list[int]] | None:
        """The tools' messages, the longest of them cut so that all fit, and their tokens. None if they cannot."""

        def cut(length: int) -> list[DataRow]:
            texts = (each["content"] for each in results)
            texts = (text if len(text) <= length + len(_CUT) else text[:length] + _CUT for text in texts)
            return [each | {"content": text} for each, text in zip(results, texts, strict=True)]

        def is_over(length: int) -> bool:
            return len(self.tokens(cut(length), tools)) > room

        longest = _LONGEST_TOKEN * room
        if len(tokens := self.tokens(cut(longest), tools)) <= room:
            return cut(longest), tokens
        length = bisect.bisect_left(range(longest), True, key=is_over) - 1
        return None if length < 0 else (cut(length), self.tokens(cut(length), tools))

    def tokens(self, results: Sequence[DataRow], tools: list[DataRow]) -> list[int]:
        """From after the token that ended the reply, through the generation prompt."""
        shown = [
            {"role": "tool", "name": self._as_text(each["name"]), "content": self._as_text(each["content"])}
            | {"tool_call_id": f"call{number:05}"}
            for number, each in enumerate(results)
        ]
        with contextlib.suppress(BadRow):  # Some templates take only one call in a turn.
            return self._after(shown, shown, tools)
        return self._after(shown[:1], shown, tools)

    def _after(self, called: list[DataRow], results: list[DataRow], tools: list[DataRow]) -> list[int]:
        calls = [
            {"id": each["tool_call_id"], "type": "function", "function": {"name": each["name"], "arguments": {}}}
            for each in called
        ]
        before: list[Any] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        text = self._template.render([*before, *results], tools, prompt=True)
        marked = self._template.render([*before, results[0] | {"content": _RESULT}, *results[1:]], tools, prompt=True)
        if _RESULT not in marked:
            raise BadRow(f"the template ({self._template.name}) drops the results of tools. {self._template.cure}")
        reply = common_start(text, self._template.render(before[:1], tools, prompt=True))
        result = common_start(text, marked[: marked.index(_RESULT)])

        encoding = self._vocabulary.encode([text])[0]
        ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
        between = range(bisect.bisect_left(starts, reply), bisect.bisect_left(starts, result))
        if ends := [index for index in between if ids[index] in self._stop]:
            return ids[ends[-1] + 1 :]
        end = common_start(text, self._template.render(before, tools).rstrip())  # No stop token follows the call.
        return ids[self._vocabulary.overlapping(ids, encoding.offsets, end, len(text))]

    def _as_text(self, text: str) -> str:
        """A space of no width keeps a control token's name from being read as that token."""
        return self._vocabulary.control.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)
