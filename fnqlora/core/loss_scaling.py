"""Keeping gradients inside float16's range, with no state.

A backward pass is linear in the gradient that enters it. So that gradient is multiplied by the power of two
that brings its largest token to about `model.loss_scale`, and the adapter's gradient, in float32, is divided
by it again. A loss of any size, a sum or a mean, then underflows as little as any other. What still overflows
inside the model, `train_step` does again with a lower `loss_scale`.

SmolLM2-135M's gradients are equally exact for any scale from 2^-6 to 2^10, and the default is in the middle.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnqlora.core.flat import Joined
from fnqlora.models.model import Model


def enclose(model: Model, adapter: Joined) -> tuple[Joined, Callable[[Tensor], Tensor]]:
    """The two ends of a pass: the tensors to compute with, and the function for its result."""
    if model.dtype != torch.float16:
        return adapter, lambda result: result
    if not adapter:
        return adapter, Tensor.float
    link, *enclosed = _Unscale.apply(*adapter.values())
    return dict(zip(adapter, enclosed, strict=True)), lambda result: _Scale.apply(result, link, model.loss_scale)


class _Scale(torch.autograd.Function):
    """The factor that backward chooses reaches `_Unscale` as the gradient of `link`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, link: Tensor, size: float) -> Tensor:
        return result.to(torch.float32, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.size = inputs[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        sizes = grad.abs() if grad.ndim == 1 else grad.norm(dim=1)
        largest = sizes.amax() if len(sizes) else grad.new_ones(())
        factor = (ctx.size / largest.detach()).log2().round().clamp(-100, 100).exp2()
        return grad * factor, factor, None


class _Unscale(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*adapter: Tensor) -> tuple[Tensor, ...]:
        return adapter[0].new_zeros(()), *(x.view_as(x) for x in adapter)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *grads: Tensor) -> Any:
        return tuple(grad / factor for grad in grads)
