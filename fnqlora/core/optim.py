"""Optimizers in the style of optax: pairs of pure functions over trees, composed with `chain`.

    state = optimizer.init(params)
    updates, state = optimizer.update(grads, state, params)
    params = apply_updates(params, updates)

Counters are tensors beside the parameters, so nothing here but `from_torch` waits for the device.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.core import provenance, tree
from fnqlora.core.from_torch import TorchState, Wrapped
from fnqlora.core.provenance import remembered
from fnqlora.core.schedules import (
    Schedule,
    constant_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_linear_decay_schedule,
)
from fnqlora.errors import UserError, warn
from fnqlora.ops import dtensors

__all__ = [
    "GradientTransformation", "adamw", "add_decayed_weights", "apply_updates", "chain",
    "clip_by_global_norm", "constant_schedule", "from_torch", "global_norm", "lora_plus", "scale_by_adam",
    "scale_by_learning_rate", "warmup_constant_schedule", "warmup_cosine_decay_schedule",
    "warmup_linear_decay_schedule",
]  # fmt: skip


class GradientTransformation(NamedTuple):
    init: Callable[[Any], Any]  # params -> state
    update: Callable[..., tuple[Any, Any]]  # (updates, state, params) -> (updates, state)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """An `update` that treats each element alone, once it knows the norm of its whole input.

    So leaves whose names end alike may be joined for it, and it may be given some of them at a time.
    """

    update: Callable[[Any, Any, Any, Tensor | None], tuple[Any, Any]]
    needs_norm: bool = False

    def __call__(self, updates: Any, state: Any, params: Any = None, norm: Tensor | None = None) -> tuple[Any, Any]:
        return self.update(updates, state, params, norm)


def is_elementwise(optimizer: GradientTransformation) -> bool:
    """True of this module's optimizers, and of their chains unless clipping comes after another piece."""
    return isinstance(optimizer.update, Elementwise)


def update(
    optimizer: GradientTransformation, grads: Any, state: Any, params: Any, norm: Tensor | None
) -> tuple[Any, Any]:
    """`optimizer.update`, with the whole gradient's norm for one that can use it."""
    if is_elementwise(optimizer):
        return optimizer.update(grads, state, params, norm)
    return optimizer.update(grads, state, params)


# The names of these fields are stored in checkpoints.
class AdamState(NamedTuple):
    steps: Tensor
    mu: Any
    nu: Any


class RateState(NamedTuple):
    steps: Tensor
    rate: Tensor  # the one last used


@remembered
def chain(*pieces: GradientTransformation) -> GradientTransformation:
    """Apply the pieces in turn."""

    def apply(updates: Any, states: tuple[Any, ...], params: Any = None, norm: Tensor | None = None) -> tuple[Any, Any]:
        new_states = []
        for piece, state in zip(pieces, states, strict=True):
            updates, state = update(piece, updates, state, params, norm)
            new_states.append(state)
            norm = None  # which was that of this piece's input
        return updates, tuple(new_states)

    def init(params: Any) -> tuple[Any, ...]:
        return tuple(piece.init(params) for piece in pieces)

    needs_norm = [piece.update.needs_norm for piece in pieces if isinstance(piece.update, Elementwise)]
    if len(needs_norm) < len(pieces) or any(needs_norm[1:]):
        return GradientTransformation(init, apply)
    return GradientTransformation(init, Elementwise(apply, any(needs_norm)))


@remembered
def adamw(
    learning_rate: float | Schedule, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, *, weight_decay: float = 0.0
) -> GradientTransformation:
    """Adam with decoupled weight decay, as in `torch.optim.AdamW`."""
    if not callable(learning_rate) and (warning := implausible_rate(learning_rate)):
        warn(warning)
    return chain(scale_by_adam(b1, b2, eps), add_decayed_weights(weight_decay), scale_by_learning_rate(learning_rate))


def from_torch(kind: Callable[..., Any], /, **settings: Any) -> GradientTransformation:
    """A `torch.optim` class as a pure transformation, whose state is checkpointed and sharded like any other.

        from_torch(torch.optim.Muon, lr=0.02)

    `lr` may be a schedule. Unlike the others here, it waits for the device in each step.
    """
    wrapped = Wrapped(kind, settings)

    def update(grads: Any, state: TorchState, params: Any = None) -> tuple[Any, TorchState]:
        return wrapped.update(grads, state, params)

    provenance.remember(update, provenance.Call("from_torch", {"kind": kind, **dict(sorted(settings.items()))}))
    return GradientTransformation(wrapped.init, update)


def implausible_rate(rate: float) -> str | None:
    """Adam moves each weight by about the rate in a step, whatever the gradient's size."""
    if not 0.1 < rate < math.inf:
        return None
    mantissa, exponent = f"{rate:e}".split("e")
    guess = f"Did you mean {float(mantissa):g}e-{int(exponent)}?" if 2 <= int(exponent) <= 7 else "Lower it."
    return f"`learning_rate` is {rate:g}, which is far above the usual 1e-5 to 1e-3 and will ruin the adapter. {guess}"


