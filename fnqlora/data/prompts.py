"""What inference needs from training: a prompt's tokens, and the token that ends a reply."""

import contextlib
import functools
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from fnqlora.data import column_templates, template
from fnqlora.data.config import DataConfig
from fnqlora.data.images import marks
from fnqlora.data.images.processor import Processed, Processor, check_placeholders
from fnqlora.data.messages import Chat, as_context, turn
from fnqlora.data.rendering import Renderer
from fnqlora.data.rows import IMAGE_MARK, JSON, BadRow, as_row
from fnqlora.data.spans import Rendered, SpanFinder
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.errors import UserError
from fnqlora.models.vision.image import Input

_REPLY = "Hello"
_EXCHANGE = Chat([turn("user", "a"), turn("assistant", _REPLY)])


def has_the_form(text: str, prompt_template: str) -> bool:
    """Whether `text` could have come from the template, which has some text of its own."""
    first, *rest = map(re.escape, column_templates.split(prompt_template)[0])
    # Each is taken where it first occurs, so that no text takes long.
    pattern = first + "".join(f"(?>.+?{each})" for each in rest[:-1]) + "".join(f".+{last}" for last in rest[-1:])
    return _has_words(prompt_template) and bool(re.fullmatch(pattern, text, re.DOTALL))


def _has_words(prompt_template: str) -> bool:
    return bool(column_templates.PLACEHOLDER.sub("", prompt_template).strip())


def filled_beside_images(text: str, count: int, templates: Sequence[str | None]) -> str:
    """`filled`, for a text with so many images' marks. They stand where the template has as many, or else first."""
    words, only = text.replace(IMAGE_MARK, "", count), templates[0] if len(templates) == 1 else None
    plain = [each and each.replace(IMAGE_MARK, "") for each in templates]
    whole = filled(words, plain)
    if only and count and only.count(IMAGE_MARK) == count:
        fixed, *rest = column_templates.split(only)[0]
        if not rest and whole.strip() == fixed.replace(IMAGE_MARK, "").strip():
            return fixed
        if rest and (whole != words or not _has_words(str(plain[0]))):
            return user_turn(words, only)
    return text if whole == words else IMAGE_MARK * count + whole


def filled(text: str, templates: Sequence[str | None]) -> str:
    """A user's turn, for a run whose sources had these. None is for one whose rows needed no template."""
    if len(templates) == 1:
        return text if templates[0] is None else user_turn(text, templates[0])
    worded = [each for each in templates if each and _has_words(each)]
    if len(worded) == len(templates) and not any(has_the_form(text, each) for each in worded):
        raise UserError(
            f"The run's prompts were {' or '.join(map(repr, worded))}. Write the prompt in one of those forms."
        )
    return text


def user_turn(text: str, prompt_template: str) -> str:
    """`text` is the template's one column, a JSON object of its several columns, or the filled template."""
    columns = column_templates.placeholders(prompt_template)
    if not columns:  # It is fixed words beside an image, in whose place the user may ask something else.
        return text if text.strip() else column_templates.split(prompt_template)[0][0]
    if len(columns) == 1:
        filled = has_the_form(text, prompt_template)
        return text if filled else column_templates.fill(prompt_template, as_row({columns[0]: text}))
    with contextlib.suppress(ValueError, BadRow, RecursionError):
        return column_templates.fill(prompt_template, as_row(JSON.decode(text)))
    if has_the_form(text, prompt_template):
        return text
    example = ", ".join(f'"{column}": "..."' for column in columns)
    raise UserError(f"The run's prompts were {prompt_template!r}. Pass their columns as the prompt: '{{{example}}}'.")


