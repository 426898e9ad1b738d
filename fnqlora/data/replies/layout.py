"""Finds a chat template's markers, from the markup that it puts between the parts of the probes' replies."""

import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from fnqlora.data.replies import calls, markup, probes
from fnqlora.data.replies.markup import CONTENT, REASONING, RESULT, Markup
from fnqlora.data.rows import DataRow
from fnqlora.data.template import Template

START = "start"  # of a reply, or of what follows its thought
CALL = "fnqbody"
END = "end"
_PARTS = re.compile(f"({CONTENT}|{REASONING}|{CALL})")


class Thought(NamedTuple):
    opening: Markup
    closing: Markup


THINK = Thought(("<think>",), ("</think>",))
_THINK_TAGS = THINK.opening + THINK.closing


class Layout:
    """How one template lays out an assistant's turn."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.syntax = calls.recognise(template)
        self.prompt = markup.split(probes.render(template, prompt=True))
        self._replies = self._render_replies()
        if not any(REASONING in text for text in self._replies):
            self._replies += [text for text in self._render_replies(**probes.THINKING_ON) if REASONING in text]

    def _render_replies(self, **keywords: bool) -> list[str]:
        messages = [message for message in probes.REPLIES if self.syntax or "tool_calls" not in message]
        texts = [probes.render(self.template, message, **keywords) for message in messages]
        if self.syntax:
            texts = [text.replace(self.syntax.body, CALL) for text in texts]
        return [text for text in texts if _PARTS.search(text) and not any(key in text for key in probes.ARGUMENTS)]

    @property
    def writes_replies(self) -> bool:
        return any(CONTENT in text for text in self._replies)

    def _before(self, *parts: str) -> list[Markup]:
        """The markup from the question up to each reply that starts with one of `parts`."""
        pieces = [_PARTS.split(text) for text in self._replies]
        return [markup.split(gap) for gap, first, *_ in pieces if first in parts]

    @cached_property
    def header(self) -> Markup:
        """All between a question's text and the reply, but for the opening of a thought."""
        shared = markup.common_start(self.prompt, *self._before(CONTENT, REASONING, CALL))
        if shared in self._before(REASONING):
            shared = markup.without_end(shared, markup.from_last_tag(shared))
        while shared and shared[-1] in _THINK_TAGS:
            shared = shared[:-1]
        return shared

    @cached_property
    def _prefills(self) -> set[Markup]:
        """What generation prompts write of the reply, with thinking on and off."""
        modes: list[dict[str, bool]] = [{}, probes.THINKING_ON, probes.THINKING_OFF]
        prompts = [markup.split(probes.render(self.template, prompt=True, **mode)) for mode in modes]
        return {prompt[len(self.header) :] for prompt in prompts if prompt[: len(self.header)] == self.header}

    @cached_property
    def thought(self) -> Thought | None:
        for text in self._replies:
            gap, first, after, *_ = _PARTS.split(text)
            opening = markup.without_start(markup.split(gap), self.header)
            closing = markup.through_first_tag(markup.split(after))
            if first == REASONING and opening and closing:
                return Thought(opening, closing)
        # Some templates never write a thought, though their model does.
        if any(tag in self.template.source for tag in _THINK_TAGS):
            return THINK
        for prefill in sorted(self._prefills):
            if len(markup.tags(prefill)) == 2 and prefill not in self._leads_as_written:  # an empty thought
                return Thought(prefill[:-1], prefill[-1:])
        return None

    @property
    def _leads_as_written(self) -> list[Markup]:
        return [markup.without_start(gap, self.header) for gap in self._before(CONTENT)]

    @cached_property
    def _gaps(self) -> dict[tuple[str, str], list[Markup]]:
        """The markup between each two parts that follow one another, with thoughts taken out."""
        gaps = defaultdict(list)
        for text in self._replies:
            pieces = _PARTS.split(text)
            parts = [START, *pieces[1::2], END]
            between = [markup.split(gap) for gap in pieces[::2]]
            between[0] = self._without_empty_thought(markup.without_start(between[0], self.header))
            if self.thought and between[0] == self.thought.opening:  # gpt-oss writes the text before a call so too.
                del parts[1], between[0]
                between[0] = markup.without_start(between[0], self.thought.closing)
            for first, second, gap in zip(parts, parts[1:], between, strict=False):
                gaps[first, second].append(gap)
        return dict(gaps)

    def _without_empty_thought(self, gap: Markup) -> Markup:
        return markup.without_start(gap, self.thought.opening + self.thought.closing) if self.thought else gap

    def between(self, first: str, second: str) -> list[Markup]:
        return list(dict.fromkeys(self._gaps.get((first, second), [])))

    @cached_property
    def leads(self) -> list[Markup]:
        """What may stand before the content, at the start or after a thought."""
        leads = {*self.between(START, CONTENT), *map(self._without_empty_thought, self._prefills)}
        leads.add(self._lead_after_result())
        opening = self.thought.opening if self.thought else ()
        return sorted((lead for lead in leads if lead and lead != opening), key=lambda lead: (-len(lead), lead))

    def _after_result(self, *turns: DataRow) -> Markup:
        """From a tool's result to the content of `turns`, or without them to the end of the prompt."""
        text = probes.render(self.template, probes.reply(calls=1), probes.TOOL_RESULT, *turns, prompt=not turns)
        return markup.split(text.partition(RESULT)[2].partition(CONTENT)[0])

    def _lead_after_result(self) -> Markup:
        prompt = self._after_result()
        whole = self._after_result(probes.reply(content=True))
        return self._without_empty_thought(whole[len(prompt) :]) if prompt and whole[: len(prompt)] == prompt else ()

    @cached_property
    def endings(self) -> list[Markup]:
        """What follows the content. A turn that has no end token ends at the tag that opens the next."""
        if any(endings := self.between(CONTENT, END)):
            return endings
        text = probes.render(self.template, probes.reply(content=True), probes.NEXT_USER)
        following = markup.split(text.partition(CONTENT)[2].partition(RESULT)[0])
        return [following[:1]] if markup.tags(following[:1]) else []

    @cached_property
    def call_tags(self) -> set[str]:
        """Those that stand before a call, and never before content."""
        gaps = [*self.between(START, CALL), *self.between(CONTENT, CALL)]
        usual = [self.header, *self.leads, *self.endings]
        return {tag for gap in gaps for tag in markup.tags(gap)} - {tag for gap in usual for tag in markup.tags(gap)}

    @cached_property
    def before_result(self) -> Markup:
        """From a call to its result."""
        text = probes.render(self.template, probes.reply(calls=1), probes.TOOL_RESULT)
        return markup.split(text.partition(self.syntax.body)[2].partition(RESULT)[0]) if self.syntax else ()

    @cached_property
    def anchors(self) -> list[Markup]:
        """What a prompt has just before the reply: after a question, and after a tool's result."""
        question_end = markup.common_start(markup.split(probes.render(self.template)), self.header)
        anchor = self.header[len(question_end) :] or markup.from_last_tag(self.header)
        after_result = self._after_result()
        if "".join(anchor) in "".join(after_result):
            return [anchor]
        openings = _THINK_TAGS + (self.thought.opening[:1] if self.thought else ())
        last_tag = markup.from_last_tag(markup.before(after_result, openings))
        return [anchor, last_tag] if markup.tags(last_tag) else [anchor]
