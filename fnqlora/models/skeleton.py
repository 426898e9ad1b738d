"""transformers' own module, without weights, and with a seam wherever weights are handed in."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fnqlora import compat
from fnqlora.models import attend, delta_net, experts, families, fused, stock
from fnqlora.models.experts import ExpertLinear
from fnqlora.models.layers import Adaptable, Embedding, Linear, Lock, RopeByExample, Seam, SlicedMLP, StandIn
from fnqlora.models.spare import Spare
from fnqlora.models.vision.tower import Tower


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A module that is called with its own weights: a block, an embedding, the head or another linear."""

    name: str
    seam: Seam
    paths: dict[str, str]  # the name of a leaf or an adaptable module -> its path inside the seam
    leaves: dict[str, str]  # the name of a weight -> the base leaf that holds it; a tied head's differs
    adaptable: dict[str, Adaptable]
    recurrent: bool = False  # whether it has a `GatedDeltaNet` of ours


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    config: Any
    backbone: nn.Module  # tokens to final hidden states
    backbone_name: str
    blocks: tuple[Site, ...]
    outer: tuple[Site, ...]  # the embeddings and linear layers around the blocks
    head: Site
    embedding: str  # the name of the outer site that looks tokens up
    loose: dict[str, str]  # leaves of no site, such as the final norm's -> their paths inside the backbone
    shapes: dict[str, Tensor]  # every leaf of the base, dense, on the meta device
    attention: str  # the name of its implementation
    rope_by_example: bool
    position_limit: int | None  # the most tokens in an example, if more would fail
    logit_scale: float
    logit_softcap: float
    lock: Lock
    dtype: torch.dtype
    device: torch.device
    spare: Spare = dataclasses.field(default_factory=Spare)  # what the last generation left for the next

    @property
    def packed(self) -> bool:
        """If not, each example has a padded row of its own, under transformers' attention."""
        return self.attention == attend.NAME

    @functools.cached_property
    def selects_keys(self) -> bool:
        """Packed, but with transformers' indexer, which knows neither shared prefixes nor our cache."""
        return self.packed and families.selects_keys(self.config)

    @property
    def sites(self) -> tuple[Site, ...]:
        return (*self.outer, *self.blocks, self.head)

    @functools.cached_property
    def adaptable(self) -> dict[str, Adaptable]:
        return {name: module for site in self.sites for name, module in site.adaptable.items()}

    @functools.cached_property
    def stand_ins(self) -> dict[str, list[StandIn]]:
        """By site. Those of no site, such as the final norm, are under the backbone's name."""
        by_site = {site.name: [m for m in site.seam.modules() if isinstance(m, StandIn)] for site in self.sites}
        placed = {module for modules in by_site.values() for module in modules}
        loose = [m for m in self.backbone.modules() if isinstance(m, StandIn) and m not in placed]
        return by_site | {self.backbone_name: loose}

    @functools.cached_property
    def block_linears(self) -> list[str]:
        return [n for site in self.blocks for n, m in site.adaptable.items() if isinstance(m, Linear)]

    @functools.cached_property
    def experts(self) -> dict[str, ExpertLinear]:
        return {name: module for name, module in self.adaptable.items() if isinstance(module, ExpertLinear)}

    @property
    def has_foreign_experts(self) -> bool:
        """Whether it is a mixture whose experts are neither stacks of ours nor linear layers."""
        if self.experts or not families.is_mixture(self.config):
            return False
        unadapted = (
            leaf
            for site in self.blocks
            for leaf in site.leaves.values()
            if leaf.removesuffix(".weight") not in site.adaptable
        )
        return any(self.shapes[leaf].ndim > 1 and families.names_experts(leaf) for leaf in unadapted)

    @functools.cached_property
    def recurrent(self) -> bool:
        return any(site.recurrent for site in self.blocks)

    def stock_leaf(self, leaf: str) -> str:
        """A leaf's name in transformers' model, where a stack of experts is a parameter and no module."""
        return module if (module := leaf.removesuffix(".weight")) in self.experts else leaf

    def from_stock(self, leaf: str, tensor: Tensor) -> Tensor:
        """A dense leaf from transformers' tensor."""
        module = self.adaptable.get(leaf.removesuffix(".weight"))
        return tensor if module is None else module.from_stock(tensor)

    def to_stock(self, leaf: str, tensor: Tensor) -> Tensor:
        module = self.adaptable.get(leaf.removesuffix(".weight"))
        return tensor if module is None else module.to_stock(tensor)

    @functools.cached_property
    def stock_names(self) -> stock.Names:
        return stock.names(self.config)

    @functools.cached_property
    def tower(self) -> Tower:
        """Of a checkpoint that has one. It is built only for images, or for an adapter that reaches it."""
        with torch.inference_mode(False), compat.without_transforms():
            return Tower(self.config, self.dtype, self.device)

    @property
    def tower_linears(self) -> Mapping[str, Adaptable]:
        return self.tower.adaptable if stock.has_a_tower(self.config) else {}

    def stock_module(self, module: str) -> str:
        """A module's name in the class that the checkpoint was saved from."""
        if module not in self.adaptable and module in self.tower_linears:
            return module
        if module == self.head.name:
            return self.stock_names.head
        return self.stock_names.backbone + module.removeprefix(self.backbone_name)

    @property
    def tables(self) -> tuple[str, str]:
        """The embedding and the head."""
        return self.embedding, self.head.name

    def table_leaf(self, table: str) -> str:
        """The base's leaf that holds a table's weight."""
        return self.head.leaves.get(f"{table}.weight", f"{table}.weight")

    @property
    def head_shape(self) -> torch.Size:
        """The base's vocabulary and the width."""
        return self.shapes[self.table_leaf(self.head.name)].shape

    @property
    def tied(self) -> str | None:
        """The embedding whose weight the head shares, if any."""
        owner = self.table_leaf(self.head.name).removesuffix(".weight")
        return None if owner == self.head.name else owner


