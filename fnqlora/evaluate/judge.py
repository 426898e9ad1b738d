"""Answering rows that have their own replies, and scoring the answers."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnqlora.core import keys
from fnqlora.core.generation.sampling import Sampling
from fnqlora.data import Dataset, prompts, reasoning, template
from fnqlora.data.dataset import KeptRow
from fnqlora.data.replies import Reply
from fnqlora.data.rows import fold
from fnqlora.data.shapes import holds_messages
from fnqlora.errors import UserError
from fnqlora.evaluate import answers, built_in, completions, rewards
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.agent.episode import Episode
from fnqlora.evaluate.agent.playing import Player
from fnqlora.evaluate.agent.prompts import Prompts
from fnqlora.evaluate.answers import Answer, Question
from fnqlora.evaluate.completions import Completion
from fnqlora.evaluate.labels import Label, Labels
from fnqlora.evaluate.policy import Policy
from fnqlora.evaluate.rewards import Reward
from fnqlora.models.base import ranks_of
from fnqlora.models.vision.image import Input
from fnqlora.ops.ranks import on_every_rank

_AT_ONCE = 1024  # rows
EPISODES_AT_ONCE = 256  # of an evaluation. Each may have an environment.
_OF_A_PROMPT = ("prompt", "messages", "conversations", "chosen")  # columns that may hold messages
Scores = dict[str, list[float]]  # by metric, and by metric/part for what one logs. NaN is no verdict.


class Verdict(NamedTuple):
    """On a row's last reply."""

    item: int
    answer: Answer
    confidence: float | None = None  # of a label that was chosen
    free: str | None = None  # what it says when it is not held to the labels
    episode: Episode | None = None  # that led to it, if the model had tools


