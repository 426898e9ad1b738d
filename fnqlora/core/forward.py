"""The forward pass: pure functions of the model, the two trees and a batch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import keys, operands
from fnqlora.core.batch import Batch
from fnqlora.core.checks import check_images, check_length, check_tokens, checked_base, checked_batch
from fnqlora.errors import UserError
from fnqlora.models import backbone, families, head, layers, routers, seam
from fnqlora.models.base import Base, PlainBase
from fnqlora.models.model import Model
from fnqlora.ops import hashing, logprobs
from fnqlora.ops.packing import Layout

HEAD_ROWS = 256  # whose full logits exist at once, where only a few of each are kept


def apply(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None = None
) -> Tensor:
    """Logits of shape (tokens, vocabulary), examples end to end. `lora=None` is the base model alone.

    Dropout happens only if a `key` is passed. A model in float16 gives float32 logits.
    """
    values, finish = _prepare(model, base, lora, batch, key)
    with values.base.keep_gathered():
        result = finish(backbone.logits(values, _hidden(values, batch)))
    return result[to_device(model, batch.rows)] if len(batch.rows) else result


def token_logprobs(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None = None
) -> Tensor:
    """The log-probability of each of `batch.target_tokens`, in float32, and 0 for padding.

    The head runs on the targets alone, in chunks. `batch.target_examples` says whose each one is.
    """
    skeleton = model.skeleton

    def from_head(tensors: head.Tensors) -> Tensor:
        if adapted:
            return head.target_logprobs(model, tensors, found.hidden, found.seeds, targets)
        weight, bias = tensors["weight"], tensors.get("bias")
        finishing = skeleton.logit_scale, skeleton.logit_softcap
        return logprobs.target_logprobs(model.for_products, found.hidden, weight, bias, targets, *finishing)

    with at_targets(model, base, lora, batch, key) as found:
        targets = to_device(model, batch.target_tokens)
        adapted = skeleton.head.name in found.values.lora or model.vocab_size > skeleton.head_shape[0]
        result = found.with_head(from_head, in_backward=adapted)
    return found.finish(result) * to_device(model, batch.target_weights)


class AtTargets(NamedTuple):
    """A pass that has come as far as the head."""

    values: seam.Values
    hidden: Tensor  # of the rows that predict the targets
    seeds: Tensor | None  # of those, for dropout in the head
    finish: Callable[[Tensor], Tensor]  # which the pass's result has to go through

    def with_head(self, f: Callable[[head.Tensors], Any], in_backward: bool) -> Any:
        site = self.values.model.skeleton.head
        return self.values.base.use(site.name, lambda weights: f(seam.bind(self.values, site, weights)), in_backward)


@contextlib.contextmanager
def at_targets(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None
) -> Iterator[AtTargets]:
    values, finish = _prepare(model, base, lora, batch, key)
    rows, seeds = to_device(model, batch.target_rows), values.seeds.get(model.skeleton.head.name)
    with values.base.keep_gathered():
        hidden = _hidden(values, batch).index_select(0, rows)
        yield AtTargets(values, hidden, None if seeds is None else seeds[rows], finish)


def example_logprobs(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None = None
) -> Tensor:
    """For each example, the sum of its targets' log-probabilities, in float32. One with no target has 0."""
    return sum_by_example(batch, token_logprobs(model, base, lora, batch, key))


def logits_at(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, rows: Tensor
) -> Iterator[Tensor]:
    """The logits of some of the batch's rows, `HEAD_ROWS` of them at a time, with no gradient."""
    values, _ = _prepare(model, base, lora, batch, None)
    with torch.no_grad(), values.base.keep_gathered():
        hidden = _hidden(values, batch).index_select(0, to_device(model, rows))
    for part in hidden.split(HEAD_ROWS):
        with torch.no_grad():
            logits = backbone.logits(values, part)
        yield logits


def sum_by_example(batch: Batch, by_target: Tensor) -> Tensor:
    owners = batch.target_examples.to(by_target.device, non_blocking=batch.target_examples.is_cpu)
    return by_target.new_zeros(len(batch.groups)).index_add(0, owners, by_target)


def layout_of(model: Model, batch: Batch) -> Layout:
    rows = to_device(model, batch.rows) if len(batch.rows) else torch.arange(len(batch.tokens), device=model.device)
    return Layout(batch.bounds.cpu(), to_device(model, batch.bounds.to(torch.int32, copy=True)), rows)