def build(config: Any, attention: str, dtype: torch.dtype, device: torch.device, fuse: bool = True) -> Skeleton:
    """Without `fuse`, each linear layer is called as a module, with all its tokens at once."""
    model = stock.build(config, attention, dtype, experts.NAME)
    family, lock = families.of(config) if fuse else None, Lock()
    names = {module: name for name, module in model.named_modules()}
    backbone, head = stock.backbone_of(model), model.get_output_embeddings()
    embedding = names.get(model.get_input_embeddings(), "")
    stacks = [m for m in backbone.children() if isinstance(m, nn.ModuleList) and len(m)]
    if not stacks or not isinstance(head, nn.Linear) or backbone is model:
        raise stock.refusal(config, "it is not an embedding, a stack of blocks and a linear head")

    position_limit = families.position_limit(config, backbone)
    owners, shapes = _leaves({names[backbone]: backbone, names[head]: head})
    for name, buffer in backbone.named_buffers(remove_duplicate=False):
        parent, _, attribute = name.rpartition(".")
        setattr(backbone.get_submodule(parent), attribute, buffer.to(device))

    def site(module: nn.Module) -> Site:
        name = names[module]
        inside = {names[m]: m for m in module.modules()}
        in_place = experts.stand_ins(module, name)
        in_place |= {n: experts.Router(m) for n, m in inside.items() if families.is_read_directly(n)}
        swapped = {n: swap for n, m in inside.items() if n not in in_place and (swap := _stand_in(m)) is not None}
        for n, swap in swapped.items():
            model.set_submodule(n, swap)
        adaptable = swapped | in_place
        for n, layer in adaptable.items():
            if isinstance(layer, Linear) and f"{n}.weight" in shapes:
                shapes[f"{n}.weight"] = layer.from_stock(shapes[f"{n}.weight"])
        leaves = {leaf: owner for leaf, owner in owners.items() if leaf.startswith(f"{name}.")}
        paths = {n: n[len(name) + 1 :] for n in (*leaves, *adaptable)}
        recurrent = attention == attend.NAME and delta_net.swap_in(module, fuse)
        plain_mlp = fuse and families.is_tokenwise_mlp(getattr(module, "mlp", None))
        if family:
            fused.swap_in(module, family, packed=attention == attend.NAME)
        if attention == attend.NAME and plain_mlp:
            module.mlp = SlicedMLP(module.mlp, lock)  # type: ignore[arg-type]
            paths = {n: f"mlp.inner.{p[4:]}" if p.startswith("mlp.") else p for n, p in paths.items()}
        seam = Seam(swapped.get(name, module))
        model.set_submodule(name, seam)
        return Site(name, seam, paths, leaves, adaptable, recurrent)

    stack = max(stacks, key=lambda m: sum(p.numel() for p in m.parameters()))
    in_blocks = set(stack.modules())
    around = [m for m in backbone.modules() if m not in in_blocks and _stand_in(m) is not None]
    blocks, outer, head_site = tuple(map(site, list(stack))), tuple(map(site, around)), site(head)
    if family:
        fused.swap_in(backbone, family, packed=False)  # the final norm
    sites = (*blocks, *outer, head_site)
    placed = {leaf for s in sites for leaf in s.leaves}
    shapes |= {leaf: x.to(dtype) for leaf, x in shapes.items() if families.takes_the_models_dtype(leaf)}
    shapes |= {leaf: shapes[leaf].float() for leaf in _in_float32(model, sites, shapes)}
    varying = [m for m in backbone.children() if families.rope_follows_length(m)]
    for rope in varying:
        model.set_submodule(names[rope], RopeByExample(rope, families.rope_switch(config) if family else None))
    if varying and attention != attend.NAME:
        raise stock.refusal(config, "its RoPE depends on the length, and its examples cannot be packed")

    return Skeleton(
        config=config,
        backbone=backbone,
        backbone_name=names[backbone],
        blocks=blocks,
        outer=outer,
        head=head_site,
        embedding=embedding,
        loose={leaf: leaf[len(names[backbone]) + 1 :] for leaf in shapes if leaf not in placed},
        shapes=shapes,
        attention=attention,
        rope_by_example=bool(varying),
        position_limit=position_limit,
        logit_scale=families.logit_scale(config),
        logit_softcap=families.logit_softcap(config),
        lock=lock,
        dtype=dtype,
        device=device,
    )


