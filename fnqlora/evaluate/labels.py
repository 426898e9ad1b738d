"""A classifier's labels: finding them in its data, and choosing among them."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnqlora.core import choosing
from fnqlora.data import Dataset, template
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rendering import Renderer
from fnqlora.data.rows import BadRow
from fnqlora.errors import UserError
from fnqlora.evaluate import answers
from fnqlora.evaluate.policy import Policy
from fnqlora.models.vision.image import Input

MOST, LONGEST = 1000, 200  # labels, and characters of one
_UNLIKE = "a", "Z"  # Two replies have in common only what the template writes before any.


class Found(NamedTuple):
    labels: list[str]  # the commonest first. There are none if the replies are many, long or calls.
    repeat: bool  # whether they do, as those of a classifier


class Label(NamedTuple):
    """What was chosen for a prompt."""

    text: str
    tokens: list[int]
    confidence: float
    greedy: str | None  # the label that free generation gives, if it gives one


def find(dataset: Dataset, replies: answers.ReplyFormat) -> Found:
    """The last replies of a training set."""
    counts = collections.Counter[str]()
    for text in _last_replies(dataset.without_bad_replies(), replies):
        if text is None or len(text) > LONGEST or (text not in counts and len(counts) == MOST):
            return Found([], False)
        counts[text] += 1
    labels = [label for label, _ in counts.most_common() if label]
    return Found(labels, 2 <= len(labels) <= counts.total() / 2)


def _last_replies(dataset: Dataset, replies: answers.ReplyFormat) -> Iterator[str | None]:
    """None is one that cannot be a label. A row that is repeated counts once."""
    known: dict[tuple[int, ...], str | None] = {}
    for item in np.sort(np.unique(dataset.keys[:, 0], return_index=True)[1]):
        if dataset.holds_prompts:
            yield (dataset.row(item).reference or "").strip()
            continue
        example = dataset.whole(item) if dataset.store.rows else dataset[item][0]
        if example.mask[1:].all():
            yield None
        elif example.mask.any():
            prompt, tokens = answers.split(example)
            if (key := tuple(tokens)) not in known:
                reply = replies.parse(prompt, tokens)
                is_whole = not set(tokens).isdisjoint(replies.stop)
                known[key] = None if reply.tool_calls or reply.reasoning else reply.content * is_whole
            yield known[key]


class Labels:
    """Each is scored as a whole reply, with the token that ends it, just as training would have it."""

    def __init__(self, texts: Sequence[str], replies: answers.ReplyFormat) -> None:
        self.texts = list(texts)
        renderer = Renderer(template.settled(replies.tokenizer))
        befores, targets = zip(*(_rendered(text, renderer, replies) for text in (*texts, *_UNLIKE)), strict=True)
        common = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*targets, strict=False))
        self._last_of_a_prompt, self._opening = befores[-1], [tokens[0] for tokens in common]
        self._tokens = [tokens[len(self._opening) :] for tokens in targets[: len(texts)]]
        first: dict[tuple[int, ...], str] = {}
        for text, tokens in zip(texts, self._tokens, strict=True):
            if (other := first.setdefault(tuple(tokens), text)) != text:
                raise UserError(f"`choices` has {other!r} and {text!r}, which are the same tokens. Keep one.")

    @property
    def room(self) -> int:
        """The most tokens that one takes."""
        return len(self._opening) + max(map(len, self._tokens))

    def choose(self, policy: Policy, prompts: Iterable[Input], emit: Callable[[Label], None]) -> None:
        """With a sharded base every rank makes the same call."""

        def named(chosen: choosing.Chosen) -> None:
            greedy = None if chosen.greedy is None else self.texts[chosen.greedy]
            emit(Label(self.texts[chosen.reply], self._tokens[chosen.reply], chosen.confidence, greedy))

        opened = (Input(self._opened(tokens), images) for tokens, images in prompts)
        choosing.choose(*policy[:3], opened, self._tokens, named)

    def _opened(self, prompt: list[int]) -> list[int]:
        """With what it lacks of the markup before a label, such as an empty thought."""
        for count in reversed(range(len(self._opening) + 1)):
            if prompt[-count - 1 :] == [self._last_of_a_prompt, *self._opening[:count]]:
                return prompt + self._opening[count:]
        return prompt


def _rendered(label: str, renderer: Renderer, replies: answers.ReplyFormat) -> tuple[int, list[int]]:
    """The token before a reply's targets, and those up to its end."""
    vocabulary = renderer.template.vocabulary
    try:
        rendered = renderer.examples(Chat([turn("user", "a"), turn("assistant", label)]))[-1]
    except BadRow as fault:
        raise UserError(f"`choices` has {label!r}, which cannot be a reply: {fault}") from None
    encoding = vocabulary.encode([rendered.text])[0]
    first = vocabulary.overlapping(encoding.ids, encoding.offsets, *rendered.spans[0]).start
    tokens = [*encoding.ids[first:], vocabulary.eos_id]
    end = next(i for i, token in enumerate(tokens) if token in replies.stop)
    return encoding.ids[first - 1], tokens[: end + 1]
