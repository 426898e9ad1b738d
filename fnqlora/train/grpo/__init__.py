"""Group relative policy optimisation (Shao et al., 2024), with TRL's defaults."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fnqlora.core import keys, losses
from fnqlora.core.batch import Batch, pack
from fnqlora.core.checks import check_length
from fnqlora.data import Dataset, Example, cache, steps
from fnqlora.data.stats import Stats
from fnqlora.evaluate import completions, rewards
from fnqlora.evaluate.figures import mean
from fnqlora.evaluate.policy import Policy
from fnqlora.models.model import Model
from fnqlora.planner.workload import Replies
from fnqlora.settings import Fixed
from fnqlora.train.config import GrpoConfig
from fnqlora.train.grpo import rollout
from fnqlora.train.grpo.rollout import ReplyGroup, Rollout
from fnqlora.train.objectives import Items, Objective, Work

_TRAINING, _HELD_OUT = 2, 3  # folded into the seed's key, whose 0 and 1 make the adapter and dropout


def grpo(
    *reward: str | Callable[..., Any],
    samples: int = GrpoConfig.samples,
    max_new_tokens: int = GrpoConfig.max_new_tokens,
    temperature: float = GrpoConfig.temperature,
    beta: float = GrpoConfig.beta,
) -> losses.LossFn:
    """Reinforcement learning, as the `loss_fn` of `fit`, on data from `fq.data.load(..., prompts=True)`.

        fq.fit(model, base, prompts, "runs/rl", loss_fn=fq.grpo("valid-json", my_reward, samples=8))

    Args:
        reward: a built-in one's name, such as "exact-match", or a function as for TRL. It gets lists under the keywords
            `prompts`, `completions`, `completion_ids` and each column's name, and returns a number or None for each
            completion. Several are summed.
        samples: replies for each prompt.
        beta: the weight of the KL divergence from the adapter that the run starts with.
    """
    listed = [each for given in reward for each in (given if isinstance(given, list | tuple) else [given])]
    config, functions = GrpoConfig((), samples, max_new_tokens, temperature, beta), rewards.resolve(listed)
    config = dataclasses.replace(config, reward=tuple(function.identity for function in functions))
    loss_fn = losses.grpo_loss(beta, temperature, None)
    return _Grpo("grpo", loss_fn, "prompts", knows_shared_prefixes=True, grpo=config, functions=functions)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grpo(Objective):
    grpo: Fixed[GrpoConfig]
    functions: tuple[rewards.Reward, ...]

    on_policy: ClassVar[bool] = True
    headline: ClassVar[str] = "reward"
    without_gradient: ClassVar[str] = (
        "Each prompt's replies had equal rewards, or none, and only a difference teaches. "
        "If that lasts, add an easier reward."
    )

    @property
    def user_functions(self) -> tuple[Callable[..., Any], ...]:
        return tuple(reward.function for reward in self.functions if reward.identity == rewards.A_FUNCTION)

    def reads_column(self, column: str) -> bool:
        return any(reward.reads_column(column) for reward in self.functions)

    def check(self, model: Model, dataset: Dataset) -> None:
        check_length(model, dataset.longest + self.grpo.max_new_tokens, "Lower `grpo.max_new_tokens` or `max_length`.")
        for function in self.functions:
            rows = map(completions.with_reference, map(dataset.row, range(len(dataset))))
            rewards.check(function, ((dataset.place_of(row), row) for row in rows))

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        """Replies with equal rewards have no gradient but the KL term's. Without that they are only counted."""
        key = keys.fold_in(keys.fold_in(keys.key(policy.seed), _TRAINING), policy.step)
        result = rollout.sample(policy, dataset, items, key, self.grpo, self.functions)
        informative = [group for group in result.groups if group.spread or self.grpo.beta]
        sampled = sum(len(reply) for group in result.groups for reply in group.tokens)
        trained = sum(len(reply) for group in informative for reply in group.tokens)
        prompted = self.grpo.samples * int(dataset.select(items).lengths.sum())
        counts = {"tokens": prompted + sampled, "target_tokens": sampled}
        metrics, shown = self._metrics(result) | counts, _shown(dataset, (informative or result.groups)[0])
        if not informative:
            return Work([pack([[0]])], lambda *_: (torch.zeros(()), torch.ones(()), {}), metrics, shown)
        loss_fn = losses.grpo_loss(self.grpo.beta, self.grpo.temperature, policy.start)

        def over_all_replies(*arguments: Any) -> losses.Totals:
            total, weight, aux = loss_fn(*arguments)
            return total, weight * (sampled / trained), aux

        return Work(_batches(dataset, informative, division), over_all_replies, metrics, shown)

    def evaluate(
        self, policy: Policy, dataset: Dataset, division: steps.Division, at_once: int,
        advance: Callable[[int], None] = lambda count: None,
    ) -> dict[str, float]:  # fmt: skip
        """The loss is the negative reward, so that the lowest is the best. Every evaluation has the same key."""
        key = keys.fold_in(keys.key(policy.seed), _HELD_OUT)
        metrics = self._metrics(rollout.sample(policy, dataset, range(len(dataset)), key, self.grpo, self.functions))
        return {"loss": 0 - metrics["reward"]} | metrics

    def lengths(self, of_items: np.ndarray) -> np.ndarray:
        return np.repeat(of_items + self.grpo.max_new_tokens, self.grpo.samples)

    @property
    def replies(self) -> Replies:
        return Replies(self.grpo.samples, self.grpo.max_new_tokens)

    def _metrics(self, result: Rollout) -> dict[str, float]:
        groups, scores = result.groups, np.concatenate([group.scores for group in result.groups])
        return {
            "reward": mean(x for group in groups for x in group.rewards),
            "reward_std": mean(group.spread for group in groups),
            **{f"reward/{reward.name}": mean(column) for reward, column in zip(self.functions, scores.T, strict=True)},
            "equal_groups": mean(not group.spread for group in groups),
            "reply_length": mean(len(x) for group in groups for x in group.tokens),
            "cut_off": mean(x for group in groups for x in group.cut_off),
            **{f"logged/{name}": mean(values) for name, values in result.logged.items()},
        }


