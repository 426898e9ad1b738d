"""Stand-ins for the norms, MLPs and attention of the tested families, which do the same in fewer passes.

They keep the names of the modules' children and weights, so a leaf's path does not change.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fnqlora.models import attend, layers
from fnqlora.models.cache import Cache
from fnqlora.models.families import Family, activation_name, is_rms_norm
from fnqlora.ops import rowwise
from fnqlora.ops.packing import Layout


def swap_in(parent: nn.Module, family: Family, packed: bool) -> None:
    """Replace what has a stand-in below `parent`, whose linear layers are ours already."""
    for name, module in parent.named_children():
        if is_rms_norm(module):
            setattr(parent, name, Norm(module, family.norm_offset))
        elif name in ("mlp", "shared_expert", "shared_experts") and activation_name(module):
            setattr(parent, name, GatedMLP(module))
        elif name == "mlp":  # a mixture, which may have a dense MLP beside its experts
            swap_in(module, family, packed)
        elif name == "self_attn":
            swap_in(module, family, packed)
            if packed and family.plain_attention:
                setattr(parent, name, Attention(module, family))


class Norm(layers.StandIn):
    def __init__(self, stock: Any, offset: float) -> None:
        super().__init__()
        self.weight, self.offset = stock.weight, offset
        self.eps = stock.eps if hasattr(stock, "eps") else stock.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return rowwise.rms_norm(self.settings.backend, x, self.weight, self.eps, self.offset)


class GatedMLP(layers.StandIn):
    """down(activation(gate(x)) * up(x))"""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.activation = str(activation_name(stock))
        self.inputs = _adopt(self, stock, "gate_proj", "up_proj", "gate_up_proj")
        self.down_proj = stock.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gated = rowwise.gate(self.settings.backend, layers.project(x.flatten(0, -2), self.inputs), self.activation)
        return layers.project(gated, [self.down_proj]).view(*x.shape)


class Attention(layers.StandIn):
    """Over one packed row. The seam adds the `packed_` arguments."""

    def __init__(self, stock: Any, family: Family) -> None:
        super().__init__()
        config = stock.config
        self.inputs = _adopt(self, stock, "q_proj", "k_proj", "v_proj", "qkv_proj")
        self.norms = _adopt(self, stock, "q_norm", "k_norm")
        self.o_proj = stock.o_proj
        self.heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        self.num_key_value_groups = config.num_attention_heads // config.num_key_value_heads
        self.head_dim, self.scale = stock.head_dim, float(stock.scaling)
        self.sliding_window = getattr(config if family.window_in_config else stock, "sliding_window", None) or 0
        self.softcap = float(getattr(stock, "attn_logit_softcapping", None) or 0)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        packed_layout: Layout,
        packed_cache: Cache | None = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        qkv = layers.project(hidden_states.flatten(0, 1), self.inputs).view(-1, sum(self.heads), self.head_dim)
        if self.norms:
            q, k, v = qkv.split_with_sizes(self.heads, 1)
            qkv = torch.cat([self.norms[0](q), self.norms[1](k), v], 1)
        backend, (cos, sin) = self.settings.backend, position_embeddings
        q, k, v = rowwise.rope(backend, qkv, cos[0], sin[0], sum(self.heads[:2])).split_with_sizes(self.heads, 1)
        settings = self.scale, self.sliding_window, self.softcap
        mixed = attend.over(packed_cache, self)(backend, q, k, v, packed_layout, *settings)
        return layers.project(mixed.flatten(1), [self.o_proj]).view(*hidden_states.shape), None


def _adopt(module: nn.Module, stock: nn.Module, *names: str) -> list[Any]:
    """Make those of `names` that `stock` has children of `module`."""
    children = {name: getattr(stock, name) for name in names if hasattr(stock, name)}
    for name, child in children.items():
        module.add_module(name, child)
    return list(children.values())
