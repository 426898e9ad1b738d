"""Generated replies: for prompts, and in place of the last reply of examples."""

import copy
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnqlora import data
from fnqlora.core import generation
from fnqlora.data.replies import Reply, ReplyParser, stops
from fnqlora.data.rows import DataRow
from fnqlora.evaluate.policy import Policy
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.model import Model
from fnqlora.models.vision.image import Image, within


class ReplyFormat:
    """Where a model's replies end, and what they say. Without a chat template, one is all content."""

    def __init__(self, tokenizer: Any, stop: Collection[int], chat: bool) -> None:
        self.tokenizer, self.stop, self.is_chat = tokenizer, stop, chat
        self.parser = ReplyParser(tokenizer) if chat else None

    @classmethod
    def of(cls, model: Model, tokenizer: Any, chat: bool) -> "ReplyFormat":
        return cls(tokenizer, stop_tokens(model, tokenizer, chat), chat)

    @classmethod
    def of_data(cls, model: Model, dataset: data.Dataset) -> "ReplyFormat":
        return cls.of(model, trained_tokenizer(dataset), dataset.template is not None)

    def parse(
        self, prompt: Sequence[int], tokens: Sequence[int], tools: list[DataRow] | None = None, partial: bool = False,
        until: Sequence[str] = (),
    ) -> Reply:  # fmt: skip
        """Up to the first stop, or the first text of `until`. A reply's targets may go on after it."""
        said = list(itertools.takewhile(lambda token: token not in self.stop, tokens))
        if self.parser:
            return self.parser.parse(prompt, said, tools, partial=partial, until=until)
        text = self.tokenizer.decode(said, clean_up_tokenization_spaces=False)
        return Reply(stops.before(text, until, partial).strip(), "", [])

    def parse_without_prefill(self, prompt: Sequence[int], tokens: Sequence[int], tools: list[DataRow] | None) -> Reply:
        """What the prompt holds of the content is no part of a reference."""
        reply, prefill = self.parse(prompt, tokens, tools), self.parse(prompt, []).content
        return reply._replace(content=reply.content.removeprefix(prefill).strip())


class Question(NamedTuple):
    prompt: list[int]
    expected: Reply
    reference: list[int]  # the tokens of that, if the data has them
    tools: list[DataRow] | None = None
    images: tuple[Image, ...] = ()  # of the prompt


class Answer(NamedTuple):
    question: Question
    tokens: list[int]
    given: Reply  # If it was cut short, its content ends in an ellipsis.

    @property
    def expected(self) -> Reply:
        return self.question.expected

    @property
    def correct(self) -> bool:
        """However it reasoned."""
        return self.given.content == self.expected.content and calls_of(self.given) == calls_of(self.expected)


def calls_of(reply: Reply) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in reply.tool_calls]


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


def questions(
    replies: ReplyFormat, example: data.Example, tools: list[DataRow] | None = None, every: bool = False,
    images: Sequence[Image] = (),
) -> list[Question]:  # fmt: skip
    """For the example's last reply, or for `every` one."""
    pairs = [split(example, number) for number in (range(len(_runs(example))) if every else [-1])]
    return [
        Question(prompt, replies.parse_without_prefill(prompt, reply, tools), reply, tools, within(prompt, images))
        for prompt, reply in pairs
    ]


def answer(
    policy: Policy, replies: ReplyFormat, asked: Sequence[Question], room: int,
    advance: Callable[[], None] = lambda: None,
) -> list[Answer]:  # fmt: skip
    """Greedily, in up to `room` tokens each. With a sharded base every rank makes the call."""
    requests = (generation.Request(i, each.prompt, room, images=each.images) for i, each in enumerate(asked))
    generated = generation.complete(*policy[:3], requests, generation.Sampling(), replies.stop, advance, policy.reserve)
    return [as_answer(replies, question, generated[i]) for i, question in enumerate(asked)]


def as_answer(replies: ReplyFormat, question: Question, tokens: list[int]) -> Answer:
    given = replies.parse_without_prefill(question.prompt, tokens, question.tools)
    if tokens[-1] not in replies.stop and question.reference != tokens:
        given = given._replace(content=f"{given.content} ...")
    return Answer(question, tokens, given)


def room_to_match(reference: int) -> int:
    """The same text may take a few more tokens."""
    return reference + 4


def prompt_tokens(ids: list[int], mask: list[bool]) -> list[int]:
    """All of them, if the mask does not tell a prompt from a reply."""
    targets = np.array([False, *mask[1:]])
    return split(data.Example(np.array(ids), targets))[0] if targets.any() and not all(mask[1:]) else ids


def split(example: data.Example, number: int = -1) -> tuple[list[int], list[int]]:
    """All that comes before one of an example's runs of targets, and that run."""
    start, stop = _runs(example)[number]
    return example.input_ids[:start].tolist(), example.input_ids[start:stop].tolist()


def _runs(example: data.Example) -> np.ndarray:
    return np.flatnonzero(np.diff(example.mask, prepend=False, append=False)).reshape(-1, 2)
