"""Losses. One for `train_step` returns `(total, weight, aux)`, sums that add up over any division."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.batch import Batch
from fnqlora.core.forward import sum_by_example, to_device, token_logprobs
from fnqlora.core.provenance import remembered
from fnqlora.errors import UserError, require_positive
from fnqlora.models.base import Base
from fnqlora.models.model import Model

Totals = tuple[Tensor, Tensor, dict[str, Tensor]]
LossFn = Callable[[Model, Any, TensorDict, Batch, Tensor | None], Totals]


def loss(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None = None
) -> Tensor:
    """The mean cross-entropy of the target tokens, or 0 if there are none."""
    total, weight, _ = cross_entropy(model, base, lora, batch, key)
    return total / weight.clamp(min=1e-30)


def cross_entropy(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None
) -> Totals:
    total = -token_logprobs(model, base, lora, batch, key).sum()
    return total, to_device(model, batch.target_weights.sum()), {}


@remembered
def dpo_loss(beta: float = 0.1, reference: TensorDict | None = None) -> LossFn:
    """Direct preference optimisation, as a `loss_fn` for `train_step`.

        -log sigmoid(beta * (log p(chosen) / p_ref(chosen) - log p(rejected) / p_ref(rejected)))

    A batch holds pairs, chosen first: `pack([c0, r0, c1, r1], masks, groups=[0, 0, 1, 1])`. The reference
    is the same base with the adapter `reference`, or with none. `aux` has `accuracy` and `margin`.
    """
    require_positive(beta=beta)

    def loss_fn(model: Model, base: Any, lora: TensorDict, batch: Batch, key: Tensor | None) -> Totals:
        groups = batch.groups[batch.groups >= 0]
        if len(groups) % 2 or not torch.equal(groups[::2], groups[1::2]):
            raise UserError("DPO needs pairs. Pack chosen, then rejected, with groups=[0, 0, 1, 1, ...].")
        rewards = beta * log_ratios(model, base, lora, reference, batch, key)[: len(groups)]
        margins = rewards[::2] - rewards[1::2]
        aux = {"accuracy": (margins > 0).sum(), "margin": margins.detach().sum()}
        return -torch.nn.functional.logsigmoid(margins).sum(), torch.tensor(float(len(margins))), aux

    return loss_fn


def log_ratios(
    model: Model, base: Any, lora: TensorDict, reference: TensorDict | None, batch: Batch, key: Tensor | None
) -> Tensor:
    """By example: log p / p_ref of its targets."""
    with torch.no_grad():
        before = token_logprobs(model, base, reference, batch)
    return sum_by_example(batch, token_logprobs(model, base, lora, batch, key) - before)


def kto_loss(beta: float, bad_weight: float, reference: TensorDict | None, reference_point: Tensor) -> LossFn:
    """Kahneman-Tversky optimisation (Ethayarajh et al., 2024), as TRL computes it. For each example:

        1 - sigmoid(±beta * (log p / p_ref - reference_point))

    The sign is that of a good reply where `batch.extras["label"]` is 1, and of a bad one where it is 0.
    """

    def loss_fn(model: Model, base: Any, lora: TensorDict, batch: Batch, key: Tensor | None) -> Totals:
        is_good, count = batch.extras["label"] > 0, len(batch.groups)
        rewards = beta * (log_ratios(model, base, lora, reference, batch, key) - reference_point)
        margins = torch.where(is_good, rewards, -rewards)
        total = (torch.where(is_good, 1.0, bad_weight) * torch.sigmoid(-margins)).sum()
        aux = {"accuracy": (margins > 0).sum(), "margin": margins.detach().sum(), "kl": count * reference_point}
        return total, torch.tensor(float(count)), aux

    return loss_fn


def grpo_loss(beta: float, temperature: float, reference: TensorDict | None) -> LossFn:
    """Group relative policy optimisation on samples of the adapter as it is, as TRL computes it. For each target:

        ratio * (beta * (p_ref / p - log(p_ref / p) - 1) - advantage)

    The ratio is 1, with the gradient of log p. `batch.extras["advantage"]` is by example. With `beta`, `aux` has `kl`.
    """

    def loss_fn(model: Model, base: Any, lora: TensorDict, batch: Batch, key: Tensor | None) -> Totals:
        model = _at_temperature(model, temperature)
        if beta:
            with torch.no_grad():
                before = token_logprobs(model, base, reference, batch)
        logprobs = token_logprobs(model, base, lora, batch, key)
        ratios = (logprobs - logprobs.detach()).exp() * to_device(model, batch.target_weights)
        advantages = batch.extras["advantage"]
        total, weight = -(advantages * sum_by_example(batch, ratios)).sum(), batch.target_weights.sum()
        if not beta:
            return total, weight, {}
        kl = (((before - logprobs).exp() - (before - logprobs) - 1) * ratios).sum()
        return total + beta * kl, weight, {"kl": kl.detach()}

    return loss_fn


@functools.lru_cache(maxsize=1)  # A model works out much about itself, once.
def _at_temperature(model: Model, temperature: float) -> Model:
    """Dividing `cap * tanh(scale * x / cap)` by the temperature divides both the scale and the cap."""
    if temperature == 1:
        return model
    scale, cap = model.skeleton.logit_scale / temperature, model.skeleton.logit_softcap / temperature
    return dataclasses.replace(
        model, skeleton=dataclasses.replace(model.skeleton, logit_scale=scale, logit_softcap=cap)
    )
