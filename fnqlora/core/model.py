"""The static description of a model, and the shapes of its two trees."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import tree
from fnqlora.core.layers import Embedding
from fnqlora.core.lora_config import ALL_LINEAR, LoraConfig
from fnqlora.core.placed import Base, as_base
from fnqlora.core.skeleton import Skeleton
from fnqlora.errors import UserError
from fnqlora.ops import dtensors, formats


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """An architecture, an adapter's settings and how to run them. It holds no weights."""

    name: str  # the hub id or folder of the base
    skeleton: Skeleton
    lora: LoraConfig
    quantize: str
    device: torch.device
    dtype: torch.dtype
    remat: int = 0  # how many blocks, from the first, are recomputed in backward
    compile: bool = False
    offload: tuple[str, ...] = ()
    loss_scale: float = 4.0  # for float16: see loss_scaling

    def __post_init__(self) -> None:
        _ = self.targets

    @property
    def config(self) -> Any:
        """transformers' config of the text model."""
        return self.skeleton.config.get_text_config()

    @functools.cached_property
    def targets(self) -> tuple[str, ...]:
        """The full names of the adapted modules."""
        known = list(self.skeleton.adaptable)
        chosen: set[str] = set()
        for target in self.lora.targets:
            matches = self.skeleton.block_linears if target == ALL_LINEAR else matching(target, known)
            if not matches:
                short = dict.fromkeys(name.rpartition(".")[2] for name in known)
                raise UserError(
                    f"--lora.targets names {target!r}, which is no module of {self.name}. "
                    f"Choose from: {', '.join([ALL_LINEAR, *short])}."
                )
            chosen.update(matches)
        return tuple(name for name in known if name in chosen)

    @functools.cached_property
    def base_shapes(self) -> dict[str, Tensor]:
        """The base's leaves on the meta device."""
        shapes, format = self.skeleton.shapes, formats.FORMATS[self.quantize]
        linears = (f"{name}.weight" for name in self.skeleton.block_linears)
        return shapes | {name: format.abstract(shapes[name]) for name in linears}

    @functools.cached_property
    def lora_shapes(self) -> dict[str, Tensor]:
        """The adapter's leaves on the meta device."""
        shapes: dict[str, tuple[int, ...]] = {}
        modules = self.skeleton.adaptable
        for name in self.targets:
            shapes[f"{name}.lora_A"] = self.lora.rank, modules[name].in_features
            shapes[f"{name}.lora_B"] = modules[name].out_features, self.lora.rank
            if self.lora.dora:
                shapes[f"{name}.lora_magnitude"] = (modules[name].out_features,)
        return {name: torch.empty(shape, dtype=torch.float32, device="meta") for name, shape in shapes.items()}

    @functools.cached_property
    def host_leaves(self) -> frozenset[str]:
        """The embedding tables that stay on the host."""
        if "embedding" not in self.offload:
            return frozenset()
        tables = (s.name for s in self.skeleton.outer if isinstance(s.seam.inner, Embedding))
        return frozenset(f"{name}.weight" for name in tables if name != self.skeleton.tied)

    @property
    def can_share_prefixes(self) -> bool:
        """Whether a token's activations depend on nothing but the tokens up to it, dropout aside."""
        return self.skeleton.packed and not self.skeleton.rope_by_example

    @property
    def unties(self) -> bool:
        """Whether the adapter makes a tied head and embedding differ."""
        tied = self.skeleton.tied
        return tied is not None and not {tied, self.skeleton.head.name}.isdisjoint(self.targets)

    def __repr__(self) -> str:
        def size(shapes: dict[str, Tensor]) -> str:
            count = sum(x.numel() for x in shapes.values())
            return f"{count:,} parameters, {tree.format_bytes(tree.nbytes(shapes))}"

        return (
            f"Model {self.name}: {self.config.model_type}, {len(self.skeleton.blocks)} blocks, "
            f"{str(self.dtype).removeprefix('torch.')} on {self.device}\n"
            f"  base     {size(self.base_shapes)}, {'not quantised' if self.quantize == 'none' else self.quantize}\n"
            f"  adapter  {size(self.lora_shapes)}, float32, rank {self.lora.rank} "
            f"{'DoRA' if self.lora.dora else 'LoRA'} on {len(self.targets)} modules"
        )


def with_lora(model: Model, config: LoraConfig) -> Model:
    """The same model with other adapter settings. It runs over the same base."""
    return dataclasses.replace(model, lora=config)


def matching(target: str, names: list[str] | tuple[str, ...]) -> list[str]:
    """The names that end in `target`, at a dot: PEFT's rule."""
    return [name for name in names if f".{name}".endswith(f".{target}")]


def checked_base(model: Model, base: TensorDict | Base) -> Base:
    result = as_base(base)
    linears = set(model.skeleton.block_linears)
    with compat.without_subclass_hooks():  # or each look at an NF4 leaf's shape is a call into torchao
        check_leaves("base", result.leaves, model.skeleton.shapes)
        for name, leaf in result.leaves.items():
            if leaf.requires_grad:
                raise UserError(f"The base leaf {name} requires grad, but the base is frozen. Detach it.")
            if formats.is_quantized(leaf) and name.removesuffix(".weight") not in linears:
                raise UserError(
                    f"The base leaf {name} is {formats.of(leaf).NAME.upper()}. Only the blocks' linear weights can be."
                )
    return result


def checked_lora(model: Model, lora: TensorDict | None) -> dict[str, Tensor]:
    """The adapter's leaves by name, gathered if they are sharded."""
    if lora is None:
        return {}
    leaves = tree.named(lora)
    check_leaves("adapter", leaves, model.lora_shapes)
    devices = {x.device for x in leaves.values()} - {model.device}
    if devices and (stray := [name for name, x in leaves.items() if x.device.type != model.device.type]):
        raise UserError(f"The adapter leaf {stray[0]} is not on {model.device}. Move the tree with .to(model.device).")
    sharded = [x for x in leaves.values() if isinstance(x, dtensors.DTensor)]
    if any(x.requires_grad for x in sharded):
        raise UserError("A sharded adapter cannot require grad. Differentiate with fq.value_and_grad.")
    return dict(zip(leaves, dtensors.gather(list(leaves.values())), strict=True)) if sharded else leaves


def check_leaves(what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    cure = "Pass the tree that was made for this model."
    if missing := expected.keys() - found.keys():
        raise UserError(f"The {what} lacks the leaf {min(missing)} ({len(missing)} missing in all). {cure}")
    if len(found) > len(expected):
        extra = found.keys() - expected.keys()
        raise UserError(f"The {what} has an unexpected leaf {min(extra)} ({len(extra)} in all). {cure}")
    for name, want in expected.items():
        leaf = found[name]
        if not isinstance(leaf, Tensor):
            raise UserError(f"The {what} leaf {name} is a {type(leaf).__name__}, not a tensor. {cure}")
        if leaf.shape != want.shape or (leaf.dtype != want.dtype and not formats.is_quantized(leaf)):
            raise UserError(
                f"The {what} leaf {name} is {tuple(leaf.shape)} {leaf.dtype}, "
                f"where {tuple(want.shape)} {want.dtype} is expected. {cure}"
            )