@remembered
def clip_by_global_norm(max_norm: float) -> GradientTransformation:
    """Shrink the updates, all by one factor, to a norm of at most `max_norm`."""
    if not max_norm > 0:
        raise UserError(f"max_norm is {max_norm}. Pass a positive number.")

    def clip(updates: Any, state: Any, params: Any, norm: Tensor | None) -> tuple[Any, Any]:
        norm = global_norm(updates) if norm is None else norm
        return _scale(updates, (max_norm / norm).clamp(max=1)), state

    return GradientTransformation(lambda _: (), Elementwise(clip, needs_norm=True))


@remembered
def scale_by_adam(b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> GradientTransformation:
    """m / (sqrt(v) + eps), from bias-corrected running means of the updates and of their squares."""

    def init(params: Any) -> AdamState:
        return AdamState(_zero(params), tree.map(torch.zeros_like, params), tree.map(torch.zeros_like, params))

    def adam(updates: Any, state: AdamState, *_: Any) -> tuple[Any, AdamState]:
        (g, mu, nu), rebuild = _lists(updates, state.mu, state.nu)
        steps = state.steps + 1
        mu = compat.foreach_lerp(mu, g, 1 - b1)
        nu = compat.foreach_mul(nu, b2)
        compat.foreach_addcmul_(nu, g, g, 1 - b2)
        divisor = compat.foreach_sqrt(nu)
        compat.foreach_div_(divisor, _bias_correction(b2, steps).sqrt())
        compat.foreach_add_(divisor, eps)
        compat.foreach_mul_(divisor, _bias_correction(b1, steps))
        return rebuild(compat.foreach_div(mu, divisor)), AdamState(steps, rebuild(mu), rebuild(nu))

    return GradientTransformation(init, Elementwise(adam))


@remembered
def add_decayed_weights(weight_decay: float) -> GradientTransformation:
    """Add `weight_decay` times the parameters."""

    def decay(updates: Any, params: Any) -> Any:
        if not weight_decay:
            return updates
        if params is None:
            raise UserError("Weight decay needs the parameters. Call update(grads, state, params).")
        (u, p), rebuild = _lists(updates, params)
        return rebuild(compat.foreach_add(u, p, alpha=weight_decay))

    return _stateless(decay)


@remembered
def scale_by_learning_rate(learning_rate: float | Schedule) -> GradientTransformation:
    """Multiply by minus the rate. Alone, this is plain gradient descent."""
    if not callable(learning_rate) and not 0 <= learning_rate < math.inf:
        raise UserError(f"The learning rate is {learning_rate}. Pass a positive number, such as 3e-4.")
    schedule = learning_rate if callable(learning_rate) else constant_schedule(learning_rate)

    def descend(updates: Any, state: RateState, *_: Any) -> tuple[Any, RateState]:
        rate = torch.zeros_like(state.rate) + schedule(state.steps)
        return _scale(updates, -rate), RateState(state.steps + 1, rate)

    return GradientTransformation(lambda params: RateState(_zero(params), _zero(params).float()), Elementwise(descend))


@remembered
def lora_plus(ratio: float) -> GradientTransformation:
    """LoRA+: every B learns `ratio` times as fast as the rest. Chain it after `adamw`."""

    def boost(updates: Any, _: Any) -> Any:
        (u,), rebuild = _lists(updates)
        factors = [ratio if name.endswith("lora_B") else 1.0 for name in tree.named(updates)]
        return rebuild(compat.foreach_mul(u, factors))

    return _stateless(boost)


def apply_updates(params: Any, updates: Any) -> Any:
    (p, u), rebuild = _lists(params, updates)
    return rebuild(compat.foreach_add(p, u))


def global_norm(updates: Any) -> Tensor:
    """The norm of all leaves as one vector."""
    return dtensors.sum_of_squares(tree.leaves(updates)).sqrt()


def last_rate(state: Any) -> Tensor | None:
    """The rate of the last update, if the optimizer whose state this is has one of ours."""
    if isinstance(state, RateState | TorchState):
        return state.rate
    rates = map(last_rate, reversed(state)) if isinstance(state, tuple | list) else ()
    return next((rate for rate in rates if rate is not None), None)


def _scale(updates: Any, factor: Tensor) -> Any:
    (u,), rebuild = _lists(updates)
    return rebuild(compat.foreach_mul(u, factor))


def _stateless(f: Callable[[Any, Any], Any]) -> GradientTransformation:
    return GradientTransformation(
        lambda _: (), Elementwise(lambda updates, state, params, _: (f(updates, params), state))
    )


def _bias_correction(decay: float, steps: Tensor) -> Tensor:
    """`1 - decay ** steps`, which computed like that would lose half of float32's digits."""
    return -(steps.float() * (math.log(decay) if decay else -math.inf)).expm1()


def _zero(params: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device=tree.leaves(params)[0].device)


def _lists(*trees: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """Each tree as a list of this rank's tensors, and the way back from such a list to a tree."""
    columns, spec = tree.flatten_together(*trees)
    return (
        [[dtensors.local(x) for x in column] for column in columns],
        lambda values: spec.unflatten(map(dtensors.from_local, values, columns[0])),
    )
