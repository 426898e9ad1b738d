"""Prompts that have been through a chat template already, and must not go through it again."""

import re

from fnqlora.data import reasoning
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import BadRow
from fnqlora.data.spans import Rendered, SpanFinder

_ASKED, _REPLY = "fnqasked", "fnqreply"
# In the best-known formats, what opens a user's turn, and what opens a reply.
_ANY_OPENING = re.compile(
    r"(?i)<\|(im_start|start_header_id|start_of_role|start)\|>user|<start_of_turn>user|<[|\uff5c]user[|\uff5c]>|\[INST\]"
)
_ANY_HEADER = r">(assistant|model)(<\|end_(header_id|of_role)\|>)?|<[|\uff5c][Aa]ssistant[|\uff5c]>|\[/INST\]"
_ANY_ENDING = re.compile(rf"({_ANY_HEADER})\s*(<think>\s*(</think>\s*)?)?\Z")


def has_markup(text: str) -> bool:
    """Whether it is a prompt in a well-known format. Text that only quotes one neither starts nor ends in markup."""
    if not _ANY_OPENING.search(text):
        return False
    return bool(_ANY_ENDING.search(text[-200:]) or (text[0] in "<[" and re.search(_ANY_HEADER, text)))


class WrittenOut:
    def __init__(self, find_spans: SpanFinder) -> None:
        self._find_spans, self._template = find_spans, find_spans.template
        self._control = self._template.vocabulary.control
        usual = self._template.render([turn("user", _ASKED).message], prompt=True)
        before, _, self._ending = usual.partition(_ASKED)
        bos = self._template.vocabulary.named.get("bos_token") or ""
        # SmolLM2's BOS is <|im_start|>, which opens every turn.
        self._bos = bos if usual.startswith(bos) and bos not in self._ending else ""
        self._header = self._ending.partition("<think>")[0].strip()  # from the end of the user's text to the reply
        self._openings = self._possible_openings(before.removeprefix(self._bos).strip())

    def _possible_openings(self, before: str) -> tuple[str, ...]:
        """A prompt begins with a system turn, which may be the template's default, or with the user's."""
        if tokens := self._control.findall(before):
            start = before.partition(tokens[0])[0].strip() or tokens[0]
            return start, tokens[0], tokens[-1], *self._control.findall(self._with_a_system_turn())[:1]
        return tuple(filter(None, (before, self._with_a_system_turn())))

    def _with_a_system_turn(self) -> str:
        try:
            text = self._template.render([turn("system", _ASKED).message, turn("user", "a").message])
        except BadRow:
            return ""
        return text.partition(_ASKED)[0].removeprefix(self._bos).strip() if _ASKED in text else ""

    def describes(self, chat: Chat) -> bool:
        """Whether the user's turn is such a prompt. One in another template's format is refused."""
        asked = next((each.message["content"] for each in chat.turns if each.message["role"] == "user"), "")
        text = asked.lstrip().removeprefix(self._bos).strip()
        if text.startswith(self._openings) and self._header:
            in_words = text[0].isalpha()  # as in "User:", which ordinary text may have too
            if text.endswith(self._header) or (not in_words and (self._header in text or self._lacks_header(text))):
                return True
        if has_markup(text):
            raise BadRow(
                f"the prompt is written out in a chat format, but not as the template ({self._template.name}) writes "
                "one. Give the turns' text alone, or pass the `template` that it was written with."
            )
        return False

    def prompt(self, chat: Chat) -> str:
        """With what it lacks of BOS and the reply's header."""
        first, *rest = chat.turns
        if chat.tools or first.message["role"] != "user" or not all(each.target for each in rest):
            raise BadRow("the prompt has been through the chat template, so the row can have no other turns or tools.")
        text = first.message["content"].lstrip()
        if end_token := self._lacks_header(text.rstrip()):
            text = text.rstrip().removesuffix(end_token) + self._ending.lstrip()
        elif text.rstrip().endswith(self._ending.strip()):  # A file may have lost the white space after it.
            text = text.rstrip() + self._ending[len(self._ending.rstrip()) :]
        return self._bos + text.removeprefix(self._bos)

    def example(self, chat: Chat) -> Rendered:
        """The reply follows as it is written, and ends as the template ends one."""
        prompt = self.prompt(chat)
        if len(chat.turns) != 2 or "tool_calls" in chat.turns[1].message:
            raise BadRow("the prompt has been through the chat template, so one reply in text must follow it.")
        reply = self._find_spans.strip_end_token(reasoning.inline(chat.turns[1])).message["content"]
        if prompt.rstrip().endswith("<think>"):
            reply = reply.removeprefix("<think>\n")
        usual = self._find_spans(Chat([turn("user", "a"), turn("assistant", _REPLY)]))
        before, _, ending = usual.text.partition(_REPLY)
        gap = before[usual.spans[0][0] :]
        needs_gap = gap.isspace() and not reply[:1].isspace() and not prompt[-1].isspace()
        text = prompt + gap * needs_gap + reply + ending
        after_the_target = len(usual.text) - usual.spans[-1][1]
        return Rendered(text, [(len(prompt), len(text) - after_the_target)], [])

    def _lacks_header(self, text: str) -> str | None:
        """The token that ends the user's turn, if the text stops there."""
        token = self._control.match(self._header)
        return token[0] if token and token[0] != self._header and text.endswith(token[0]) else None
