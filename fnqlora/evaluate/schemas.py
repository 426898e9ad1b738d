"""Holding a reply's content to a JSON schema. llguidance says which tokens may come next."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fnqlora.data import reasoning, template
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rendering import Renderer
from fnqlora.data.replies import Reply
from fnqlora.errors import UserError
from fnqlora.evaluate.answers import ReplyFormat

_GRAMMAR = "start: /[ \\n]{1,4}/? value\nvalue: %json "
_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,32}"}}  # A model may write white space for ever.
_THOUGHT, _CONTENT = "fnqthought", "fnqcontent"
_LONGEST_MARKUP = 16  # tokens


class Routes(NamedTuple):
    """The tokens between a prompt and its reply's content. None is a way that is closed."""

    direct: list[int] | None
    opening: list[int] | None  # of a thought
    closing: list[int]


class Constraint:
    """For one sequence. The model may reason before the content, where its template has a place for that."""

    def __init__(self, matcher: Any, routes: Routes, stops: list[int], size: int) -> None:
        self._matcher, self._routes, self._stops, self._size = matcher, routes, stops, size
        self._read: int | None = None  # how many new tokens lie behind the matcher, once the content has begun

    @property
    def fault(self) -> str:
        """Why the reply had to end before it fitted, if it did."""
        return _cause(self._matcher)

    def __call__(self, new: list[int]) -> np.ndarray:
        direct, opening, closing = self._routes
        if self._read is None and opening is not None and new[: len(opening)] == opening:
            if new[len(opening) :][-len(closing) :] != closing:
                return ~self._only(self._stops)
            self._read = len(new)
        if self._read is None:
            routes = [route for route in (direct, opening) if route and route[: len(new)] == new and route != new]
            if routes or new == direct:
                ahead = self._only([route[len(new)] for route in routes])
                return ahead | self._next_in_the_content() if new == direct else ahead
            self._read = len(direct or ())
        self._matcher.consume_tokens(new[self._read :])
        self._read = len(new)
        return self._next_in_the_content()

    def _next_in_the_content(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=self._size, bitorder="little").astype(bool)
        return allowed if allowed.any() else self._only(self._stops)

    def _only(self, tokens: list[int]) -> np.ndarray:
        return np.isin(np.arange(self._size), tokens)


class Schemas:
    """For one model, with `size` tokens."""

    def __init__(self, replies: ReplyFormat, size: int) -> None:
        self._replies, self._size = replies, size

    def compile(self, schema: Any, as_a_reply: bool = True) -> Callable[[list[int]], Constraint]:
        """The function from a prompt to its constraint. Unless it is `as_a_reply`, the JSON comes at once."""
        import llguidance

        if not isinstance(schema, dict):
            raise UserError('A JSON schema is an object, such as {"type": "object"}.')
        matcher = llguidance.LLMatcher(self._tokenizer, _GRAMMAR + json.dumps(schema | _OPTIONS), log_level=0)
        if fault := _cause(matcher):
            raise UserError(f"The JSON schema cannot be enforced: {fault}. Change that, or leave it out.")
        stops = list(self._replies.stop)
        routes = self._routes if as_a_reply and self._replies.is_chat else lambda _: Routes([], None, [])
        return lambda prompt: Constraint(matcher.deep_copy(), routes(prompt), stops, self._size)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import llguidance.hf

        tokenizer = self._replies.tokenizer
        return llguidance.hf.from_tokenizer(tokenizer, max(self._size, len(tokenizer)), list(self._replies.stop))

    def _routes(self, prompt: list[int]) -> Routes:
        """The shortest markup after which the parser of replies takes a word for content, and for a thought."""
        before_content, before_a_thought, closing = self._markup
        thought, content = self._encode(_THOUGHT), self._encode(_CONTENT)

        def shortest(markup: list[int], rest: list[int], wanted: Reply) -> list[int] | None:
            ends = (markup[len(markup) - count :] for count in range(len(markup) + 1))
            return next((end for end in ends if self._replies.parse(prompt, end + rest) == wanted), None)

        direct = shortest(before_content, content, Reply(_CONTENT, "", []))
        opening = (
            shortest(before_a_thought, thought + closing + content, Reply(_CONTENT, _THOUGHT, [])) if closing else None
        )
        if opening == []:  # The prompt has opened the thought.
            return Routes(None, opening, closing)
        return Routes(direct or [], opening, closing)

    @functools.cached_property
    def _markup(self) -> tuple[list[int], list[int], list[int]]:
        """What the template writes before content, before a thought, and after one."""
        renderer = Renderer(template.settled(self._replies.tokenizer))

        def written(**thought: str) -> str:
            return renderer.whole(Chat([turn("user", "a"), turn("assistant", _CONTENT, **thought)])).text

        before_content = self._encode(written().partition(_CONTENT)[0].rstrip(" "))[-_LONGEST_MARKUP:]
        if not reasoning.has_a_place(renderer.template):
            return before_content, [], []
        before, _, after = written(reasoning_content=_THOUGHT, thinking=_THOUGHT).partition(_THOUGHT)
        closing = self._encode(after.partition(_CONTENT)[0].strip())
        return before_content, self._encode(before.rstrip())[-_LONGEST_MARKUP:], closing

    def _encode(self, text: str) -> list[int]:
        return self._replies.tokenizer.encode(text, add_special_tokens=False)


def _cause(matcher: Any) -> str:
    """Without its place in our grammar."""
    return re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", matcher.get_error().partition("\n")[0])