class Prompter:
    """Prompts as a run's model knows them."""

    def __init__(
        self, tokenizer: Any, as_trained: bool, system: str | None = None, tools: Any = None,
        processor_keywords: Mapping[str, Any] | None = None,
    ) -> None:  # fmt: skip
        """With `as_trained`, a chat ends in what stood before a reply in training, which a generation prompt may not.

        `system` and `tools` are for chats that have none.
        """
        self._tokenizer, self._as_trained, self._system, self._tools = tokenizer, as_trained, system, tools
        self.vocabulary, self.processor = Vocabulary(tokenizer), Processor(tokenizer, processor_keywords or {})

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(template.settled(self._tokenizer))

    @functools.cached_property
    def _spans_of_a_reply(self) -> int:
        return len(self._renderer.whole(_EXCHANGE).spans)

    @functools.cached_property
    def shows_tools(self) -> bool:
        tool = {"name": "fnqtool", "description": "", "parameters": {"type": "object", "properties": {}}}
        with contextlib.suppress(BadRow):
            return "fnqtool" in self._renderer.prompt(
                Chat([turn("user", "a")], [{"type": "function", "function": tool}])
            )
        return False

    def of_text(self, text: str) -> list[int]:
        ids, bos = self.vocabulary.encode([text])[0].ids, self.vocabulary.bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def input_of(self, chat: Chat) -> Input:
        if self.processor.exists and marks.has_a_bare_mark(chat, anywhere=False):
            raise BadRow(f"a turn has the mark {IMAGE_MARK}, and no image for it.")
        images = tuple(map(self.processor.measure, marks.pictures_of(chat)))
        tokens = self.of_chat(chat, images)
        if images:
            check_placeholders(np.array(tokens), images)
        return Input(tokens, images)

    def of_chat(self, chat: Chat, images: Sequence[Processed] = ()) -> list[int]:
        whole, prompted = self._render(chat)
        if images:
            whole = whole and self.processor.expand(whole, images)
            prompted = self.processor.expand(Rendered(prompted, [], []), images).text
        if whole is None:
            return self.vocabulary.encode([prompted])[0].ids
        trained, asked = self.vocabulary.encode([whole.text, prompted])
        first_target = bisect_right(trained.offsets, whole.spans[-self._spans_of_a_reply][0], key=itemgetter(1))
        same = [a == b for a, b in zip(trained.ids, asked.ids, strict=False)]
        return trained.ids[: max(first_target, [*same, False].index(False))]

    def text_of_chat(self, chat: Chat) -> str:
        whole, prompted = self._render(chat)
        return whole.text[: whole.spans[-self._spans_of_a_reply][0]] if whole else prompted

    def _render(self, chat: Chat) -> tuple[Rendered | None, str]:
        """With a reply, if that says where a prompt ends, and with the generation prompt."""
        renderer = self._renderer.with_keywords(chat.keywords)
        turns = as_context(chat.turns)
        if renderer.written_out.describes(chat):
            return None, renderer.prompt(chat)
        if self._system and not any(each.message["role"] == "system" for each in turns):
            turns = [turn("system", self._system), *turns]
        chat = Chat(turns, self._tools if chat.tools is None else chat.tools or None)
        if not self._as_trained or turns[-1].message["role"] == "assistant":
            return None, renderer.prompt(chat)
        return renderer.examples(chat._replace(turns=[*turns, turn("assistant", _REPLY)]))[-1], renderer.prompt(chat)


def room_for_a_reply(notes: Mapping[str, Any]) -> int:
    """The most new tokens by default, for what has a run's `notes`."""
    return max(256, 2 * notes.get("longest_reply", 0))


def end_of_turn(tokenizer: Any) -> list[int]:
    """The first control token after a reply, or else the first added one. Ordinary text is never a stop."""
    try:
        find_spans = SpanFinder(template.settled(tokenizer))
        text = find_spans(_EXCHANGE).text
    except (BadRow, UserError):
        return []
    vocabulary = find_spans.template.vocabulary
    added = {id_ for id_, token in vocabulary.backend.get_added_tokens_decoder().items() if token.content.strip()}
    after = vocabulary.encode([text.rpartition(_REPLY)[2]])[0].ids
    return ([id_ for id_ in after if id_ in vocabulary.control_ids] or [id_ for id_ in after if id_ in added])[:1]


def templates_of(notes: Mapping[str, Any]) -> list[str | None]:
    """Those of a run's sources, with a mark for each column of images."""
    marks_of = dict.fromkeys(notes.get("images", {}).get("columns", ()), IMAGE_MARK)
    return [each and column_templates.replaced(each, marks_of) for each in notes.get("prompts") or [None]]


def processor_keywords(notes: Mapping[str, Any]) -> dict[str, Any]:
    return DataConfig(processor_kwargs=notes.get("data", {}).get("processor_kwargs")).processor_keywords
