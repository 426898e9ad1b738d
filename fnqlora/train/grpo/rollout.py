"""Sampling replies to a step's prompts and scoring them. Ranks divide the prompts, and then all know every result."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fnqlora.core import generation, tree
from fnqlora.core.checks import checked_lora
from fnqlora.data import Dataset
from fnqlora.errors import UserError
from fnqlora.evaluate import answers, completions, rewards
from fnqlora.evaluate.policy import Policy
from fnqlora.evaluate.rewards import Reward
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.base import ranks_of
from fnqlora.train.config import GrpoConfig
from fnqlora.train.objectives import Items


class ReplyGroup(NamedTuple):
    """One prompt's replies."""

    item: int
    tokens: list[list[int]]
    texts: list[str]
    cut_off: list[bool]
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
            return np.zeros(len(self.tokens))
        return np.nan_to_num((self.rewards - np.nanmean(self.rewards)) / (self.spread + 1e-4))


class Rollout(NamedTuple):
    groups: list[ReplyGroup]
    logged: dict[str, list[float]]  # from `log_metric`


def sample(
    policy: Policy, dataset: Dataset, items: Items, key: Tensor, config: GrpoConfig, functions: Sequence[Reward]
) -> Rollout:
    """A reply depends on the key, its prompt's item and its own number."""
    model, ranks, count = policy.model, ranks_of(policy.base), config.samples
    rank_items = [int(item) for item in items[ranks.rank :: ranks.size]]
    with ranks.lockstep():
        lora = tree.nest(checked_lora(model, policy.lora))
    stop = stop_tokens(model, answers.trained_tokenizer(dataset), chat=True)
    requests = (
        generation.Request(i * count + n, dataset[i][0].input_ids, config.max_new_tokens, images=dataset.images(i))
        for i in rank_items
        for n in range(count)
    )
    sampling = generation.Sampling(key, temperature=config.temperature)
    replies = generation.complete(model, policy.base, lora, requests, sampling, stop, reserve=policy.reserve)

    result: Rollout | UserError = Rollout([], {})
    try:
        if rank_items:
            tokens = [replies[i * count + n] for i in rank_items for n in range(count)]
            result = _scored(policy, dataset, items, rank_items, tokens, stop, functions)
    except UserError as error:  # Every rank has to stop.
        result = error
    with ranks.lockstep():
        results = ranks.all_gather(result)

    groups: dict[int, ReplyGroup] = {}
    logged: dict[str, list[float]] = collections.defaultdict(list)
    for each in results:
        if isinstance(each, UserError):
            raise each
        groups |= {group.item: group for group in each.groups}
        for name, values in each.logged.items():
            logged[name] += values
    return Rollout([groups[item] for item in items], logged)


def _scored(
    policy: Policy, dataset: Dataset, items: Items, rank_items: list[int], tokens: list[list[int]], stop: list[int],
    functions: Sequence[Reward],
) -> Rollout:  # fmt: skip
    count, logged = len(tokens) // len(rank_items), collections.defaultdict(list)
    rows = [row for row in map(dataset.row, rank_items) for _ in range(count)]
    reader = completions.for_dataset(dataset, tuple(stop))
    prompts = [dataset[item][0].input_ids.tolist() for item in rank_items for _ in range(count)]
    read = list(map(reader.of, prompts, tokens, rows))
    texts = [completion.text for completion in read]
    columns = dict.fromkeys(name for item in items for name in dataset.row(item).columns)
    extras: dict[str, list[Any]] = {}
    arguments = rewards.arguments(policy, policy.step * len(items) / len(dataset), read, columns) | {
        "log_metric": lambda name, value: logged[str(name)].append(float(value)),
        "log_extra": lambda name, values: extras.update({str(name): list(map(str, values))}),
    }
    places = [dataset.place(item) for item in rank_items]
    scores = np.array([rewards.score(function, arguments, places) for function in functions]).T

    def group(number: int) -> ReplyGroup:
        span = slice(number * count, (number + 1) * count)
        cut_off, noted = [x[-1] not in stop for x in tokens[span]], {name: x[span] for name, x in extras.items()}
        return ReplyGroup(rank_items[number], tokens[span], texts[span], cut_off, scores[span], noted)

    return Rollout(list(map(group, range(len(rank_items)))), dict(logged))