def _batches(prompts: Dataset, groups: Sequence[ReplyGroup], division: steps.Division) -> list[Batch]:
    """A prompt's replies stay on one rank, so that they share its computation."""

    def entries() -> Iterable[cache.Entry]:
        for group in groups:
            prompt = prompts[group.item][0].input_ids
            for tokens, advantage in zip(group.tokens, group.advantages, strict=True):
                ids = np.concatenate([prompt, tokens])
                yield cache.Entry([Example(ids, np.arange(len(ids)) >= len(prompt))], [advantage])

    replies = cache.in_memory(entries(), cache.Form(1, ("advantage",)), Stats())
    items = [group.item for group in groups for _ in group.tokens]
    replies = dataclasses.replace(replies, find_images=lambda reply: prompts.images(items[reply]))
    of_this_rank = np.arange(len(replies)).reshape(len(groups), -1)[division.rank :: division.world_size]
    return steps.divide(replies, of_this_rank.flatten(), division._replace(rank=0, world_size=1))


def _shown(dataset: Dataset, group: ReplyGroup) -> list[dict[str, Any]]:
    messages = dataset.row(group.item).messages
    prompt = next((turn for turn in reversed(messages) if turn["role"] != "assistant"), messages[-1])["content"]
    return [
        {"prompt": prompt, "reply": text, "reward": None if math.isnan(reward) else float(reward)}
        | ({"item": group.item} if dataset.has_images else {})
        | {f"logged/{name}": values[i] for name, values in group.extras.items() if i < len(values)}
        for i, (text, reward) in enumerate(zip(group.texts, group.rewards, strict=True))
    ]
