"""What our operations share, so that autograd, `torch.func` and `torch.compile` all accept them.

Where nothing traces it, an operation calls its kernels directly. Otherwise it is a formula in torch's own
operations, or a `Function` around an opaque custom op. `torch.func.grad` refuses a custom op's own
`register_autograd`, and the compiler cannot save what it cannot see, such as a dequantised weight.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.errors import UserError


def traced(x: Tensor) -> bool:
    """Whether something has to see the operations on `x`: the compiler, a transform, a subclass or autocast."""
    if torch.compiler.is_compiling():
        return True
    return type(x) is not Tensor or compat.in_transform() or compat.in_autocast()


def apply(function: Any, *args: Any) -> Tensor:
    """`function.apply`, which costs more than a small kernel does, and is needed only for a gradient."""
    return function.apply(*args) if torch.is_grad_enabled() else function.forward(_Unkept(), *args)


class _Unkept:
    def save_for_backward(self, *tensors: Tensor) -> None:
        pass


Later = list[Callable[[], Any]] | None


def apply_then_fill(function: Any, *args: Any) -> Tensor:
    """`function.apply`, for a `forward` that allocates its output and hands the work of filling it to `fill`.

    A recomputed block stops when the last tensor that backward needs has been saved. If the work waits until after
    that, the block's last product is not done again.
    """
    if not compat.in_backward_pass():
        return function.apply(None, *args)
    later: list[Callable[[], Any]] = []
    out = function.apply(later, *args)
    with torch.no_grad():
        later.pop()()
    return out


def fill(later: Later, work: Callable[..., Any], *args: Any) -> None:
    work(*args) if later is None else later.append(functools.partial(work, *args))


def loop_over_batch(op: Callable[..., Any]) -> Callable[..., Any]:
    """The `vmap` rule that calls `op` once for each element."""

    def element(x: Any, dim: Any, i: int) -> Any:
        if isinstance(dim, list | tuple):
            return [element(*pair, i) for pair in zip(x, dim, strict=True)]
        return x if dim is None else x.select(dim, i)

    def rule(info: Any, dims: tuple[Any, ...], *args: Any) -> Any:
        results = [op(*element(args, dims, i)) for i in range(info.batch_size)]
        if isinstance(results[0], tuple):
            return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
        return torch.stack(results), 0

    return rule


def in_backward(op: Callable[..., Any], *args: Any) -> Any:
    """Call `op` from a backward pass, which `torch.func` runs with gradients enabled."""
    return _FirstOrder.apply(op, *args) if torch.is_grad_enabled() else op(*args)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the `backward` of a `Function` with one output as having no derivative of its own."""

    @functools.wraps(backward)
    def wrapped(ctx: Any, grad: Tensor) -> Any:
        if not (compat.in_autocast() or torch.is_grad_enabled()):
            return backward(ctx, grad)
        with compat.without_autocast():  # It was off in forward, and the kernels rely on the dtypes.
            return in_backward(backward, ctx, grad)

    return wrapped


def plain(x: Tensor) -> bool:
    """Whether its values lie at its address, as those of a subclass need not."""
    return type(x) is Tensor or type(x) is torch.nn.Parameter


class _FirstOrder(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: Callable[..., Any], *args: Any) -> Any:
        return op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise UserError(
            "Second derivatives through the model are not implemented. "
            "Use finite differences of fq.value_and_grad instead."
        )