class Judge:
    def __init__(
        self, dataset: Dataset, replies: answers.ReplyFormat, metrics: Sequence[Reward] = (),
        labels: Labels | None = None, to_be_read: bool = False, room: int | None = None,
        agent: Agent | None = None,
    ) -> None:  # fmt: skip
        """The dataset has its rows. An answer that can only be wrong is cut short, unless it is `to_be_read`."""
        self.dataset, self.replies, self.metrics, self.labels = dataset, replies, tuple(metrics), labels
        self._completions = completions.Completions(replies)
        self._every_reply = any(metric.function is built_in.tool_calls for metric in metrics)
        self._every_reply &= not (labels or agent)
        self.agent = agent
        self._questions = functools.lru_cache(_AT_ONCE)(self._read_questions)  # A run asks them at each evaluation.
        longest = max(len(question.reference) for item in range(len(dataset)) for question in self._questions(item))
        may_reason = reasoning.has_a_place(template.settled(replies.tokenizer))
        is_open = to_be_read or may_reason or any(metric.function is not built_in.exact_match for metric in metrics)
        is_open |= dataset.holds_prompts or agent is not None
        usual = prompts.room_for_a_reply({"longest_reply": longest}) if is_open else answers.room_to_match(longest)
        self.room = room or usual
        for metric in metrics:
            rewards.check(metric, self._rows(), bool(agent and agent.environments))
        if agent:
            agent.check(replies, self._rows())

    def parts(self, items: Sequence[int]) -> Iterator[Sequence[int]]:
        """So many as are answered at once."""
        size = EPISODES_AT_ONCE if self.agent else _AT_ONCE
        return (items[start : start + size] for start in range(0, len(items), size))

    def answer(
        self, policy: Policy, items: Sequence[int], advance: Callable[[], None] = lambda: None
    ) -> tuple[list[Verdict], list[Verdict]]:
        """The items' last replies, and the earlier ones that a metric reads."""
        each = [(item, self._questions(item)) for item in items]
        last = [questions[-1] for _, questions in each]
        if self.labels:
            return self._label(policy, self.labels, items, last, advance), []
        if self.agent:
            return self._play(policy, self.agent, items, last, advance), []
        earlier = [(item, question) for item, questions in each for question in questions[:-1]]
        asked = [*last, *(question for _, question in earlier)]
        found = answers.answer(policy, self.replies, asked, self.room, advance)
        verdicts = list(map(Verdict, [*items, *(item for item, _ in earlier)], found))
        return verdicts[: len(last)], verdicts[len(last) :]

    def score(self, policy: Policy, epoch: float, last: list[Verdict], earlier: list[Verdict]) -> Scores:
        """Of what `answer` gave."""
        scores: Scores = {}
        for metric in self.metrics if last else ():
            if metric.function is built_in.exact_match:  # As a reward, it would take one that was cut off.
                scores[metric.name] = [float(verdict.answer.correct) for verdict in last]
            else:
                scores |= self._call(metric, policy, epoch, last + earlier * (metric.function is built_in.tool_calls))
        return scores

    def _call(self, metric: Reward, policy: Policy, epoch: float, verdicts: list[Verdict]) -> Scores:
        said, logged = list(map(self.completion, verdicts)), collections.defaultdict(list)
        columns = dict.fromkeys(name for completion in said for name in completion.row.columns)
        arguments = rewards.arguments(policy, epoch, said, columns) | {
            "log_metric": lambda name, value: logged[f"{metric.name}/{name}"].append(float(value)),
            "log_extra": lambda name, values: None,  # There are no samples to add to.
        }
        places = [self.dataset.place_of(completion.row) for completion in said]
        return {metric.name: rewards.score(metric, arguments, places)} | logged

    def asked(self, verdict: Verdict) -> str:
        """The user's last words, for people to read."""
        row = verdict.episode.row if verdict.episode else self._as_a_prompt(verdict.item, verdict.answer.question)
        turns = reversed(row.messages)
        return next((turn["content"] for turn in turns if turn["role"] == "user"), "")

    def _read_questions(self, item: int) -> list[Question]:
        row, images = self.dataset.row(item), self.dataset.images(item)
        if self.dataset.holds_prompts:
            expected = self._completions.reference(row) or Reply("", "", [])
            expected = expected._replace(content=expected.content.strip())
            return [Question(self.dataset[item][0].input_ids.tolist(), expected, [], row.tools, images)]
        return answers.questions(self.replies, self.dataset.whole(item), row.tools, self._every_reply, images)

    def _label(
        self, policy: Policy, labels: Labels, items: Sequence[int], asked: list[Question], advance: Callable[[], None]
    ) -> list[Verdict]:
        """Free generation is needed only where it would leave the labels."""
        chosen: list[Label] = []

        def keep(label: Label) -> None:
            chosen.append(label)
            advance()

        labels.choose(policy, (Input(question.prompt, question.images) for question in asked), keep)
        astray = [question for question, label in zip(asked, chosen, strict=True) if label.greedy is None]
        freely = iter(
            answers.answer(policy, self.replies, astray, answers.room_to_match(labels.room)) if astray else ()
        )
        verdicts = []
        for item, question, label in zip(items, asked, chosen, strict=True):
            free = answers.as_text(next(freely).given) if label.greedy is None else label.greedy
            answer = Answer(question, label.tokens, Reply(label.text, "", []))
            verdicts.append(Verdict(item, answer, label.confidence, free))
        return verdicts

    def _play(
        self, policy: Policy, agent: Agent, items: Sequence[int], asked: list[Question], advance: Callable[[], None]
    ) -> list[Verdict]:
        prompts, key = Prompts(agent, self.dataset, self.replies, policy.model.context), keys.key(policy.seed)
        episodes: list[Episode] = []

        def begin() -> None:
            for item, question in zip(items, asked, strict=True):
                episodes.append(prompts.episode(item, item, self._before_any_call(item, question), key))

        def verdict(episode: Episode, question: Question) -> Verdict:
            question = question._replace(prompt=episode.last_prompt, tools=episode.schemas)
            answer = answers.as_answer(self.replies, question, episode.last_reply)
            return Verdict(episode.number, answer, episode=episode)

        on_every_rank(ranks_of(policy.base), begin)
        Player(self.replies, agent.limits).play(policy, episodes, Sampling(), self.room, finished=advance)
        return list(map(verdict, episodes, asked))

    def _before_any_call(self, item: int, question: Question) -> KeptRow:
        """An example's own calls and results are for the model to find again."""
        row = self._as_a_prompt(item, question)
        asking = [number for number, turn in enumerate(row.messages, 1) if turn["role"] == "user"]
        return row if self.dataset.holds_prompts or not asking else row._replace(messages=row.messages[: asking[-1]])

    def _rows(self) -> Iterator[tuple[str, KeptRow]]:
        rows = (self._as_a_prompt(item, self._questions(item)[-1]) for item in range(len(self.dataset)))
        return ((self.dataset.place_of(row), row) for row in rows)

    def completion(self, verdict: Verdict) -> Completion:
        question, tokens, _ = verdict.answer
        if verdict.episode:
            found = self._completions.of_episode(verdict.episode)
        else:
            found = self._completions.of(question.prompt, tokens, self._as_a_prompt(verdict.item, question))
        if self.dataset.holds_prompts:
            return found
        return found._replace(reference=self.replies.parse(question.prompt, question.reference, question.tools))

    def _as_a_prompt(self, item: int, question: Question) -> KeptRow:
        """The row as GRPO would have it, so that a function can be both a reward and a metric."""
        row = self.dataset.row(item)
        if self.dataset.holds_prompts:
            return completions.with_reference(row)
        reference = question.expected.content
        if not row.messages:  # It is token ids.
            asked = [{"role": "user", "content": self.replies.tokenizer.decode(question.prompt)}]
            return row._replace(messages=asked, as_messages=False, reference=reference)
        replies = [i for i, turn in enumerate(row.messages) if turn["role"] == "assistant"]
        if row.reference or not replies:  # It was a prompt, and has been given its reference as a reply.
            return row._replace(reference=reference)
        end = next((i for i in reversed(replies) if row.messages[i]["content"].strip() == reference), replies[-1])
        as_messages = any(fold(name) in _OF_A_PROMPT and holds_messages(value) for name, value in row.columns.items())
        return row._replace(messages=row.messages[: end or 1], as_messages=as_messages, reference=reference)


def answerable(dataset: Dataset, context: int | None, argument: str) -> Dataset:
    """With its rows. Those that have a reply, and fit the model with all of it. `argument` asked for answers."""
    if dataset.stats.shapes == ["text"]:
        raise UserError(f"Plain text has no prompts to answer. Leave `{argument}` out.")
    dataset = dataset.with_rows().without_bad_replies()
    if not len(dataset):
        raise UserError(f"Every row is marked as bad, so none has a reply to compare with. Leave `{argument}` out.")
    if dataset.holds_prompts:
        return dataset
    examples = map(dataset.whole, range(len(dataset)))
    unfit = np.array([len(mask) > (context or math.inf) or not mask.any() for _, mask in examples])
    if unfit.all():
        raise UserError(f"No row has a reply that fits the model's context whole. Leave `{argument}` out.")
    return dataset.remove(unfit, "from those that are answered, having no reply that fits the model's context whole")


def joined(parts: Sequence[Scores]) -> Scores:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: [value for part in parts for value in part.get(name, ())] for name in names}
