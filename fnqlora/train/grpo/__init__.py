"""Group relative policy optimisation (Shao et al., 2024), with TRL's defaults."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from fnqlora.console import Console
from fnqlora.core import losses
from fnqlora.core.batch import Batch, pack
from fnqlora.core.checks import check_length
from fnqlora.data import Dataset, cache, steps
from fnqlora.data.dataset import KeptRow
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError, warn
from fnqlora.evaluate import completions, rewards
from fnqlora.evaluate.agent import agent
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.agent.prompts import Prompts
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.figures import mean
from fnqlora.evaluate.judge import EPISODES_AT_ONCE
from fnqlora.evaluate.policy import Policy
from fnqlora.models.model import Model
from fnqlora.planner.workload import Replies
from fnqlora.settings import Fixed
from fnqlora.train.config import GrpoConfig, Threads
from fnqlora.train.grpo import rollout
from fnqlora.train.grpo.rollout import ReplyGroup, Rollout
from fnqlora.train.objectives import Items, Objective, Work, sampling_key


def grpo(
    *reward: str | Callable[..., Any],
    samples: int = GrpoConfig.samples,
    max_new_tokens: int = GrpoConfig.max_new_tokens,
    temperature: float = GrpoConfig.temperature,
    beta: float = GrpoConfig.beta,
    tools: Sequence[str | Callable[..., Any]] = (),
    environment: str | Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    max_turns: int = GrpoConfig.max_turns,
    max_result_tokens: int = GrpoConfig.max_result_tokens,
    tool_timeout: float = GrpoConfig.tool_timeout,
    tool_threads: Threads = GrpoConfig.tool_threads,
) -> losses.LossFn:
    """Reinforcement learning, as the `loss_fn` of `fit`, on data from `fq.data.load(..., prompts=True)`.

        fq.fit(model, base, prompts, "runs/rl", loss_fn=fq.grpo("valid-json", my_reward, samples=8))

    Args:
        reward: a built-in one's name, such as "exact-match", or a function as for TRL. It gets lists under the keywords
            `prompts`, `completions`, `completion_ids` and each column's name, and returns a number or None for each
            completion. Several are summed.
        samples: replies for each prompt.
        beta: the weight of the KL divergence from the adapter that the run starts with.
        tools: functions that the model may call, with type hints and a docstring. `max_new_tokens` is then for all of
            an episode's replies together, and a reward's `completions` are whole conversations.
        environment: as TRL's `environment_factory`. It is called for each episode.
        max_turns: how often in an episode the model's calls are answered.
        max_result_tokens: for all the results of an episode.
        tool_timeout: seconds after which a call's result is an error.
        tool_threads: "off" runs plain tools in turn on the calling thread, as TRL does.
    """
    listed = [each for given in reward for each in (given if isinstance(given, list | tuple) else [given])]
    limits = agent.Limits(max_turns, max_result_tokens, tool_timeout, tool_threads)
    config = GrpoConfig((), samples, max_new_tokens, temperature, beta, **limits._asdict())
    functions = rewards.resolve(listed)
    config = dataclasses.replace(config, reward=tuple(function.identity for function in functions))
    found = agent.resolve([tools] if isinstance(tools, str) or callable(tools) else tools, environment, limits, "grpo.")
    if found:
        of_environment = next((each.identity for each in found.environments.values()), None)
        config = dataclasses.replace(config, tools=found.identities, environment=of_environment)
        functions += found.rewards("reward")
    elif idle := [name for name, value in limits._asdict().items() if value != getattr(GrpoConfig, name)]:
        raise UserError(f"`grpo.{idle[0]}` has no effect without `grpo.tools` or `grpo.environment`. Leave it out.")
    if not functions:
        own = ", or give the environment a method get_reward" * bool(environment)
        raise UserError(f"GRPO needs a reward. Pass `grpo.reward` with {rewards.CHOICES}{own}.")
    loss_fn = losses.grpo_loss(beta, temperature, None)
    reads: Kind = "prompts" if environment is None else "tasks"
    return _Grpo("grpo", loss_fn, reads, knows_shared_prefixes=True, grpo=config, functions=functions, calling=found)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Grpo(Objective):
    grpo: Fixed[GrpoConfig]
    functions: tuple[rewards.Reward, ...]
    calling: Agent | None
    preamble: int = 0  # the tokens in which a prompt lists its tools

    headline: ClassVar[str] = "reward"
    without_gradient: ClassVar[str] = (
        "Each prompt's replies had equal rewards, or none, and only a difference teaches. "
        "If that lasts, add an easier reward."
    )

    @property
    def user_functions(self) -> tuple[Callable[..., Any], ...]:
        of_rewards = (reward.function for reward in self.functions if reward.identity == rewards.A_FUNCTION)
        return (*of_rewards, *(self.agent.user_functions if self.agent else ()))

    def reads_column(self, column: str) -> bool:
        return any(reader.reads_column(column) for reader in (*self.functions, self.agent) if reader)

    def for_run(self, model: Model, datasets: Sequence[Dataset], console: Console) -> Objective:
        if self.agent is None or not datasets or not all(part.holds_prompts for part in datasets):
            return self
        replies = ReplyFormat.of_data(model, datasets[0])
        for part in datasets:
            self.agent.check(replies, _rows(part))
        prompts = Prompts(self.agent, datasets[0], replies, model.context)
        return dataclasses.replace(self, preamble=prompts.preamble())

    def check(self, model: Model, dataset: Dataset) -> None:
        check_length(model, dataset.longest + self.grpo.max_new_tokens, "Lower `grpo.max_new_tokens` or `max_length`.")
        for function in self.functions:
            rewards.check(function, _rows(dataset), bool(self.agent and self.agent.environments))

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        """Replies with equal rewards have no gradient but the KL term's. Without that they are only counted."""
        result = self._sample(policy, dataset, items, held_out=False)
        if policy.step == 0 and division.rank == 0:
            _warn_of_failures(result)
        informative = [group for group in result.groups if group.spread or self.grpo.beta]
        examples = [sample.example for group in result.groups for sample in group.samples]
        sampled = sum(int(example.mask.sum()) for example in examples)
        trained = sum(int(sample.example.mask.sum()) for group in informative for sample in group.samples)
        counts = {"tokens": sum(len(example.mask) for example in examples), "target_tokens": sampled}
        metrics, shown = self._metrics([result]) | counts, _shown(dataset, (informative or result.groups)[0])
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
        """The loss is the negative reward, so that the lowest is the best."""
        items, size = range(len(dataset)), max(1, EPISODES_AT_ONCE // self.grpo.samples)
        parts = (items[start : start + size] for start in items[::size])
        metrics = self._metrics([self._sample(policy, dataset, part, held_out=True) for part in parts])
        return {"loss": 0 - metrics["reward"]} | metrics

    @property
    def replies(self) -> Replies:
        inserted = self.grpo.max_result_tokens if self.agent else 0
        return Replies(self.grpo.samples, self.grpo.max_new_tokens, inserted, self.preamble)

    @property
    def agent(self) -> Agent | None:
        return self.calling

    def _sample(self, policy: Policy, dataset: Dataset, items: Items, held_out: bool) -> Rollout:
        key = sampling_key(policy, held_out)
        return rollout.sample(policy, dataset, items, key, self.grpo, self.functions, self.agent)

    def _metrics(self, results: Sequence[Rollout]) -> dict[str, float]:
        result = rollout.joined(results)
        groups, scores = result.groups, np.concatenate([group.scores for group in result.groups])
        samples = [sample for group in groups for sample in group.samples]
        return {
            "reward": mean(x for group in groups for x in group.rewards),
            "reward_std": mean(group.spread for group in groups),
            **{f"reward/{reward.name}": mean(column) for reward, column in zip(self.functions, scores.T, strict=True)},
            "equal_groups": mean(not group.spread for group in groups),
            "reply_length": mean(sample.example.mask.sum() for sample in samples),
            "cut_off": mean(sample.cut_off for sample in samples),
            **{name: mean(sample.counts[name] for sample in samples) for name in samples[0].counts if self.agent},
            **{f"logged/{name}": mean(values) for name, values in result.logged.items()},
        }


def _warn_of_failures(result: Rollout) -> None:
    """A tool that cannot work at all would otherwise show only in the metrics."""
    samples = [sample for group in result.groups for sample in group.samples]
    errors = collections.Counter(x["content"] for each in samples for x in each.messages if x["role"] == "tool")
    if errors and all(each.counts["tools/failures"] == each.counts["tools/calls"] for each in samples):
        cure = " If a tool needs the main thread, pass `grpo.tool_threads='off'`." * any("thread" in x for x in errors)
        warn(f"Every call of the first step failed, most often with {errors.most_common(1)[0][0]:.300}.{cure}")


def _rows(dataset: Dataset) -> Iterable[tuple[str, KeptRow]]:
    rows = map(completions.with_reference, map(dataset.row, range(len(dataset))))
    return ((dataset.place_of(row), row) for row in rows)


def _batches(prompts: Dataset, groups: Sequence[ReplyGroup], division: steps.Division) -> list[Batch]:
    """A prompt's replies stay on one rank, so that they share its computation."""
    examples = [sample.example for group in groups for sample in group.samples]
    items = [group.item for group in groups for _ in group.samples]
    advantages = [advantage for group in groups for advantage in group.advantages]
    replies = cache.of_examples(examples, prompts, items, {"advantage": advantages})
    of_this_rank = np.arange(len(replies)).reshape(len(groups), -1)[division.rank :: division.world_size]
    return steps.divide(replies, of_this_rank.flatten(), division._replace(rank=0, world_size=1))


def _shown(dataset: Dataset, group: ReplyGroup) -> list[dict[str, Any]]:
    return [
        {"prompt": sample.asked, "reply": sample.text, "reward": None if math.isnan(reward) else float(reward)}
        | ({"episode": sample.messages} if sample.messages else {})
        | ({"item": group.item} if dataset.has_images else {})
        | {f"logged/{name}": values[i] for name, values in group.extras.items() if i < len(values)}
        for i, (sample, reward) in enumerate(zip(group.samples, group.rewards, strict=True))
    ]
