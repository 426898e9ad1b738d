"""From a dataset's rows to the beginnings of episodes."""

import functools

from torch import Tensor

from fnqlora.core import keys
from fnqlora.data import Dataset
from fnqlora.data.dataset import KeptRow
from fnqlora.data.images.processor import Processed
from fnqlora.data.messages import Chat, Turn
from fnqlora.data.prompts import Prompter
from fnqlora.data.rows import IMAGE_MARK, BadRow
from fnqlora.errors import UserError
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.agent.episode import Episode
from fnqlora.evaluate.answers import ReplyFormat


class Prompts:
    """Those of a dataset's episodes, which are rendered anew with their tools."""

    def __init__(self, agent: Agent, dataset: Dataset, replies: ReplyFormat, context: int | None) -> None:
        self._agent, self._dataset, self._context = agent, dataset, context
        self._prompter = Prompter(replies.tokenizer, False, processor_keywords=dataset.config.processor_keywords)
        self._measured = functools.lru_cache(maxsize=1)(self._measure)  # A row's episodes begin one after another.

    def episode(self, number: int, item: int, row: KeptRow, key: Tensor) -> Episode:
        """`row` is the item's, as a prompt. The key and the number seed its environment."""
        place, images = self._dataset.place_of(row), self._dataset.images(item)
        high, low = keys.fold_in(key, number).tolist()
        row, offered, environment = self._agent.begin(row, place, high << 32 | low)
        if not row.messages[-1]["content"].strip() and len(row.messages) == 1:
            raise UserError(f"{place}: the prompt is empty. Give the row one, or have reset return it.")
        prompt = self._tokens(row, item)
        _check_length(len(prompt), self._context, place)
        return Episode(number, row, prompt, images, offered, environment)

    def preamble(self) -> int:
        """The most tokens that listing the tools adds to a prompt. The longest must still fit."""
        dataset, item = self._dataset, int(self._dataset.lengths.argmax())
        row = dataset.row(item)
        listings = ([tool.schema for tool in each] or None for each in self._agent.tool_sets)
        longest = max(len(self._tokens(row._replace(tools=schemas), item)) for schemas in listings)
        _check_length(longest, self._context, dataset.place_of(row))
        return max(0, longest - dataset.longest)

    def _measure(self, item: int) -> list[Processed]:
        """A dataset does not keep the text that stands for an image."""
        return [self._prompter.processor.measure(image.picture) for image in self._dataset.images(item)]

    def _tokens(self, row: KeptRow, item: int) -> list[int]:
        images = self._measured(item)
        shown = (each | {"images": []} if images and IMAGE_MARK in each["content"] else each for each in row.messages)
        try:
            return self._prompter.of_chat(Chat([Turn(each, False) for each in shown], row.tools, row.keywords), images)
        except BadRow as fault:
            raise UserError(f"{self._dataset.place_of(row)}: {fault}") from None


def _check_length(tokens: int, context: int | None, place: str) -> None:
    if context and tokens >= context:
        raise UserError(
            f"{place}: with its tools and its environment's text the prompt has {tokens:,} tokens, and the model's "
            f"context is {context:,}. Shorten those, or drop long rows with `max_length`."
        )
