"""A conversation as the text that the model sees: whole, with its targets, or as a prompt."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from fnqlora.data import reasoning
from fnqlora.data.messages import Chat
from fnqlora.data.rows import BadColumn, BadRow
from fnqlora.data.spans import Rendered, SpanFinder, common_start
from fnqlora.data.template import Span, Template, check_keywords
from fnqlora.data.written_out import WrittenOut

_MARK = "fnq0qnf"


class Renderer:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.find_spans = SpanFinder(template)
        self._by_keywords: dict[str, Renderer] = {}

    def with_keywords(self, keywords: dict[str, Any] | None) -> "Renderer":
        if not keywords:
            return self
        if (name := json.dumps(keywords, default=str)) not in self._by_keywords:
            if fault := check_keywords(self.template, keywords):
                raise BadColumn(f"field 'chat_template_kwargs' {fault} Pass `ignore='chat_template_kwargs'`.")
            if len(self._by_keywords) > 64:
                self._by_keywords.clear()
            self._by_keywords[name] = Renderer(replace(self.template, keywords=keywords))
        return self._by_keywords[name]

    def examples(self, chat: Chat, every_token: bool = False) -> list[Rendered]:
        """One, unless the template hides part of an earlier reply. With `every_token`, the prompt is learned too."""
        self._refuse_early_ends(chat)
        if self.written_out.describes(chat):
            found = self.written_out.example(chat)
            return [found._replace(spans=[(-1, len(found.text) + 1)]) if every_token else found]
        stages = reasoning.stages(self._prepared(chat), self.template)
        examples = [self.whole(stage, every_token) for stage in stages]
        for stage, example in zip(stages, examples, strict=True) if not every_token else ():
            reasoning.check_learned(stage, example, self.template)
        return examples

    def whole(self, chat: Chat, every_token: bool = False) -> Rendered:
        """Just as the template writes it."""
        rendered = self.find_spans(chat._replace(turns=list(map(self.find_spans.strip_end_token, chat.turns))))
        if every_token:
            return rendered._replace(spans=self._all_but_flagged(chat, len(rendered.text)))
        for number, index in enumerate(index for index, turn in enumerate(chat.turns) if turn.target):
            if chat.turns[index].prefill.strip():
                start = self._after_the_prefill(chat, index, rendered.text)
                later = [(max(a, start), b) for a, b in rendered.spans[number:] if b > start]
                rendered = rendered._replace(spans=rendered.spans[:number] + later)
        return rendered

    def prompt(self, chat: Chat) -> str:
        """One that ends in the assistant's turn is continued."""
        if self.written_out.describes(chat):
            return self.written_out.prompt(chat)
        chat = self._prepared(chat)
        *before, last = (turn.message for turn in chat.turns)
        if last["role"] != "assistant":
            return self.as_it_is(chat)
        if last["content"].lstrip().startswith("<think>") and "</think>" not in last["content"]:
            # Templates would put an empty thought before one that is not closed.
            opened = self.as_it_is(chat._replace(turns=chat.turns[:-1]))
            return re.sub(r"<think>\s*(</think>\s*)?\Z", "", opened) + last["content"].lstrip()
        text = self.template.render([*before, last | {"content": last["content"] + _MARK}], chat.tools)
        if _MARK not in text:
            raise BadRow(f"the template ({self.template.name}) drops the start of the reply. {self.template.cure}")
        return text[: text.rindex(_MARK)]

    def as_it_is(self, chat: Chat) -> str:
        """With the template's generation prompt."""
        messages = [self.find_spans.strip_end_token(turn).message for turn in chat.turns]
        return self.template.render(messages, chat.tools, prompt=True)

    @functools.cached_property
    def written_out(self) -> WrittenOut:
        return WrittenOut(self.find_spans)

    @functools.cached_property
    def _has_a_place_for_reasoning(self) -> bool:
        return reasoning.has_a_place(self.template)

    def _prepared(self, chat: Chat) -> Chat:
        if any("reasoning_content" in turn.message for turn in chat.turns) and not self._has_a_place_for_reasoning:
            return chat._replace(turns=list(map(reasoning.inline, chat.turns)))
        return chat

    def _after_the_prefill(self, chat: Chat, index: int, text: str) -> int:
        messages = [self.find_spans.strip_end_token(turn).message for turn in chat.turns]
        content, at = messages[index]["content"], len(chat.turns[index].prefill.rstrip())
        messages[index] = messages[index] | {"content": content[:at] + _MARK + content[at:]}
        before, mark, _ = self.template.render(messages, chat.tools).partition(_MARK)
        return common_start(before, text) if mark else 0

    def _refuse_early_ends(self, chat: Chat) -> None:
        for number, turn in enumerate(chat.turns, 1):
            text = turn.message.get("reasoning_content", "") + turn.message["content"] if turn.target else ""
            for end in (end for end in (self.find_spans.end, self.find_spans.eos) if end and end in text):
                if self.template.vocabulary.control.sub("", text.partition(end)[2]).strip():
                    raise BadRow(
                        f"turn {number} goes on after {end!r}, which is the token that ends a reply, so the model "
                        "would learn to stop there. Write it in another way."
                    )

    def _all_but_flagged(self, chat: Chat, length: int) -> list[Span]:
        turns = map(self.find_spans.strip_end_token, chat.turns)
        off = [turn._replace(target=turn.message["role"] == "assistant" and turn.flag is False) for turn in turns]
        gaps = self.find_spans(chat._replace(turns=off)).spans if any(turn.target for turn in off) else []
        edges = [-1, *(edge for gap in gaps for edge in gap), length + 1]
        return list(zip(edges[::2], edges[1::2], strict=True))
