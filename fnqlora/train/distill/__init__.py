"""Distillation: on a row's own reply, or on one that the student samples (Agarwal et al., 2024)."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fnqlora.console import Console
from fnqlora.core import divergence, generation, losses, tree
from fnqlora.core.checks import check_length, checked_lora
from fnqlora.data import Dataset, Example, cache, steps
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError
from fnqlora.evaluate import answers
from fnqlora.evaluate.figures import mean
from fnqlora.evaluate.policy import Policy
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.base import ranks_of
from fnqlora.models.model import Model
from fnqlora.planner import workload
from fnqlora.settings import Fixed
from fnqlora.sharding.spec import Grid
from fnqlora.train.config import Direction, DistillConfig
from fnqlora.train.distill.teacher import Teacher, describe
from fnqlora.train.objectives import Items, Objective, Work, only_in_fit, sampling_key


def distill(
    teacher: str | os.PathLike[str] | tuple[Any, ...] | None,
    *,
    revision: str | None = None,
    kl: Direction = DistillConfig.kl,
    max_new_tokens: int = DistillConfig.max_new_tokens,
    sample_all: bool = DistillConfig.sample_all,
) -> losses.LossFn:
    """Learning a teacher's probabilities, as the `loss_fn` of `fit`. For a row without a reply, the model samples one.

    Args:
        teacher: a preset, a hub id, or the folder of a model, a run or an adapter. Or `(model, base)` as `fq.load`
            gives them, or `(model, base, lora)`.
        kl: "reverse" is KL(student || teacher), and "forward" is KL(teacher || student).
        max_new_tokens: of a reply that is sampled.
        sample_all: sample for every row. The data is then from `fq.data.load(..., prompts=True)`.
    """
    if teacher is None:
        raise UserError("Distillation needs a teacher. Pass `distill.teacher` with a model or a run.")
    if revision and isinstance(teacher, tuple):
        raise UserError("`distill.revision` has no effect on a teacher that is loaded. Leave it out.")
    config = DistillConfig(kl=kl, max_new_tokens=max_new_tokens, sample_all=sample_all)
    reads: Kind = "prompts" if sample_all else "examples or prompts"
    return _Distill("distill", only_in_fit, reads, distill=config, given=teacher, revision=revision)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Distill(Objective):
    distill: Fixed[DistillConfig]  # Its teacher is a checksum, once that is opened.
    given: Any = dataclasses.field(repr=False)
    revision: str | None
    found: Teacher | None = dataclasses.field(default=None, repr=False)
    samples: bool = False  # whether any row is only a prompt

    without_gradient: ClassVar[str] = "Is the teacher the model itself?"

    def reads_column(self, column: str) -> bool:
        return False

    def for_run(self, model: Model, datasets: Sequence[Dataset], console: Console) -> Objective:
        samples = self.distill.sample_all or not all(part.target_counts.all() for part in datasets)
        if datasets and not samples and self.distill.max_new_tokens != DistillConfig.max_new_tokens:
            raise UserError("`distill.max_new_tokens` has no effect, as every row has its reply. Leave it out.")
        found = describe(self.given, self.revision, model, datasets[0].tokenizer if datasets else None, console)
        has_its_tower = found.shares_the_base and not (model.tower_targets or found.model.tower_targets)
        if any(part.has_images for part in datasets) and not has_its_tower:
            raise UserError("A teacher is shown images only if it is a run over the same base and a frozen tower.")
        for part in datasets:
            check_length(found.model, part.longest)
            if (context := found.model.context) and part.longest > context:
                fault = f"An example has {part.longest:,} tokens, and the teacher was made for {context:,}."
                raise UserError(f"{fault} Pass `max_length={context}`.")
        shares = found.model.can_share_prefixes
        return dataclasses.replace(self, found=found, samples=samples, knows_shared_prefixes=shares)

    def opened(self, model: Model, console: Console) -> Objective:
        found = self._teacher.opened(model, console)
        return dataclasses.replace(self, found=found, distill=dataclasses.replace(self.distill, teacher=found.identity))

    def loaded(self, grid: Grid, console: Console) -> Objective:
        found = self._teacher.loaded(grid, console)
        weights = divergence.Weights(found.model, found.base, found.lora)
        loss_fn = divergence.distill_loss(weights, reverse=self.distill.kl == "reverse")
        return dataclasses.replace(self, found=found, loss_fn=loss_fn)

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        if dataset.select(items).target_counts.all():
            return super().work(policy, dataset, items, division)
        replies = self._sample(policy, dataset, items, sampling_key(policy, held_out=False))
        examples = _with_replies(dataset, items, replies)
        (item, tokens), decode = next(iter(replies.items())), dataset.tokenizer.decode
        shown = {"prompt": decode(dataset[item][0].input_ids), "reply": decode(tokens), "reward": None}
        metrics = {"reply_length": mean(map(len, replies.values()))}
        return Work(steps.divide(examples, range(len(examples)), division), self.loss_fn, metrics, [shown])

    def evaluate(
        self, policy: Policy, dataset: Dataset, division: steps.Division, at_once: int,
        advance: Callable[[int], None] = lambda count: None,
    ) -> dict[str, float]:  # fmt: skip
        if not dataset.target_counts.all():
            items = range(len(dataset))
            dataset = _with_replies(dataset, items, self._sample(policy, dataset, items, sampling_key(policy, True)))
        return super().evaluate(policy, dataset, division, at_once, advance)

    @property
    def replies(self) -> workload.Replies | None:
        return workload.Replies(1, self.distill.max_new_tokens) if self.samples else None

    @property
    def teacher(self) -> workload.Teacher:
        found = self._teacher
        return workload.Teacher(
            found.model, 0 if found.lora is None else tree.nbytes(found.lora), found.shares_the_base
        )

    @property
    def _teacher(self) -> Teacher:
        assert self.found is not None
        return self.found

    def _sample(self, policy: Policy, dataset: Dataset, items: Items, key: Tensor) -> dict[int, list[int]]:
        """By item, for those that are prompts. Ranks divide them, and then all know every reply."""
        model, ranks = policy.model, ranks_of(policy.base)
        prompts = [
            int(item) for item, count in zip(items, dataset.select(items).target_counts, strict=True) if not count
        ]
        context = min(model.context or math.inf, self._teacher.model.context or math.inf)

        def request(item: int) -> generation.Request:
            prompt = dataset[item][0].input_ids
            room = max(1, int(min(self.distill.max_new_tokens, context - len(prompt))))
            return generation.Request(item, prompt, room, images=dataset.images(item))

        with ranks.lockstep():
            lora = tree.nest(checked_lora(model, policy.lora))
        requests, sampling = map(request, prompts[ranks.rank :: ranks.size]), generation.Sampling(key)
        stop = stop_tokens(model, answers.trained_tokenizer(dataset), chat=True)
        own = generation.complete(model, policy.base, lora, requests, sampling, stop, reserve=policy.reserve)
        with ranks.lockstep():
            replies = {item: tokens for part in ranks.all_gather(own) for item, tokens in part.items()}
        return {item: replies[item] for item in prompts}


def _with_replies(dataset: Dataset, items: Items, replies: dict[int, list[int]]) -> Dataset:
    def example(item: int) -> Example:
        (ids, mask), reply = dataset[item][0], np.array(replies.get(item, ()), np.int64)
        return Example(np.concatenate([ids, reply]), np.concatenate([mask, np.ones(len(reply), bool)]))

    numbers = list(map(int, items))
    return cache.of_examples(list(map(example, numbers)), dataset, numbers)
