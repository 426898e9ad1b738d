"""Learning from replies that are marked good or bad, with no pairs."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora.core import gradients, losses
from fnqlora.core.batch import Batch
from fnqlora.data import Dataset, Example, cache, marked, steps
from fnqlora.errors import UserError
from fnqlora.evaluate.policy import Policy
from fnqlora.models.model import Model
from fnqlora.settings import Fixed
from fnqlora.train.config import KtoConfig
from fnqlora.train.objectives import Items, Objective, Work, only_in_fit


def kto(beta: float = KtoConfig.beta, bad_weight: float = KtoConfig.bad_weight) -> losses.LossFn:
    """Kahneman-Tversky optimisation, as the `loss_fn` of `fit`, on data from `fq.data.load(..., marked=True)`.

    Args:
        beta: how closely it keeps to the adapter that the run starts with.
        bad_weight: the weight of a bad row, where a good one has 1.
    """
    return _Kto("kto", only_in_fit, "marked examples", knows_shared_prefixes=True, kto=KtoConfig(beta, bad_weight))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Kto(Objective):
    kto: Fixed[KtoConfig]

    @property
    def on_policy(self) -> bool:
        return True

    def reads_column(self, column: str) -> bool:
        return column == marked.COLUMN

    def check(self, model: Model, dataset: Dataset) -> None:
        if not dataset.stats.marked:
            raise UserError("KTO needs replies that are good or bad. Load them with fq.data.load(..., marked=True).")

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        point = _reference_point(policy, _mismatched(dataset, items, policy.model.context), division)
        loss_fn = losses.kto_loss(self.kto.beta, self.kto.bad_weight, policy.start, point)
        return Work(steps.divide(dataset, items, division), loss_fn)


def _reference_point(policy: Policy, examples: Dataset, division: steps.Division) -> Tensor:
    """The mean log-ratio of all ranks' examples, but at least 0. It stands for the KL from the reference."""

    def totals(model: Model, base: Any, lora: Any, batch: Batch, key: Tensor | None) -> losses.Totals:
        ratios = losses.log_ratios(model, base, lora, policy.start, batch, key)
        return ratios.sum(), torch.tensor(float(len(ratios))), {}

    batches = steps.divide(examples, range(len(examples)), division)
    return gradients.means(gradients.evaluate(totals, *policy[:3], batches))["loss"].clamp(min=0)


def _mismatched(dataset: Dataset, items: Items, context: int | None) -> Dataset:
    """Each item's prompt with the reply of the one before it. One on its own takes its neighbour's in the data."""
    others = np.roll(items, 1) if len(items) > 1 else [(items[0] - 1) % len(dataset)]
    limit = dataset.config.max_length or context

    def joined(item: int, other: int) -> Example:
        (own,), (borrowed,) = dataset[item], dataset[other]
        prompt = own.input_ids[: own.mask.argmax()]
        ids = np.concatenate([prompt, borrowed.input_ids[borrowed.mask]])[:limit]
        return Example(ids, np.arange(len(ids)) >= len(prompt))

    return cache.of_examples(list(map(joined, items, others)), dataset, list(map(int, items)))
