"""Replies as a chat template writes them, to test a response template that came with the tokenizer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fnqlora.data.replies import markup, probes
from fnqlora.data.replies.layout import THINK, Layout
from fnqlora.data.replies.markup import CONTENT, QUESTION, REASONING
from fnqlora.data.replies.reader import Reader, Reply
from fnqlora.data.rows import DataRow


class Case(NamedTuple):
    prompt: str
    text: str
    reply: Reply

    def is_read_by(self, reader: Reader) -> bool:
        return reader.read(reader.prefill(self.prompt) + self.text, probes.TOOLS) == self.reply


def cases(layout: Layout) -> Iterator[Case]:
    awkward = dict(zip(probes.ARGUMENTS, ("123", " a\n"), strict=True))
    for message in [*probes.REPLIES, probes.reply(calls=1, arguments=awkward)]:
        calls = [{"type": "function", "function": call["function"]} for call in message.get("tool_calls", ())]
        yield from _written(layout, message, Reply(message["content"], message.get("reasoning_content", ""), calls))

    if layout.thought != THINK:
        block = f"<think>\n{REASONING}\n</think>\n\n{CONTENT}"
        yield from _written(layout, {"role": "assistant", "content": block}, Reply(CONTENT, REASONING, []))
    mention = f"{CONTENT} <think> {CONTENT}"
    yield from _written(layout, {"role": "assistant", "content": mention}, Reply(mention, "", []))

    after_result = probes.render(layout.template, probes.reply(calls=1), probes.TOOL_RESULT, prompt=True)
    for prompt in (probes.render(layout.template, prompt=True), after_result):
        yield Case(prompt, CONTENT, Reply(CONTENT, "", []))
        yield Case(prompt, REASONING, Reply("", REASONING, []))  # if the prompt opens a thought


def _written(layout: Layout, message: DataRow, reply: Reply) -> Iterator[Case]:
    """Whole, without its stop token, and cut off within its thought."""
    whole = probes.render(layout.template, message)
    if not (header := re.match(rf"\s*{markup.pattern(layout.header)}\s*", whole)):
        return
    prompt = QUESTION + header[0]
    text = whole[header.end() :].rstrip()
    yield Case(prompt, text, reply)
    yield Case(prompt, re.sub(rf"(?:{layout.template.vocabulary.control.pattern})\Z", "", text), reply)
    if REASONING in text:
        yield Case(prompt, text.partition(REASONING)[0] + REASONING, Reply("", REASONING, []))