def _leaves(modules: dict[str, nn.Module]) -> tuple[dict[str, str], dict[str, Tensor]]:
    """For each weight of the named modules, the leaf that holds it. Then each leaf, on the meta device."""
    weights: dict[str, Tensor] = {}
    for name, module in modules.items():
        stacks = {path for path, m in module.named_modules(prefix=name) if families.is_experts(m)}
        for path, x in module.state_dict(prefix=f"{name}.", keep_vars=True).items():
            weights[f"{path}.weight" if x.ndim == 3 and path.rpartition(".")[0] in stacks else path] = x
    first = {id(tensor): name for name, tensor in reversed(weights.items())}
    owners = {name: first[id(tensor)] for name, tensor in weights.items()}
    return owners, {name: weights[name].detach().to("meta") for name in dict.fromkeys(owners.values())}


def _in_float32(model: Any, sites: tuple[Site, ...], shapes: dict[str, Tensor]) -> list[str]:
    """The leaves that transformers keeps so in any dtype, such as some routers', but for those of our own layers."""
    ours = {name for site in sites for name, module in site.adaptable.items() if not isinstance(module, experts.Router)}
    others = (leaf for leaf, x in shapes.items() if x.is_floating_point() and leaf.rpartition(".")[0] not in ours)
    patterns = compat.kept_in_float32(model)
    return [leaf for leaf in others if any(re.search(pattern, leaf) for pattern in patterns)]


def _stand_in(module: Any) -> Adaptable | None:
    if families.is_embedding(module):
        return Embedding(module)
    if families.is_transposed_linear(module):
        return Linear(module.nx, module.nf, transposed=True)
    return Linear(module.in_features, module.out_features, transposed=False) if families.is_linear(module) else None
