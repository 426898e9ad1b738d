"""The KL divergence between two models at each target, without either's logits for all of them.

A few rows at a time go through both heads, and straight back through the student's. So backward has no use for a
logit, and the loss costs three products with a head in all.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import devices
from fnqlora.core.batch import Batch
from fnqlora.core.forward import AtTargets, at_targets, to_device
from fnqlora.core.losses import LossFn, Totals
from fnqlora.models import head
from fnqlora.models.model import Model

_MOST_ROWS = 256
_FLOAT_COPIES = 5  # of the logits that `_compare` is given


class Weights(NamedTuple):
    model: Model
    base: Any  # None if it is the student's
    lora: TensorDict | None


def distill_loss(teacher: Weights, reverse: bool) -> LossFn:
    """KL(student || teacher) if `reverse`, and otherwise KL(teacher || student), for each target.

    If one head is padded further than the other, its last entries are left out. `aux` has `agreement`.
    """

    def loss_fn(model: Model, base: Any, lora: TensorDict, batch: Batch, key: Tensor | None) -> Totals:
        weights, its_base = to_device(model, batch.target_weights), base if teacher.base is None else teacher.base
        with contextlib.ExitStack() as stack:
            with torch.no_grad():
                wanted = stack.enter_context(at_targets(teacher.model, its_base, teacher.lora, batch, None))
            found = stack.enter_context(at_targets(model, base, lora, batch, key))

            def with_both(of_teacher: head.Tensors) -> tuple[Tensor, Tensor]:
                return found.with_head(lambda own: _sums(found, own, wanted, of_teacher, weights, reverse), False)

            total, agreement = wanted.with_head(with_both, in_backward=False)
        return found.finish(total[None])[0], batch.target_weights.sum(), {"agreement": agreement}

    return loss_fn


def rows_at_once(device: torch.device, vocabulary: int) -> tuple[int, int]:
    """Those whose logits exist at once, and those that are compared at once. On a CPU the latter stay in cache."""
    if devices.is_gpu(device):
        return (rows := min(_MOST_ROWS, max(16, 2**25 // vocabulary))), rows
    return min(_MOST_ROWS, max(32, 2**23 // vocabulary)), max(1, 2**18 // vocabulary)


def working_bytes(device: torch.device, dtype: torch.dtype, vocabulary: int, rows: int) -> int:
    """Two models' logits, a gradient, and what the comparison takes."""
    multiplied, compared = (min(rows, count) for count in rows_at_once(device, vocabulary))
    return vocabulary * (3 * multiplied * dtype.itemsize + _FLOAT_COPIES * compared * 4)


def _sums(
    found: AtTargets, own: head.Tensors, wanted: AtTargets, of_teacher: head.Tensors, weights: Tensor, reverse: bool
) -> tuple[Tensor, Tensor]:
    """Of the divergences, with a gradient, and of the targets at which both models' likeliest token is the same."""
    model, derives = found.values.model, torch.is_grad_enabled() and (found.hidden.requires_grad or _trained(own))
    multiplied, compared = rows_at_once(model.device, model.vocab_size)
    leaves = {name: own[name].detach().requires_grad_() for name in _trained(own)}
    slopes = [torch.zeros_like(x, dtype=torch.float32) for x in (found.hidden, *leaves.values()) if derives]
    sums = weights.new_zeros(2)

    for rows in (slice(start, start + multiplied) for start in range(0, len(weights), multiplied)):
        with torch.no_grad():
            targets = head.logits(wanted.values.model, of_teacher, wanted.hidden[rows])
        with torch.set_grad_enabled(bool(derives)):
            hidden = found.hidden[rows].detach().requires_grad_(bool(derives))
            seeds = {} if found.seeds is None else {"seeds": found.seeds[rows]}
            logits = head.logits(model, own | leaves | seeds, hidden)
        with torch.no_grad():
            grad, size = torch.zeros_like(logits), min(logits.shape[1], targets.shape[1])
            parts = (x.split(compared) for x in (logits[:, :size], targets[:, :size], weights[rows], grad[:, :size]))
            for part in zip(*parts, strict=True):
                sums += _compare(*part, reverse=reverse)
        if derives:
            grads = torch.autograd.grad(logits, [hidden, *leaves.values()], grad, materialize_grads=True)
            for slope, more in zip([slopes[0][rows], *slopes[1:]], grads, strict=True):
                slope += more
        del targets, logits, grad

    inputs = found.hidden, *(own[name] for name in leaves)
    linear = sum(((x * slope).sum() for x, slope in zip(inputs, slopes, strict=False)), sums.new_zeros(()))
    return sums[0] + (linear - linear.detach()), sums[1]


def _compare(logits: Tensor, targets: Tensor, weights: Tensor, grad: Tensor, *, reverse: bool) -> Tensor:
    """The two weighted sums. The first's gradient by the logits is written into `grad`."""
    found, wanted = logits.log_softmax(1, torch.float32), targets.log_softmax(1, torch.float32)
    agree = found.gather(1, wanted.argmax(1, keepdim=True))[:, 0] == found.amax(1)
    probabilities = found.exp()
    if reverse:
        terms = found.sub_(wanted).mul_(probabilities)
        divergences = terms.sum(1)
        slopes = terms.addcmul_(probabilities, divergences[:, None], value=-1)
    else:
        of_teacher = wanted.exp()
        divergences = wanted.sub_(found).mul_(of_teacher).sum(1)
        slopes = probabilities.sub_(of_teacher)
    grad.copy_(slopes.mul_(weights[:, None]))
    return (torch.stack([divergences, agree]) * weights).sum(1)


def _trained(tensors: head.Tensors) -> list[str]:
    return [name for name, x in tensors.items() if x.requires_grad]
