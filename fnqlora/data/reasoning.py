"""Sees to it that all of a reply is learned, whatever a chat template does with its reasoning."""

import re

from fnqlora.data.messages import Chat, Turn, as_context
from fnqlora.data.rows import BadRow, DataRow
from fnqlora.data.spans import Rendered
from fnqlora.data.template import Template

_THOUGHT = re.compile(r"(?s)(?<=[^\s>])(?=\s*</think>)")  # the end of one that is written in the content


def has_a_place(template: Template) -> bool:
    reply = {"role": "assistant", "content": "b", "reasoning_content": "fnqc", "thinking": "fnqc"}
    try:
        return "fnqc" in template.render([{"role": "user", "content": "a"}, reply])
    except BadRow:
        return False


def inline(turn: Turn) -> Turn:
    """In the content, as reasoning models write it."""
    if turn.message["role"] != "assistant" or "reasoning_content" not in turn.message:
        return turn
    thought = f"<think>\n{turn.message['reasoning_content'].strip()}\n</think>\n\n"
    message = {key: value for key, value in turn.message.items() if key not in ("reasoning_content", "thinking")}
    prefill = thought + turn.prefill if turn.prefill else ""
    return turn._replace(message=message | {"content": thought + message["content"]}, prefill=prefill)


def stages(chat: Chat, template: Template) -> list[Chat]:
    """Templates hide the reasoning of earlier replies. Each of those then ends a conversation of its own."""
    marked = [_marked(turn, index) for index, turn in enumerate(chat.turns)]
    if not any(marks for _, marks in marked):
        return [chat]
    found, end = [], len(chat.turns)
    while end:
        text = template.render([message for message, _ in marked[:end]], chat.tools)
        hidden = [index for index in range(end) if any(mark not in text for mark in marked[index][1])]
        start = max(hidden, default=-1) + 1
        if start == end:
            raise BadRow(
                f"the template ({template.name}) leaves out the reasoning or the text of turn {end}, even as the "
                f"last. {template.cure} To learn replies without their reasoning, pass `ignore='reasoning_content'`."
            )
        if any(turn.target for turn in chat.turns[start:end]):
            found.append(chat._replace(turns=[*as_context(chat.turns[:start]), *chat.turns[start:end]]))
        end = start
    return found[::-1]


def check_learned(chat: Chat, rendered: Rendered, template: Template) -> None:
    """A template's markers, or its generation prompt, may put reasoning outside the targets."""
    for number, turn in enumerate(chat.turns, 1):
        thought = turn.message.get("reasoning_content", "").strip() if turn.target and not turn.prefill else ""
        if thought and thought in rendered.text and not any(thought in rendered.text[a:b] for a, b in rendered.spans):
            raise BadRow(
                f"the template ({template.name}) makes the reasoning of turn {number} part of the prompt. To learn it, "
                "turn thinking on in `template_kwargs`, or pass another `template`. To leave it out, pass "
                "`ignore='reasoning_content'`."
            )


def _marked(turn: Turn, index: int) -> tuple[DataRow, list[str]]:
    """A reply's message, with a mark in each text that `spans` does not look for."""
    message, marks = turn.message, list[str]()
    if not turn.target:
        return message, marks
    if message.get("reasoning_content", "").strip():
        marks.append(f"fnq{index}a")
        message = message | dict.fromkeys(("reasoning_content", "thinking"), message["reasoning_content"] + marks[-1])
    if "</think>" in message["content"] and _THOUGHT.search(message["content"]):
        marks.append(f"fnq{index}b")
        message = message | {"content": _THOUGHT.sub(marks[-1], message["content"], count=1)}
    if "tool_calls" in message and message["content"].rpartition("</think>")[2].strip():
        marks.append(f"fnq{index}c")
        message = message | {"content": message["content"] + marks[-1]}
    return message, marks
