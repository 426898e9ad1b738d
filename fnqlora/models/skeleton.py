"""transformers' own module, without weights, and with a seam wherever weights are handed in."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from fnqlora.models import attend, families, fused, stock
from fnqlora.models.layers import Adaptable, Embedding, Linear, Lock, RopeByExample, Seam, SlicedMLP


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A module that is called with its own weights: a block, an embedding, the head or another linear."""

    name: str
    seam: Seam
    slots: dict[str, str]  # the name of a leaf or an adaptable module -> its path inside the seam
    leaves: dict[str, str]  # the name of a weight -> the base leaf that holds it; a tied head's differs
    adaptable: dict[str, Adaptable]


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    config: Any
    backbone: nn.Module  # tokens to final hidden states
    backbone_name: str
    blocks: tuple[Site, ...]
    outer: tuple[Site, ...]  # the embeddings and linear layers around the blocks
    head: Site
    loose: dict[str, str]  # leaves of no site, such as the final norm's -> their paths inside the backbone
    shapes: dict[str, Tensor]  # every leaf of the base, dense, on the meta device
    attention: str  # the name of its implementation
    rope_by_example: bool
    position_limit: int | None  # the most tokens in an example, if more would fail
    logit_scale: float
    logit_softcap: float
    lock: Lock

    @property
    def packed(self) -> bool:
        """If not, each example has a padded row of its own, under transformers' attention."""
        return self.attention == attend.NAME

    @property
    def sites(self) -> tuple[Site, ...]:
        return (*self.outer, *self.blocks, self.head)

    @functools.cached_property
    def adaptable(self) -> dict[str, Adaptable]:
        return {name: module for site in self.sites for name, module in site.adaptable.items()}

    @functools.cached_property
    def block_linears(self) -> list[str]:
        return [n for site in self.blocks for n, m in site.adaptable.items() if isinstance(m, Linear)]

    @functools.cached_property
    def transposed(self) -> set[str]:
        """The leaves that checkpoints store as (in, out)."""
        return {f"{name}.weight" for name, m in self.adaptable.items() if isinstance(m, Linear) and m.transposed}

    @functools.cached_property
    def stock_names(self) -> stock.Names:
        return stock.names(self.config)

    @property
    def head_shape(self) -> torch.Size:
        """The vocabulary and the width."""
        return self.shapes[self.head.leaves[f"{self.head.name}.weight"]].shape

    @property
    def tied(self) -> str | None:
        """The embedding whose weight the head shares, if any."""
        owner = self.head.leaves[f"{self.head.name}.weight"].removesuffix(".weight")
        return None if owner == self.head.name else owner


def build(config: Any, attention: str, dtype: torch.dtype, device: torch.device) -> Skeleton:
    model = stock.build(config, attention, dtype)
    family, lock = families.of(config), Lock()
    names = {module: name for name, module in model.named_modules()}
    backbone, head = stock.backbone_of(model), model.get_output_embeddings()
    stacks = [m for m in backbone.children() if isinstance(m, nn.ModuleList) and len(m)]
    if not stacks or not isinstance(head, nn.Linear) or backbone is model:
        raise stock.refusal(config, "it is not an embedding, a stack of blocks and a linear head")

    position_limit = families.position_limit(config, backbone)
    weights = backbone.state_dict(prefix=f"{names[backbone]}.", keep_vars=True)
    weights |= head.state_dict(prefix=f"{names[head]}.", keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(weights.items())}
    owners = {name: first[id(tensor)] for name, tensor in weights.items()}
    shapes = {name: weights[name].detach().to("meta") for name in dict.fromkeys(owners.values())}
    for name, buffer in backbone.named_buffers(remove_duplicate=False):
        parent, _, attribute = name.rpartition(".")
        setattr(backbone.get_submodule(parent), attribute, buffer.to(device))

    def site(module: nn.Module) -> Site:
        name = names[module]
        inside = {names[m]: m for m in module.modules()}
        swapped = {n: swap for n, m in inside.items() if (swap := _stand_in(m)) is not None}
        for n, swap in swapped.items():
            model.set_submodule(n, swap)
            if isinstance(swap, Linear) and swap.transposed:
                shapes[f"{n}.weight"] = shapes[f"{n}.weight"].T
        leaves = {leaf: owner for leaf, owner in owners.items() if leaf.startswith(f"{name}.")}
        slots = {n: n[len(name) + 1 :] for n in (*leaves, *swapped)}
        plain_mlp = families.is_tokenwise_mlp(getattr(module, "mlp", None))
        if family:
            fused.swap_in(module, family, packed=attention == attend.NAME)
        if attention == attend.NAME and plain_mlp:
            module.mlp = SlicedMLP(module.mlp, lock)  # type: ignore[arg-type]
            slots = {n: f"mlp.inner.{p[4:]}" if p.startswith("mlp.") else p for n, p in slots.items()}
        seam = Seam(swapped.get(name, module))
        model.set_submodule(name, seam)
        return Site(name, seam, slots, leaves, swapped)

    stack = max(stacks, key=lambda m: sum(p.numel() for p in m.parameters()))
    in_blocks = set(stack.modules())
    around = [m for m in backbone.modules() if m not in in_blocks and _stand_in(m) is not None]
    blocks, outer, head_site = tuple(map(site, list(stack))), tuple(map(site, around)), site(head)
    if family:
        fused.swap_in(backbone, family, packed=False)  # the final norm
    placed = {leaf for s in (*blocks, *outer, head_site) for leaf in s.leaves}
    varying = [m for m in backbone.children() if families.rope_follows_length(m)]
    for rope in varying:
        model.set_submodule(names[rope], RopeByExample(rope))
    if varying and attention != attend.NAME:
        raise stock.refusal(config, "its RoPE depends on the length, and its examples cannot be packed")

    return Skeleton(
        config=config,
        backbone=backbone,
        backbone_name=names[backbone],
        blocks=blocks,
        outer=outer,
        head=head_site,
        loose={leaf: leaf[len(names[backbone]) + 1 :] for leaf in shapes if leaf not in placed},
        shapes=shapes,
        attention=attention,
        rope_by_example=bool(varying),
        position_limit=position_limit,
        logit_scale=families.logit_scale(config),
        logit_softcap=families.logit_softcap(config),
        lock=lock,
    )


def _stand_in(module: Any) -> Adaptable | None:
    if families.is_embedding(module):
        return Embedding(module)
    if families.is_transposed_linear(module):
        return Linear(module.nx, module.nf, transposed=True)
    return Linear(module.in_features, module.out_features, transposed=False) if families.is_linear(module) else None
