"""The static description of a model, and the shapes of its two trees."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fnqlora.console import format_bytes
from fnqlora.errors import UserError
from fnqlora.models import families, routers, vocabulary
from fnqlora.models.experts import ExpertLinear, Router
from fnqlora.models.layers import Adaptable, Embedding, Settings, StandIn
from fnqlora.models.lora_config import ALL_LINEAR, DENSE_LINEAR, LoraConfig, matching
from fnqlora.models.skeleton import Skeleton
from fnqlora.models.vision.weights import TowerWeights
from fnqlora.ops import formats
from fnqlora.ops.backend import PORTABLE, Backend
from fnqlora.ops.ranks import ALONE, Ranks
from fnqlora.settings import Fixed

MATMULS = "float", "int8"


@dataclasses.dataclass(frozen=True, repr=False)
class Model:
    """An architecture, an adapter's settings and how to run them. It holds no weights but, while in use, a tower's."""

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
    # If the checkpoint is quantised already, the leaves that stay in its formats, on the meta device.
    prequantized: Mapping[str, Tensor] | None = dataclasses.field(default=None, compare=False)
    backend: Backend = PORTABLE  # the kernels that it uses
    matmul: Fixed[str] = "float"  # or "int8": the arithmetic of the blocks' linear layers and of the head
    tower: TowerWeights | None = dataclasses.field(default=None, compare=False)  # if the checkpoint has one
    router_log: routers.Log | None = None  # in a step that balances the experts

    def __post_init__(self) -> None:
        _ = self.trained_rows

    @property
    def config(self) -> Any:
        """transformers' config of the text model."""
        return self.skeleton.config.get_text_config()

    @property
    def context(self) -> int | None:
        """The most tokens that it was made for."""
        return families.context(self.skeleton.config)

    @property
    def stop_tokens(self) -> list[int]:
        ends = [getattr(config, "eos_token_id", None) for config in (self.skeleton.config, self.config)]
        listed = (token for end in ends for token in (end if isinstance(end, list) else [end]) if token is not None)
        return list(dict.fromkeys([*self.stop, *listed]))

    @functools.cached_property
    def targets(self) -> tuple[str, ...]:
        """The full names of the adapted modules, with the text model's first."""
        known = list(self.skeleton.adaptable)
        chosen = set(self._whole_tower())
        for target in self.lora.targets:
            if not (matches := self._selected_by(target)):
                short = dict.fromkeys(name.rpartition(".")[2] for name in known)
                keywords = [ALL_LINEAR, DENSE_LINEAR] if self.skeleton.experts else [ALL_LINEAR]
                raise UserError(
                    f"`targets` names {target!r}, which is no module of {self.name}. "
                    f"Choose from: {', '.join([*keywords, *short])}."
                )
            chosen.update(matches)
        of_mixture = (name for name in chosen if isinstance(self.skeleton.adaptable.get(name), ExpertLinear | Router))
        if self.lora.dora and (name := min(of_mixture, default=None)):
            raise UserError(
                f"`dora` cannot adapt experts or routers, such as {name}, and PEFT could not load the result. "
                f"Leave it out, or pass `targets='{DENSE_LINEAR}'`."
            )
        known += [] if chosen <= set(known) else self.skeleton.tower_linears
        return tuple(name for name in known if name in chosen)

    @functools.cached_property
    def load_balancing(self) -> float:
        """The config's weight of that loss, if the adapter trains a router, and otherwise 0."""
        trained = (name for name in self.targets if isinstance(self.skeleton.adaptable.get(name), Router))
        return families.load_balancing(self.config) if any(map(families.chooses_experts, trained)) else 0.0

    @functools.cached_property
    def tower_targets(self) -> tuple[str, ...]:
        return tuple(name for name in self.targets if name not in self.skeleton.adaptable)

    @functools.cached_property
    def adaptable(self) -> Mapping[str, Adaptable]:
        """The text model's modules, and the tower's if the adapter reaches that."""
        return {**self.skeleton.adaptable, **(self.skeleton.tower_linears if self.tower_targets else {})}

    def _whole_tower(self) -> list[str]:
        if self.lora.vision and not self.skeleton.tower_linears:
            raise UserError(f"`vision` adapts a vision tower, and {self.name} has none. Leave it out.")
        return self.skeleton.tower.linears if self.lora.vision else []

    def _selected_by(self, target: str) -> list[str]:
        """A name means the tower's modules only if the text model has none such."""
        skeleton = self.skeleton
        if target in (ALL_LINEAR, DENSE_LINEAR):
            return [name for name in skeleton.block_linears if target == ALL_LINEAR or name not in skeleton.experts]
        matches = matching(target, list(skeleton.adaptable))
        halves = {"gate_proj", "up_proj"}  # As in PEFT, the two together name the experts' joint projection.
        if target in halves and halves <= set(self.lora.targets):
            matches += matching("gate_up_proj", list(skeleton.experts))
        return matches or matching(target, list(skeleton.tower_linears))

    @functools.cached_property
    def configs(self) -> dict[str, LoraConfig]:
        """The adapter's settings for each module, with its own rank and alpha."""
        if not (self.lora.rank_pattern or self.lora.alpha_pattern):
            return dict.fromkeys(self.adaptable, self.lora)
        return {name: self.lora.of_module(name, self.skeleton.stock_module(name)) for name in self.adaptable}

    @functools.cached_property
    def settings(self) -> dict[str, dict[StandIn, Settings]]:
        """What `layers.configure` takes, for each entry of the skeleton's `stand_ins`."""
        configs: dict[StandIn, LoraConfig] = {self.adaptable[name]: c for name, c in self.configs.items()}
        linears: set[StandIn] = {self.skeleton.adaptable[name] for name in self.skeleton.block_linears}

        def of(module: StandIn) -> Settings:
            return Settings(self.for_products if module in linears else self.backend, configs.get(module, self.lora))

        return {site: {module: of(module) for module in modules} for site, modules in self.skeleton.stand_ins.items()}

    @functools.cached_property
    def tower_settings(self) -> dict[StandIn, Settings]:
        linears = self.skeleton.tower_linears.items()
        return {module: Settings(self.backend, self.configs.get(name, self.lora)) for name, module in linears}

    def read_tower(self) -> dict[str, Tensor]:
        """Its weights, which then stay until they are released."""
        if self.tower is None:
            raise UserError(f"{self.name} has no weights for a vision tower. Pass the model that fq.load gave.")
        return self.tower.get(self.skeleton.tower.shapes, self.device)

    @functools.cached_property
    def for_products(self) -> Backend:
        """The back end of the layers that `matmul` is about."""
        return dataclasses.replace(self.backend, in_integers=self.matmul == "int8")

    @functools.cached_property
    def vocab_size(self) -> int:
        """How many tokens there are with the adapter, which may have resized the base's vocabulary."""
        return vocabulary.size(self.skeleton, self.lora)

    @property
    def resized(self) -> bool:
        return self.vocab_size != self.skeleton.head_shape[0]

    @functools.cached_property
    def trained_rows(self) -> dict[str, vocabulary.TrainedRows]:
        """For the embedding and the head, the rows that the adapter replaces."""
        return vocabulary.trained_rows(self.skeleton, self.lora, self.targets)

    @functools.cached_property
    def row_tokens(self) -> dict[str, Tensor]:
        """Their tokens, on the device."""
        with torch.inference_mode(False):
            return {table: torch.tensor(rows.tokens, device=self.device) for table, rows in self.trained_rows.items()}

    @property
    def kept_leaves(self) -> Mapping[str, Tensor] | None:
        """`prequantized`, unless another format than the default was asked for. Then the checkpoint is decoded."""
        return self.prequantized if self.quantize == "nf4" else None

    @functools.cached_property
    def base_shapes(self) -> dict[str, Tensor]:
        """The base's leaves on the meta device."""
        shapes, format = self.skeleton.shapes, formats.FORMATS[self.quantize]
        if self.kept_leaves is not None:
            return shapes | dict(self.kept_leaves)
        linears = (f"{name}.weight" for name in self.skeleton.block_linears)
        return shapes | {name: format.abstract(shapes[name]) for name in linears}

    @property
    def formats(self) -> list[str]:
        """Those of the base's quantised leaves."""
        return list(dict.fromkeys(formats.of(x).NAME for x in self.base_shapes.values() if formats.is_quantized(x)))

    @functools.cached_property
    def lora_shapes(self) -> dict[str, Tensor]:
        """The adapter's leaves on the meta device."""
        shapes: dict[str, tuple[int, ...]] = {}
        skeleton, (embedding, head) = self.skeleton, self.skeleton.tables
        for name in self.targets:
            rank = self.configs[name].rank
            sizes = self.adaptable[name].adapter_shapes(rank)
            if self.resized and name == embedding:
                sizes["lora_A"] = rank, self.vocab_size
            if self.resized and name == head:
                sizes["lora_B"] = self.vocab_size, rank
            if self.lora.dora:
                sizes["lora_magnitude"] = sizes["lora_B"][:1]
            shapes |= {f"{name}.{operand}": size for operand, size in sizes.items()}
        for owner, tokens in self.trained_rows.values():
            shapes[f"{owner}.rows"] = len(tokens), skeleton.shapes[skeleton.table_leaf(owner)].shape[1]
        whole = head in self.trained_rows and len(self.trained_rows[head].tokens) == self.vocab_size
        if f"{head}.bias" in skeleton.shapes and (whole or self.vocab_size > skeleton.head_shape[0]):
            shapes[f"{head}.trained_bias"] = (self.vocab_size,)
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
        return self.skeleton.packed and not (self.skeleton.rope_by_example or self.skeleton.selects_keys)

    @property
    def unties(self) -> bool:
        """Whether the adapter makes a tied head and embedding differ."""
        tables = self.skeleton.tables
        apart = self.trained_rows.get(tables[0]) != self.trained_rows.get(tables[1])
        return self.skeleton.tied is not None and (apart or not set(tables).isdisjoint(self.targets))

    def __repr__(self) -> str:
        def size(shapes: dict[str, Tensor]) -> str:
            count = sum(x.numel() for x in shapes.values())
            return f"{count:,} parameters, {format_bytes(formats.nbytes(shapes.values()))}"

        rows = {owner.rpartition(".")[2]: len(tokens) for owner, tokens in self.trained_rows.values()}
        return (
            f"Model {self.name}: {self.config.model_type}, {len(self.skeleton.blocks)} blocks, "
            f"{str(self.dtype).removeprefix('torch.')} on {self.device}\n"
            f"  base     {size(self.base_shapes)}, {' and '.join(self.formats) or 'not quantised'}"
            f"{', multiplied in int8' if self.matmul == 'int8' else ''}\n"
            f"  adapter  {size(self.lora_shapes)}, float32, rank {self.lora.rank} "
            f"{'DoRA' if self.lora.dora else 'LoRA'} on {len(self.targets)} modules"
            + "".join(f", {count:,} rows of {table}" for table, count in rows.items())
        )


def with_lora(model: Model, config: LoraConfig) -> Model:
    """The same model with other adapter settings. It runs over the same base."""
    return dataclasses.replace(model, lora=config)
