"""A sampled reply in the forms that rewards are given."""

import contextlib
import functools
from typing import Any, NamedTuple

from fnqlora.data import Dataset, reasoning, template
from fnqlora.data.dataset import KeptRow
from fnqlora.data.messages import Turn, read_turns
from fnqlora.data.replies import Reply
from fnqlora.data.rows import BadRow, DataRow, as_row
from fnqlora.evaluate import answers
from fnqlora.evaluate.agent.episode import Episode


class Completion(NamedTuple):
    row: KeptRow  # as a prompt
    tokens: list[int]
    text: str  # all that was sampled, for people to read
    reply: Reply  # the last, with the prompt's prefill
    for_rewards: Any  # as TRL gives it: text, or a list of messages
    reference: Reply | None
    environment: Any = None


class Completions:
    def __init__(self, replies: answers.ReplyFormat) -> None:
        self.replies, tokenizer = replies, replies.tokenizer
        found = template.settled(tokenizer)
        self._has_a_place_for_reasoning = reasoning.has_a_place(found)
        named = {token for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._markup = {i: token for i, token in special.items() if token in named or token in found.source}

    def of(self, prompt: list[int], tokens: list[int], row: KeptRow) -> Completion:
        said = tokens[:-1] if tokens[-1] in self.replies.stop else tokens
        text, reply = self._text(said, row), self.replies.parse(prompt, said, row.tools)
        message = self._message(text, self.replies.parse(prompt, []), reply, said)
        for_rewards = [message] if row.as_messages else message["content"]
        return Completion(row, tokens, text, reply, for_rewards, self.reference(row))

    def of_episode(self, episode: Episode) -> Completion:
        """With every turn, and the tools' results."""
        prompt, messages, lines = episode.prompt, [], []
        for turn in episode.turns:
            said = self.of(prompt, turn.reply, episode.row)
            messages += [*said.for_rewards, *(result.message for result in turn.results)]
            lines += [said.text, *(result.line for result in turn.results)]
            prompt = prompt + turn.reply + turn.inserted
        last = self.of(prompt, episode.last_reply, episode.row)._replace(environment=episode.environment)
        if episode.tools and self.replies.parser:  # What a broken call holds is no answer.
            content = self.replies.parser.before_a_broken_call(last.reply.content)
            last = last._replace(reply=last.reply._replace(content=content))
        if not episode.turns:
            return last
        text = "\n".join([*lines, last.text])
        return last._replace(tokens=episode.tokens, text=text, for_rewards=messages + last.for_rewards)

    def reference(self, row: KeptRow) -> Reply | None:
        """Without any reasoning that opens it."""
        text, calls = row.reference or "", _reference_calls(row)
        if not (text or calls):
            return None
        if "</think>" in text:
            text = self.replies.parse([], self.replies.tokenizer.encode(text, add_special_tokens=False)).content or text
        return Reply(text, "", calls)

    def _message(self, text: str, prefill: Reply, reply: Reply, said: list[int]) -> dict[str, Any]:
        """Where the template has no place for reasoning, its tags are the user's own format, and stay in the text."""
        whole = self.replies.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        content = reply.content.removeprefix(prefill.content)
        if not reply.tool_calls and (not self._has_a_place_for_reasoning or whole.strip() == content.strip()):
            return {"role": "assistant", "content": text}
        message = reply._replace(content=content).message
        return message if self._has_a_place_for_reasoning else reasoning.inline(Turn(message, True)).message

    def _text(self, tokens: list[int], row: KeptRow) -> str:
        """Without the template's special tokens, as in TRL, but for those that the row itself has."""
        row_text = "\n".join([row.reference or "", *(turn["content"] for turn in row.messages)])
        return self.replies.tokenizer.decode([token for token in tokens if self._markup.get(token, "") in row_text])


def with_reference(row: KeptRow) -> KeptRow:
    """Of a prompt whose reference may be only calls. It has the text "" then, and None if there is none."""
    return row._replace(reference=row.reference or ("" if _reference_calls(row) else None))


def _reference_calls(row: KeptRow) -> list[DataRow]:
    """A prompt's row keeps only the text of its reference."""
    fields = as_row(row.columns)
    with contextlib.suppress(BadRow, IndexError):
        return read_turns(fields, fields.first("messages", "conversations", "completion"))[-1].message.get(
            "tool_calls", []
        )
    return []


@functools.lru_cache(maxsize=2)  # a run's training set and its held-out set
def for_dataset(dataset: Dataset, stop: tuple[int, ...]) -> Completions:
    return Completions(answers.ReplyFormat(answers.trained_tokenizer(dataset), stop, chat=True))