def _prepare(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, batch: Batch, key: Tensor | None
) -> tuple[seam.Values, Callable[[Tensor], Tensor]]:
    """Check the arguments, and refuse what would otherwise be wrong or fail deep inside torch.

    The pass's result has to go through the function that is returned.
    """
    checked_batch(batch)
    base, (adapter, finish) = checked_base(model, base), operands.prepare(model, lora)
    key = None if key is None else keys.check(key)
    dropout = key is not None and lora is not None and model.lora.dropout
    if len(batch.rows) and (dropout or not model.can_share_prefixes):
        cause = "dropout" if dropout else "this architecture"
        raise UserError(f"With {cause}, examples cannot share a prefix. Pack without share_prefixes.")

    transforms = compat.transforms()
    if "Jvp" in transforms:
        raise UserError("Forward-mode derivatives are not implemented. Use torch.func.grad or vjp.")
    if "Vmap" in transforms and model.skeleton.selects_keys:
        raise UserError(f"{model.name} has an indexer that cannot be vmapped. Loop instead.")
    if transforms and (model.remat or model.compile or not isinstance(base, PlainBase)):
        raise UserError(
            "torch.func cannot transform a model that uses remat, compile or a placement. "
            "Use fq.value_and_grad, or load the model without them."
        )
    if transforms and batch.images and ("Vmap" in transforms or families.two_way_layers(model.skeleton.config)):
        raise UserError(f"torch.func cannot transform {model.name} in that way over images. Use fq.value_and_grad.")
    if not compat.is_transformed(batch.tokens):
        check_tokens(model, batch.tokens)
        check_images(model, batch.tokens, bool(batch.images))
        if model.skeleton.position_limit and model.device.type != "meta":  # The planner has lengths of its own.
            check_length(model, int(batch.positions.max()) + 1)
    elif "Vmap" in transforms and (model.skeleton.recurrent or not model.can_share_prefixes):
        raise UserError(f"{model.name} cannot be vmapped over batches. Loop over them instead.")
    seeds = _seeds(model, batch, key) if key is not None and dropout else {}
    if model.router_log is None or lora is None or not torch.is_grad_enabled():
        return seam.Values(model, base, adapter, seeds), finish
    values = seam.Values(model, base, adapter, seeds, router_logits=[])
    return values, functools.partial(_noting_the_load, model.router_log, values, batch, finish)


def _noting_the_load(
    log: routers.Log, values: seam.Values, batch: Batch, finish: Callable[[Tensor], Tensor], result: Tensor
) -> Tensor:
    """`finish(result)`. A shared row counts for each token that it stands for, and padding for none."""
    model, is_real = values.model, (batch.groups >= 0).repeat_interleave(batch.bounds[1].diff().long()).float()
    tokens = torch.zeros(len(batch.tokens)).index_add(0, batch.rows, is_real) if len(batch.rows) else is_real
    load = routers.load(values.router_logits or [], to_device(model, tokens), model.config.num_experts_per_tok)
    if model.dtype != torch.float16:
        log.loads.append(load)
        return finish(result)
    joined = finish(torch.cat([result.float().flatten(), load.probabilities]))  # A pass has one loss scale.
    log.loads.append(load._replace(probabilities=joined[result.numel() :]))
    return joined[: result.numel()].view(result.shape)


def _hidden(values: seam.Values, batch: Batch) -> Tensor:
    model = values.model
    tokens, positions = to_device(model, batch.tokens), to_device(model, batch.positions)
    return backbone.hidden_states(values, tokens, positions, layout_of(model, batch), batch.images)


def _seeds(model: Model, batch: Batch, key: Tensor) -> dict[str, Tensor]:
    """A random word for each adapted linear layer and token, from the key, the example and the position."""
    names = [name for name in model.targets if isinstance(model.adaptable[name], layers.Linear)]
    low, high = (to_device(model, w) for w in hashing.threefry(key, batch.ids & hashing.WORD, batch.positions))
    salts = hashing.mix(torch.arange(1, len(names) + 1, device=model.device))
    return dict(zip(names, hashing.mix(hashing.mix(low ^ salts[:, None]) ^ high), strict=True))


def to_device(model: Model, x: Tensor) -> Tensor:
    return x.to(model.device, non_blocking=x.is_cpu)
