"""Mixtures of experts: our backend for transformers' experts interface, and what it puts in the experts' place."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fnqlora import compat
from fnqlora.models import families
from fnqlora.models.layers import Adaptable, Linear
from fnqlora.ops import formats, grouped, routing, rowwise

NAME = "fnqlora"


class ExpertLinear(Linear):
    """One projection of every expert. Its weight is (experts * out, in), and each expert has an A and a B of its own.

    A stack's adapter is large, so it is scaled and cast here, and not for the whole pass.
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

    def forward(self, rows: Tensor, routes: routing.Routing) -> Tensor:  # type: ignore[override]
        (backend, lora), weight = self.settings, formats.from_named_parts(compat.buffers(self))
        if self.lora_A is None:
            return grouped.project(backend, rows, routes.bounds, weight, self.out_features)
        a, b = (self.lora_A * lora.scale).to(rows.dtype), self.lora_B.to(rows.dtype)
        dropped = None
        if self.seeds is not None:  # A token has one mask, whichever experts it goes to.
            dropped = rowwise.dropout(backend, rows, self.seeds[routes.tokens][None], lora.dropout)[0]
        return grouped.project(backend, rows, routes.bounds, weight, self.out_features, a, b, dropped)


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
    routes = routing.route(top_k_index, module.down_proj.experts)
    shares = routing.shares(top_k_weights, routes)

    def bias(name: str) -> Tensor:
        return getattr(module, f"{name}_bias").index_select(0, routes.experts)

    def project(name: str, rows: Tensor) -> Tensor:
        y = getattr(module, name)(rows, routes)
        return y + bias(name) if module.has_bias else y

    inner = _activate(module, project(up, routing.dispatch(hidden_states, routes)))
    shares = shares.to(inner.dtype)
    if getattr(module, "has_post_expert_norm", False):
        rows = compat.normalize_experts(module, project(down, inner), routes.experts) * shares
    else:  # With the shares applied first, backward has no use for the last projection's result.
        shared_bias = bias(down) * shares if module.has_bias else None
        rows = getattr(module, down)(inner * shares, routes)
        rows = rows if shared_bias is None else rows + shared_bias
    return routing.combine(rows, routes, hidden_states.shape[0]).to(hidden_states.dtype)


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _activate(module: Any, rows: Tensor) -> Tensor:
    if not module.has_gate:
        return module.act_fn(rows)
    if compat.has_plain_gate(module) and (activation := families.activation_name(module)):
        return rowwise.gate(module.down_proj.settings.backend, rows, activation)
    return compat.gate_experts(module, rows)


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
