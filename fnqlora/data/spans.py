"""Finds the assistant's turns in the text of any chat template.

The conversation is rendered a second time with a numbered mark in each turn, tool and tool call. A mark
that does not come out shows what the template drops, and the others say where each turn is. A target
starts where the generation prompt for that turn stops, and ends where the conversation would end if the
turn were its last. Both are measured from the nearest mark, so a template may rewrite earlier turns.
"""

import re
from typing import NamedTuple

from fnqlora.data.messages import Chat, Turn
from fnqlora.data.rows import IMAGE_MARK, BadRow, DataRow
from fnqlora.data.template import Span, Template

MARK = re.compile(r"fnq(\d+)qnf")
FIRST_WORD = re.compile(r"\s*\S+")
OPEN_TAG = re.compile(r"<[^<>\s]*\Z")


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    notes: list[str]


class Located(NamedTuple):
    text: str  # without the marks
    at: dict[int, int]  # where each mark first stood

    def after(self, mark: int | None) -> str:
        return self.text[self.at.get(mark, 0) if mark is not None else 0 :]


class Probe:
    """A conversation with marks in it."""

    def __init__(self, chat: Chat) -> None:
        self.names: list[str] = []  # what each mark stands in
        self.tools = chat.tools and [self._function(tool, "the tools") for tool in chat.tools]
        self.messages: list[DataRow] = []
        self.last: list[int | None] = []  # for each turn, the last mark so far
        for index, (message, *_) in enumerate(chat.turns, 1):
            self.messages.append(self._message(message, index))
            self.last.append(len(self.names) - 1 if self.names else None)

    def _mark(self, text: str, at: int, name: str) -> str:
        self.names.append(name)
        return f"{text[:at]}fnq{len(self.names) - 1}qnf{text[at:]}"

    def _function(self, item: DataRow, name: str) -> DataRow:
        function = item["function"]
        return item | {"function": function | {"name": self._mark(function["name"], 0, name)}}

    def _message(self, message: DataRow, index: int) -> DataRow:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [self._function(c, f"the tool calls of turn {index}") for c in calls]}
        content, role = message["content"], message["role"]
        words = content.replace(IMAGE_MARK, " " * len(IMAGE_MARK)) if "images" in message else content
        if not (word := FIRST_WORD.match(words)):
            return message
        # Templates trim text and test how it starts and ends, so a mark stays off the edges where it can.
        at = len(content.rstrip()) if role == "assistant" else word.end()
        return message | {"content": self._mark(content, at, f"turn {index} ({role})")}


def _locate(marked: str) -> Located:
    pieces = MARK.split(marked)  # text, mark, text, ...
    at: dict[int, int] = {}
    position = 0
    for text, mark in zip(pieces[::2], pieces[1::2], strict=False):
        position += len(text)
        at.setdefault(int(mark), position)
    return Located("".join(pieces[::2]), at)


def common_start(first: str, second: str) -> int:
    """The length of the start that two texts share."""
    shortest = min(len(first), len(second))
    return next((index for index in range(shortest) if first[index] != second[index]), shortest)


def _left_out(chat: Chat, text: str) -> list[str]:
    """Notes on what the template does not write as it stands in the data."""
    notes = []
    for message, *_ in chat.turns:
        pieces = message["content"].split(IMAGE_MARK) if "images" in message else [message["content"]]
        if message["role"] != "assistant" and any(piece.strip() not in text for piece in pieces):
            notes.append(f"the template rewrites part of a {message['role']} turn")
        labels: list[tuple[str, object]] = [(key, message[key]) for key in ("name", "tool_call_id") if key in message]
        labels += [("id", call["id"]) for call in message.get("tool_calls", ()) if "id" in call]
        notes += [f"the template leaves out a turn's {key!r}" for key, value in labels if str(value) not in text]
    return notes


