"""Generated replies: for prompts, and in place of the last reply of examples."""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from fnqlora import data
from fnqlora.core import generation
from fnqlora.data.replies import Reply, ReplyParser
from fnqlora.data.rows import DataRow
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.model import Model


class ReplyFormat:
    """Where a model's replies end, and what they say. Without a chat template, one is all content."""

    def __init__(self, tokenizer: Any, stop: Collection[int], chat: bool) -> None:
        self.tokenizer, self.stop = tokenizer, stop
        self._parser = ReplyParser(tokenizer) if chat else None

    @classmethod
    def of(cls, model: Model, tokenizer: Any, chat: bool) -> "ReplyFormat":
        return cls(tokenizer, stop_tokens(model, tokenizer, chat), chat)

    def parse(
        self, prompt: Sequence[int], tokens: Sequence[int], tools: list[DataRow] | None = None, partial: bool = False
    ) -> Reply:
        """Up to the first stop. A reply's targets may go on after it."""
        said = list(itertools.takewhile(lambda token: token not in self.stop, tokens))
        if self._parser:
            return self._parser.parse(prompt, said, tools, partial=partial)
        text = self.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        return Reply((text.rstrip("\ufffd") if partial else text).strip(), "", [])


class Answer(NamedTuple):
    prompt: str
    expected: Reply
    given: Reply  # If it was cut short, its content ends in an ellipsis.

    @property
    def correct(self) -> bool:
        """However it reasoned."""
        return (self.given.content, self.given.tool_calls) == (self.expected.content, self.expected.tool_calls)


def as_text(reply: Reply) -> str:
    """Its content, and then each call as a line of JSON."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.tool_calls)
    return "\n".join(filter(None, (reply.content, *calls)))


def trained_tokenizer(dataset: data.Dataset) -> Any:
    """The dataset's tokenizer, if it is known, with the template that the rows went through."""
    tokenizer = copy.copy(dataset.tokenizer)
    if tokenizer is not None:
        tokenizer.chat_template = dataset.template or tokenizer.chat_template
    return tokenizer


def answer(
    model: Model, base: Any, lora: TensorDict | None, replies: ReplyFormat, examples: Sequence[data.Example],
    max_tokens: int | None = None, advance: Callable[[], None] = lambda: None, min_tokens: int = 0,
    tools: Sequence[list[DataRow] | None] = (),
) -> list[Answer]:  # fmt: skip
    """Greedily, with room for the longest reply. `tools` are each example's."""
    pairs = list(map(_split, examples))
    enough = max(min_tokens, *(len(reply) + 4 for _, reply in pairs))  # the same text may take more tokens
    requests = ((i, prompt, min(enough, max_tokens or enough)) for i, (prompt, _) in enumerate(pairs))
    generated = generation.complete(model, base, lora, requests, generation.Sampling(), replies.stop, advance)
    found = []
    for i, (prompt, reply) in enumerate(pairs):
        expected, given = (replies.parse(prompt, x, tools[i] if tools else None) for x in (reply, generated[i]))
        if prefill := replies.parse(prompt, []).content:  # which is no part of the reference
            expected, given = (x._replace(content=x.content.removeprefix(prefill).strip()) for x in (expected, given))
        if generated[i][-1] not in replies.stop and reply != generated[i]:
            given = given._replace(content=f"{given.content} ...")
        found.append(Answer(replies.tokenizer.decode(prompt), expected, given))
    return found


def prompt_tokens(ids: list[int], mask: list[bool]) -> list[int]:
    """All of them, if the mask does not tell a prompt from a reply."""
    targets = np.array([False, *mask[1:]])
    return _split(data.Example(np.array(ids), targets))[0] if targets.any() and not all(mask[1:]) else ids


def _split(example: data.Example) -> tuple[list[int], list[int]]:
    """All that comes before an example's last run of targets, and that run."""
    start, stop = np.flatnonzero(np.diff(example.mask, append=False))[-2:] + 1
    return example.input_ids[:start].tolist(), example.input_ids[start:stop].tolist()
