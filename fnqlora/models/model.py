"""The static description of a model, and the shapes of its two trees."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from fnqlora.console import format_bytes
from fnqlora.errors import UserError
from fnqlora.models.layers import Embedding
from fnqlora.models.lora_config import ALL_LINEAR, LoraConfig
from fnqlora.models.skeleton import Skeleton
from fnqlora.ops import formats
from fnqlora.ops.ranks import ALONE, Ranks
from fnqlora.settings import Fixed


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """An architecture, an adapter's settings and how to run them. It holds no weights."""

    name: str  # the hub id or folder of the base
    skeleton: Skeleton
    lora: LoraConfig
    quantize: Fixed[str]
    device: torch.device
    dtype: Fixed[torch.dtype]
    remat: int = 0  # how many blocks, from the first, are recomputed in backward
    compile: bool = False
    offload: tuple[str, ...] = ()
    loss_scale: float = 4.0  # for float16: see loss_scaling
    fingerprint: str | None = None  # of the files that the base was read from
    ranks: Ranks = ALONE  # those of the placement that it was loaded with
    revision: str | None = None  # the commit of a hub model
    stop: tuple[int, ...] = ()  # the tokens that its generation config, and a loaded adapter, end a text with

    def __post_init__(self) -> None:
        _ = self.targets

    @property
    def config(self) -> Any:
        """transformers' config of the text model."""
        return self.skeleton.config.get_text_config()

    @property
    def stop_tokens(self) -> list[int]:
        ends = [getattr(config, "eos_token_id", None) for config in (self.skeleton.config, self.config)]
        listed = (token for own in ends for token in (own if isinstance(own, list) else [own]) if token is not None)
        return list(dict.fromkeys([*self.stop, *listed]))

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
                    f"`targets` names {target!r}, which is no module of {self.name}. "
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
            return f"{count:,} parameters, {format_bytes(formats.nbytes(shapes.values()))}"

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
