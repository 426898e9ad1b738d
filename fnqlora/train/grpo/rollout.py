"""Sampling replies to a step's prompts and scoring them. Ranks divide the prompts, and then all know every result."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fnqlora.core import generation, tree
from fnqlora.core.checks import checked_lora
from fnqlora.data import Dataset, Example
from fnqlora.data.rows import DataRow
from fnqlora.evaluate import answers, completions, judge, rewards
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.agent.episode import Episode
from fnqlora.evaluate.agent.playing import Player
from fnqlora.evaluate.agent.prompts import Prompts
from fnqlora.evaluate.policy import Policy
from fnqlora.evaluate.rewards import Reward
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.base import ranks_of
from fnqlora.ops.ranks import on_every_rank
from fnqlora.train.config import GrpoConfig
from fnqlora.train.objectives import Items


class Sample(NamedTuple):
    """A reply, or a whole episode."""

    example: Example  # whose targets are the tokens that were sampled
    asked: str
    text: str
    messages: list[DataRow]  # of an episode, after its prompt
    cut_off: bool
    counts: dict[str, int]


class ReplyGroup(NamedTuple):
    """One prompt's replies."""

    item: int
    samples: list[Sample]
    scores: np.ndarray  # (replies, functions). NaN is no verdict.
    extras: dict[str, list[Any]]  # by reply, from `log_extra`

    @property
    def rewards(self) -> np.ndarray:
        """Each reply's sum, or NaN if no function had a verdict."""
        return np.where(np.isnan(self.scores).all(1), np.nan, np.nansum(self.scores, 1))

    @property
    def spread(self) -> float:
        """The standard deviation of the rewards, which is exactly 0 if they are equal."""
        known = self.rewards[~np.isnan(self.rewards)]
        return float(known.std(ddof=1)) if len(set(known)) > 1 else 0.0

    @property
    def advantages(self) -> np.ndarray:
        if not self.spread:
            return np.zeros(len(self.samples))
        return np.nan_to_num((self.rewards - np.nanmean(self.rewards)) / (self.spread + 1e-4))


class Rollout(NamedTuple):
    groups: list[ReplyGroup]
    logged: dict[str, list[float]]  # from `log_metric`


def sample(
    policy: Policy, dataset: Dataset, items: Items, key: Tensor, config: GrpoConfig, functions: Sequence[Reward],
    agent: Agent | None,
) -> Rollout:  # fmt: skip
    """A reply depends on the key, its prompt's item and its own number. A fault on one rank stops them all."""
    ranks = ranks_of(policy.base)
    rank_items = [int(item) for item in items[ranks.rank :: ranks.size]]
    with ranks.lockstep():
        policy = policy._replace(lora=tree.nest(checked_lora(policy.model, policy.lora)))
    stop = stop_tokens(policy.model, answers.trained_tokenizer(dataset), chat=True)
    reader = completions.for_dataset(dataset, tuple(stop))
    numbered = [(item * config.samples + n, item) for item in rank_items for n in range(config.samples)]
    sampling = generation.Sampling(key, temperature=config.temperature)

    if agent is None:
        episodes = _single_replies(policy, dataset, numbered, sampling, config.max_new_tokens, stop)
    else:
        prompts, episodes = _prompts(agent, dataset, reader.replies, policy.model.context), []
        on_every_rank(ranks, lambda: episodes.extend(prompts.episode(n, i, dataset.row(i), key) for n, i in numbered))
        Player(reader.replies, agent.limits).play(policy, episodes, sampling, config.max_new_tokens)

    read = {episode: reader.of_episode(episode) for episode in episodes}
    whole = joined(on_every_rank(ranks, lambda: _scored(policy, dataset, items, rank_items, read, functions)))
    groups = {group.item: group for group in whole.groups}
    return whole._replace(groups=[groups[item] for item in items])


def joined(parts: Sequence[Rollout]) -> Rollout:
    return Rollout([group for part in parts for group in part.groups], judge.joined([part.logged for part in parts]))


_prompts = functools.lru_cache(maxsize=2)(Prompts)  # a run's training set and its held-out set


def _single_replies(
    policy: Policy, dataset: Dataset, numbered: list[tuple[int, int]], sampling: generation.Sampling, room: int,
    stop: Collection[int],
) -> list[Episode]:  # fmt: skip
    items = dict.fromkeys(item for _, item in numbered)
    starts = {item: (dataset.row(item), dataset[item][0].input_ids.tolist(), dataset.images(item)) for item in items}
    episodes = [Episode(number, *starts[item]) for number, item in numbered]
    requests = (generation.Request(each.number, each.prompt, room, images=each.images) for each in episodes)
    replies = generation.complete(*policy[:3], requests, sampling, stop, reserve=policy.reserve)
    for episode in episodes:
        episode.last_reply = replies[episode.number]
        episode.cut_off = episode.last_reply[-1] not in stop
    return episodes


def _scored(
    policy: Policy, dataset: Dataset, items: Items, rank_items: list[int],
    episodes: dict[Episode, completions.Completion], functions: Sequence[Reward],
) -> Rollout:  # fmt: skip
    if not episodes:
        return Rollout([], {})
    count, logged = len(episodes) // len(rank_items), collections.defaultdict(list)
    read = list(episodes.values())
    columns = dict.fromkeys(name for item in items for name in dataset.row(item).columns)
    extras: dict[str, list[Any]] = {}
    arguments = rewards.arguments(policy, policy.step * len(items) / len(dataset), read, columns) | {
        "log_metric": lambda name, value: logged[str(name)].append(float(value)),
        "log_extra": lambda name, values: extras.update({str(name): list(map(str, values))}),
    }
    places = [dataset.place(item) for item in rank_items]
    scores = np.array([rewards.score(function, arguments, places) for function in functions]).T
    samples = list(map(_sample, episodes, read))

    def group(number: int) -> ReplyGroup:
        span = slice(number * count, (number + 1) * count)
        noted = {name: values[span] for name, values in extras.items()}
        return ReplyGroup(rank_items[number], samples[span], scores[span], noted)

    return Rollout(list(map(group, range(len(rank_items)))), dict(logged))


def _sample(episode: Episode, completion: completions.Completion) -> Sample:
    mask = [False] * len(episode.prompt) + episode.sampled
    example = Example(np.array(episode.prompt + episode.tokens), np.array(mask))
    turns = episode.row.messages
    asked = next((turn for turn in reversed(turns) if turn["role"] != "assistant"), turns[-1])["content"]
    messages = [] if episode.tools is None else completion.for_rewards
    return Sample(example, asked, completion.text, messages, episode.cut_off, episode.counts)
