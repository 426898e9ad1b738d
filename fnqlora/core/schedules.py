"""Learning-rate schedules: functions from the number of updates so far to a rate, with optax's arguments."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fnqlora.core.provenance import remembered

Schedule = Callable[[Tensor], Tensor | float]


@remembered
def constant_schedule(value: float) -> Schedule:
    return warmup_constant_schedule(value, value, 0)


@remembered
def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> Schedule:
    """Rise linearly to `peak_value`, and stay there."""
    return warmup_linear_decay_schedule(init_value, peak_value, warmup_steps, warmup_steps, peak_value)


@remembered
def warmup_linear_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """Rise linearly, then fall linearly to `end_value`. `decay_steps` includes the warm-up."""
    return _schedule(init_value, peak_value, warmup_steps, decay_steps, end_value, lambda left: left)


@remembered
def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """Rise linearly, then fall along half a cosine to `end_value`. `decay_steps` includes the warm-up."""
    return _schedule(
        init_value, peak_value, warmup_steps, decay_steps, end_value, lambda left: (math.pi / 2 * left).sin().square()
    )


def _schedule(
    start: float, peak: float, warmup: int, total: int, end: float, shape: Callable[[Tensor], Tensor]
) -> Schedule:
    """`shape` takes the share of the decay that is left. Near 0 that keeps its digits in float32."""
    decay = max(1, total - warmup)

    def rate(count: Tensor) -> Tensor:
        count = torch.as_tensor(count)
        left = ((warmup + decay - count).float() / decay).clamp(0, 1)
        rising = start + (peak - start) * count.float() / max(1, warmup)
        return torch.where(count < warmup, rising, end + (peak - end) * shape(left))

    return rate