class SpanFinder:
    """Renders conversations with one template, and says which characters are targets."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self.control = template.vocabulary.control
        self.eos: str = template.vocabulary.named["eos_token"]

        exchange = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "fnq0qnf"}]
        final = _locate(template.render(exchange))
        if 0 not in final.at:
            raise BadRow(f"the template ({template.name}) drops the assistant's text. {template.cure}")
        between = _locate(template.render([*exchange, exchange[0]])).after(0)
        # What follows the last turn but is no part of it: Phi-3 adds EOS after the turn's own end token.
        closing, eos, self.trailer = final.after(0).partition(self.eos)
        if closing.strip() and between.startswith(closing) and not between.startswith(closing + eos):
            self.trailer = eos + self.trailer
        # Some early Llama 3 templates add the generation prompt whether or not it is asked for.
        question = {"role": "user", "content": "fnq0qnf"}
        prompted = _locate(template.render([question], prompt=True)).after(0)
        if final.after(0) == prompted and (token := self.control.search(prompted)):
            self.trailer = prompted[token.end() :]
        # GLM has no end token: its turn ends with the token that opens the next.
        self.open_ended = not self.control.search(final.after(0)) and not closing.strip()
        first = self.control.search(final.after(0))
        self.end = first[0] if first else None

    def strip_end_token(self, turn: Turn) -> Turn:
        """A reply may already end in the token that the template is about to add."""
        content = turn.message["content"].rstrip()
        if turn.message["role"] == "assistant" and self.end and content.endswith(self.end) and content != self.end:
            return turn._replace(message=turn.message | {"content": content.removesuffix(self.end)})
        return turn

    def __call__(self, chat: Chat) -> Rendered:
        template, probe = self.template, Probe(chat)
        text, marked = template.render_marked([turn.message for turn in chat.turns], chat.tools)
        whole = _locate(template.render(probe.messages, probe.tools))
        if lost := [name for mark, name in enumerate(probe.names) if mark not in whole.at]:
            names = " and ".join(list(dict.fromkeys(lost))[:3])
            raise BadRow(f"the template ({template.name}) drops {names}. {template.cure}")
        if whole.text != text:
            raise BadRow(f"the turns cannot be found in what the template ({template.name}) writes. {template.cure}")

        notes = _left_out(chat, text)

        # The position of each reply's last mark.
        replies = {
            index: whole.at[mark]
            for index, mark in enumerate(probe.last)
            if mark is not None and chat.turns[index].message["role"] == "assistant"
        }
        targets = [index for index in replies if chat.turns[index].target]
        if marked and all(any(a <= replies[index] <= b for a, b in marked) for index in targets):
            context = [at for index, at in replies.items() if index not in targets]
            spans = [(a, b) for a, b in marked if not any(a <= at <= b for at in context)]
        else:
            spans = [(self._start(probe, whole, chat, i), self._end(probe, whole, i)) for i in targets]
            if self.open_ended and spans and spans[-1][1] >= len(text.rstrip()):
                text = text.rstrip() + self._next_opening(probe)
                spans[-1] = (spans[-1][0], len(text))
        if any(not self.control.search(text, a, b) for a, b in spans):
            notes.append("a reply's targets hold no end token, so the model does not learn to stop there")
        return Rendered(text, spans, notes)

    def _start(self, probe: Probe, whole: Located, chat: Chat, index: int) -> int:
        end = len(whole.text) - len(whole.after(probe.last[index]))
        content = chat.turns[index].message["content"].strip()
        latest = end - len(content) if whole.text.endswith(content, 0, end) else end
        if index == 0:  # Templates cannot render the prompt of an empty conversation.
            if "tool_calls" in probe.messages[0] or latest == end:
                raise BadRow("the first turn is the assistant's. Put a system or user turn before it.")
            return latest
        before = probe.last[index - 1]
        prompt = _locate(self.template.render(probe.messages[:index], probe.tools, prompt=True))
        opening, rest = prompt.after(before), whole.after(before)
        start = len(whole.text) - len(rest)
        if rest.startswith(opening):
            return start + len(opening)
        # The prompt opens something that the text lacks, such as <think>. They may part inside a tag.
        return min(latest, start + len(OPEN_TAG.sub("", opening[: common_start(opening, rest)])))

    def _end(self, probe: Probe, whole: Located, index: int) -> int:
        mark, last = probe.last[index], index == len(probe.messages) - 1
        alone = whole if last else _locate(self.template.render(probe.messages[: index + 1], probe.tools))
        closing, rest = alone.after(mark).removesuffix(self.trailer).rstrip(), whole.after(mark)
        start, length = len(whole.text) - len(rest), common_start(closing, rest)
        if length < len(closing) or self.open_ended:  # The end token is the one where the two part.
            token = next((token for token in self.control.finditer(rest) if token.end() > length), None)
            if token and not rest[length : token.start()].strip():
                length = token.end()
        return start + length

    def _next_opening(self, probe: Probe) -> str:
        """The token that would open the next turn, or failing that EOS."""
        role = "tool" if "tool_calls" in probe.messages[-1] else "user"
        before = self.template.render(probe.messages, probe.tools).rstrip()
        after = self.template.render([*probe.messages, {"role": role, "content": "a"}], probe.tools)
        mark = f"fnq{probe.last[-1]}qnf"
        token = self.control.match(after.partition(mark)[2].removeprefix(before.partition(mark)[2]).lstrip())
        return token[0] if token else self.eos
