"""Chooses the response template for a tokenizer, and parses tokens with it."""

import functools
from collections.abc import Sequence
from typing import Any

from fnqlora.data import template
from fnqlora.data.replies import stops
from fnqlora.data.replies.cases import cases
from fnqlora.data.replies.derive import derive
from fnqlora.data.replies.layout import Layout
from fnqlora.data.replies.reader import Reader, Reply
from fnqlora.data.rows import BadRow, DataRow
from fnqlora.errors import UserError


class ReplyParser:
    """Parses replies as they are written under `tokenizer.chat_template`, or under `plain` if it has none.

    >>> ReplyParser(tokenizer).parse(prompt_tokens, reply_tokens)
    Reply(content='yes', reasoning='It is late.', tool_calls=[])
    """

    def __init__(self, tokenizer: Any) -> None:
        self._layout = layout = _layout(tokenizer)
        self._reader = _choose(layout, tokenizer)
        self._vocabulary = vocabulary = layout.template.vocabulary
        # A group of samples shares its prompt, and so does each prefix of a streamed reply.
        self._prefill = functools.lru_cache(maxsize=64)(lambda tokens: self._reader.prefill(vocabulary.decode(tokens)))

    def parse(
        self,
        prompt_tokens: Sequence[int],
        reply_tokens: Sequence[int],
        tools: list[DataRow] | None = None,
        *,
        partial: bool = False,
        until: Sequence[str] = (),
    ) -> Reply:
        """The reply, with whatever the prompt holds of it. Pass no prompt tokens for one that is not a chat.

        A call that is malformed or cut off stays in `content`. `tools` give the types of arguments that the template
        writes unquoted. With `partial`, more tokens are to come: text that may yet become markup is held back, so
        that each field only ever grows. The reply ends before any text of `until`.
        """
        text = stops.before(self._vocabulary.decode_within(reply_tokens), until, partial)
        return self._reader.read(self._prefill(tuple(prompt_tokens)) + text, tools, partial=partial)

    @property
    def reads_calls(self) -> bool:
        return self._layout.syntax is not None

    def before_a_broken_call(self, content: str) -> str:
        """A reply's content, up to any call that stayed in it for being malformed or cut off."""
        starts = [self._reader.start_of_a_call(content), *map(content.find, self._layout.call_tags)]
        return content[: min((start for start in starts if start >= 0), default=None)].strip()


def response_template(tokenizer: Any) -> dict[str, Any] | None:
    """What `tokenizer.parse_response` needs for this chat template, or None if that writes no replies."""
    layout = _layout(tokenizer)
    return _choose(layout, tokenizer).response_template if layout.writes_replies else None


def _layout(tokenizer: Any) -> Layout:
    found = template.find(None, tokenizer)
    try:
        return Layout(template.settle(found))
    except (BadRow, UserError):  # Text can be continued without a template that works.
        return Layout(found)


def _choose(layout: Layout, tokenizer: Any) -> Reader:
    """The tokenizer's own response template, if it reads rightly all that the derived one does."""
    derived = Reader(derive(layout))
    if not (own := getattr(tokenizer, "response_template", None)):
        return derived
    try:
        reader = Reader(own)
    except (ValueError, AttributeError):  # It is for another version of transformers, or its calls have no opening.
        return derived
    fits = all(case.is_read_by(reader) for case in cases(layout) if case.is_read_by(derived))
    return reader if fits else derived
