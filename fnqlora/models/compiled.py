"""One compilation for all like blocks and all batch shapes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fnqlora import compat
from fnqlora.models.layers import Linear, Wrapper


class Compiled(Wrapper):
    """Runs a block compiled. It is called inside `functional_call`, so weights are inputs of the graph."""

    def forward(self, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not hidden.requires_grad:  # the first block would otherwise need a graph of its own
            hidden = hidden.detach().requires_grad_()
        _mark_varying(self.inner, hidden, args, kwargs)
        with compat.general_graphs():
            return _compiled()(self.inner, hidden, args, kwargs)


def _run(block: nn.Module, hidden: Tensor, args: Any, kwargs: Any) -> Any:
    return block(hidden, *args, **kwargs)


@functools.cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_run, fullgraph=True)


def _mark_varying(block: nn.Module, hidden: Tensor, args: Any, kwargs: Any) -> None:
    """Declare the axes that change from batch to batch, so that the first graph is already general."""
    mark = compat.mark_dynamic
    for x in compat.pytree_leaves((hidden, args, kwargs)):
        if isinstance(x, Tensor) and x.ndim >= 2 and x.shape[:2] == hidden.shape[:2]:
            mark(x, 1)
    for x in kwargs.get("packed_layout", ())[:3]:
        mark(x, x.ndim - 1)
    for module in block.modules():
        if isinstance(module, Linear) and module.seeds is not None:
            mark(module.seeds, 0)
