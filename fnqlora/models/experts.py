"""Mixtures of experts: our backend for transformers' experts interface, and what it puts in the experts' place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fnqlora import compat
from fnqlora.models import families
from fnqlora.models.layers import Adaptable, Linear
from fnqlora.ops import custom, formats, grouped, routing, rowwise

NAME = "fnqlora"


class ExpertLinear(Linear):
    """One projection of every expert. Its weight is (experts * out, in), and each expert has an A and a B of its own.

    A stack's adapter is large, so it is scaled and cast here, and not for the whole pass. A generation does that once.
    """

    def __init__(self, stack: Tensor, transposed: bool) -> None:
        self.experts, out_features, in_features = (stack.mT if transposed else stack).shape
        super().__init__(in_features, out_features, transposed)

    def adapter_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {name: (self.experts, *shape) for name, shape in super().adapter_shapes(rank).items()}

    def from_stock(self, weight: Tensor) -> Tensor:
        return super().from_stock(weight).flatten(0, 1)

    def to_stock(self, weight: Tensor) -> Tensor:
        return super().to_stock(weight.unflatten(0, (self.experts, -1)))

    def forward(self, rows: Tensor, routes: routing.Routing | routing.Unsorted) -> Tensor:  # type: ignore[override]
        (backend, lora), weight = self.settings, formats.from_named_parts(compat.buffers(self))
        dtype, prepared = rows.dtype, None if custom.traced(rows) else self.prepared
        if prepared is None:
            a, b = self._adapter(dtype)
        else:
            a, b = prepared.derived((dtype, self), lambda: self._adapter(dtype, padded=True))
        if isinstance(routes, routing.Unsorted):
            assert prepared is not None
            if (key := (dtype, self)) not in prepared.products:
                shape = self.experts, self.out_features, self.in_features
                prepared.products[key] = grouped.prepare(backend, weight, shape, dtype, a, b)
            return prepared.products[key](rows, routes.experts)

        dropped = None
        if a is not None and self.seeds is not None:  # A token has one mask, whichever experts it goes to.
            dropped = rowwise.dropout(backend, rows, self.seeds[routes.tokens][None], lora.dropout)[0]
        return grouped.project(backend, rows, routes.bounds, weight, self.out_features, a, b, dropped)

    def _adapter(self, dtype: torch.dtype, padded: bool = False) -> list[Tensor | None]:
        """A, with the scale, and B. If `padded`, their rank is a multiple of 8."""
        if self.lora_A is None:
            return [None, None]
        a, b = (self.lora_A * self.settings.lora.scale).to(dtype), self.lora_B.to(dtype)
        if padded and (missing := -a.shape[1] % 8):
            return [nn.functional.pad(a, (0, 0, 0, missing)), nn.functional.pad(b, (0, missing))]
        return [a, b]


class Router(Adaptable):
    """Describes a router, or another small layer, that stays transformers' own module with a dense weight.

    No keyword of `targets` selects it. Where an adapter names it, the seam adds B A to that small weight.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__(stock.weight.shape[1], stock.weight.shape[0])
        self.is_linear = type(stock) is nn.Linear


def stand_ins(block: nn.Module, prefix: str) -> dict[str, Adaptable]:
    """Put an `ExpertLinear` in the place of each stack of experts. Those and the routers, by name."""
    found: dict[str, Adaptable] = {}
    for name, module in list(block.named_modules(prefix=prefix)):
        if families.is_experts(module):
            for child in [n for n, _ in module.named_parameters(recurse=False) if n in _projections(module)]:
                found[f"{name}.{child}"] = ExpertLinear(getattr(module, child), bool(module.is_transposed))
                delattr(module, child)
                module.add_module(child, found[f"{name}.{child}"])
        found |= {f"{name}.{inner}": Router(router) for inner, router in families.routers(module).items()}
    return found


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """For each of (tokens, width), the weighted sum of its chosen experts' outputs."""
    up, down = _projections(module)
    routes = _routes(module.down_proj, hidden_states, top_k_index)
    shares = routes.shares(top_k_weights)

    def bias(name: str) -> Tensor:
        return getattr(module, f"{name}_bias").index_select(0, routes.experts)

    def project(name: str, rows: Tensor) -> Tensor:
        y = getattr(module, name)(rows, routes)
        return y + bias(name) if module.has_bias else y

    inner = _activate(module, project(up, routes.dispatch(hidden_states)))
    shares = shares.to(inner.dtype)
    if getattr(module, "has_post_expert_norm", False):
        rows = compat.normalize_experts(module, project(down, inner), routes.experts) * shares
    else:  # With the shares applied first, backward has no use for the last projection's result.
        shared_bias = bias(down) * shares if module.has_bias else None
        rows = getattr(module, down)(inner * shares, routes)
        rows = rows if shared_bias is None else rows + shared_bias
    return routes.combine(rows, hidden_states.shape[0]).to(hidden_states.dtype)


def _routes(stack: ExpertLinear, x: Tensor, chosen: Tensor) -> routing.Routing | routing.Unsorted:
    if stack.prepared is not None and stack.prepared.one_token_each and not custom.traced(x):
        return routing.Unsorted(chosen.long().contiguous().view(-1))
    return routing.route(chosen, stack.experts)


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _activate(module: Any, rows: Tensor) -> Tensor:
    if not module.has_gate:
        return module.act_fn(rows)
    if compat.has_plain_gate(module) and (activation := families.activation_name(module)):
        return rowwise.gate(module.down_proj.settings.backend, rows, activation)
    return compat.gate_experts(module, rows)


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
