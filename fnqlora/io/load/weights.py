"""A model's weights, checked as a whole and read one leaf at a time."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora import checksums
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.load import conversions, hub, quantized, tensor_files
from fnqlora.io.load.quantized.stored import PASS_INSTEAD, MakeLeaf
from fnqlora.io.load.tensor_files import AGAIN, FLOATS, Stored
from fnqlora.models import families
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Skeleton
from fnqlora.ops import formats


class WeightSource(NamedTuple):
    """Where a tensor of transformers' model comes from."""

    group: conversions.TensorGroup
    name: str  # among the group's results

    @property
    def key(self) -> str:
        """The first of its stored tensors."""
        return next(iter(self.group.keys))


class Weights:
    """A quantised checkpoint looks like the ordinary one that holds its values. Only `read_leaf` sees its codes."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.folder = folder
        self._raw = tensor_files.contents(folder)
        self._beside = tensor_files.contents(folder / hub.BESIDE) if hub.has_weights_beside(folder) else {}
        self._leaves_beside = dict(quantized.bitsandbytes.find(self._beside))
        self.quantized = quantized.find(str(folder), self._raw, config)
        parts = {key for weight in self.quantized.values() for key in weight.keys}
        dense = {key: entry for key, entry in self._raw.items() if key not in parts}
        floats = (entry for entry in dense.values() if entry.dtype in FLOATS)
        dtype = max(((entry.stop - entry.start, entry.dtype) for entry in floats), default=(0, "BF16"))[1]
        self.stored = dense | {  # in the dtype of the largest tensor that is not quantised
            key: self._raw[weight.keys[0]]._replace(dtype=dtype, shape=weight.shape)
            for key, weight in self.quantized.items()
        }
        self.groups = conversions.groups(config, list(self.stored))
        self._shapes = {group: self._result_shapes(group) for group in self.groups}
        self._sources: dict[str, WeightSource] = {}
        for group in self.groups:
            self._sources |= {name: WeightSource(group, name) for name in self._shapes[group] or [group.name]}
        for group in (group for group in self.groups if group.converter is None):  # also under its own name
            self._sources.setdefault(next(iter(group.keys)), WeightSource(group, group.name))

    def sources(self, skeleton: Skeleton) -> dict[str, WeightSource]:
        """For each leaf, once all are known to be there, in floating point and in shape."""
        sources = {}
        for leaf, expected in skeleton.shapes.items():
            names = stock_names(skeleton, leaf)
            source = next(filter(None, (self.find(skeleton, name) for name in names)), None)
            if source is None:
                place = tensor_files.place_of(self.folder, leaf)
                raise UserError(f"{place} lacks the tensor {names[0]}, which config.json calls for. {AGAIN}")
            for key in source.group.keys:
                file, dtype, *_ = self.stored[key]
                if expected.is_floating_point() and dtype not in FLOATS:
                    fault = "it is already quantised, in a way that config.json does not name or that is not supported"
                    raise UserError(f"{key} in {file} is {dtype}: {fault}. {PASS_INSTEAD}")
            shape, wanted = self._shapes[source.group].get(source.name), tuple(skeleton.to_stock(leaf, expected).shape)
            if shape != wanted:
                found = "lacks a part" if shape is None else f"has the shape {shape}"
                raise UserError(f"{self._describe(source)} {found}, but config.json says {wanted}. {AGAIN}")
            sources[leaf] = source
        return sources

    def find(self, skeleton: Skeleton, name: str) -> WeightSource | None:
        """A weight by its name in transformers' model, if it is there."""
        return next((self._sources[key] for key in spellings(skeleton, name) if key in self._sources), None)

    def source(self, name: str) -> WeightSource | None:
        """Likewise, of one outside the text model."""
        return self._sources.get(name)

    def adapted_in_the_tower(self, model: Model) -> dict[str, WeightSource]:
        names = [f"{module}.weight" for module in model.tower_targets]
        if missing := [name for name in names if name not in self._sources]:
            raise UserError(f"{self.folder} lacks the tensor {missing[0]}, which the adapter changes. {AGAIN}")
        return {name: self._sources[name] for name in names}

    def _result_shapes(self, group: conversions.TensorGroup) -> dict[str, tuple[int, ...]]:
        """Empty if the group's tensors do not fit together."""
        if group.converter is None:
            return {group.name: self.stored[next(iter(group.keys))].shape}
        try:
            results = group.convert(lambda key: torch.empty(self.stored[key].shape, device="meta"))
        except Exception:  # transformers' code. It is a fault only if the model needs the result.
            return {}
        return {name: tuple(x.shape) for name, x in results.items()}

    def _describe(self, source: WeightSource) -> str:
        others = len(source.group.keys) - 1
        made = f"{source.name}, made of {source.key} and {others} more," if others else source.key
        return f"{made} in {self.stored[source.key].file}"

    def load(self, source: WeightSource) -> Tensor:
        return source.group.convert(self.read)[source.name]

    def read(self, key: str) -> Tensor:
        return self.quantized[key].decode() if key in self.quantized else self.stored[key].read()

    def sample(self, key: str) -> bytes:
        return self.stored[key].sample()

    def fingerprint(self) -> str:
        """Identifies the config and the weights, wherever they lie and however they are split into files."""
        config = files.read_json(self.folder / "config.json")
        config = {k: v for k, v in config.items() if k not in ("transformers_version", "_name_or_path")}
        samples = (key.encode() + part[key].sample() for part in (self._raw, self._beside) for key in sorted(part))
        return checksums.of_bytes([json.dumps(config, sort_keys=True).encode(), *samples])

    def prequantized(self, skeleton: Skeleton) -> dict[str, Tensor] | None:
        """The leaves that can keep their stored codes, on the meta device. None for an ordinary checkpoint."""
        if not (self.quantized or self._leaves_beside):
            return None
        sources, leaves = self.sources(skeleton), {}
        for name in (f"{module}.weight" for module in skeleton.block_linears):
            make = self._unchanged(skeleton, name, sources[name])
            if make and (leaf := make(Stored.abstract)) is not None:
                if leaf.shape != skeleton.shapes[name].shape:
                    raise UserError(f"{name} in {self.folder} does not have the shape that config.json says. {AGAIN}")
                leaves[name] = leaf
        return leaves

    def _unchanged(self, skeleton: Skeleton, name: str, source: WeightSource) -> MakeLeaf | None:
        if name in self._leaves_beside:
            return self._leaves_beside[name].leaves[False]
        transposed = bool(skeleton.adaptable[name.removesuffix(".weight")].transposed)
        return quantized.unchanged(self.quantized, source.group, transposed)

    def read_leaf(self, model: Model, name: str, source: WeightSource, device: torch.device) -> Tensor:
        kept = name in (model.kept_leaves or ())
        if kept and (make := self._unchanged(model.skeleton, name, source)) and (leaf := make(Stored.read)) is not None:
            leaf = formats.map_parts(lambda part: part.to(device, copy=True), leaf)
        else:
            leaf = to_leaf(model, name, model.skeleton.from_stock(name, self.load(source)), device)
        if not formats.is_finite(leaf):
            raise UserError(f"{self._describe(source)} holds values that are not finite. {AGAIN}")
        return leaf


def stock_names(skeleton: Skeleton, leaf: str) -> list[str]:
    """In transformers' model. A tied table has two."""
    return [skeleton.stock_leaf(leaf), *(name for name, owner in skeleton.head.leaves.items() if owner == leaf)]


def spellings(skeleton: Skeleton, name: str) -> list[str]:
    """Of a weight's name, in the models that wrap a text model and in those that it wraps."""
    in_head = name.startswith(f"{skeleton.head.name}.")
    inside = name.removeprefix(f"{skeleton.head.name if in_head else skeleton.backbone_name}.")
    return [name, *(prefix + inside for prefix in (families.HEAD_PREFIXES if in_head else families.BACKBONE_PREFIXES))]


def to_leaf(model: Model, name: str, dense: Tensor, device: torch.device) -> Tensor:
    """A stored tensor in the form that the base keeps it in."""
    abstract = model.base_shapes[name]
    return formats.of(abstract).encode(dense.to(device), abstract.dtype)


def random_leaf(model: Model, name: str, device: torch.device) -> Tensor:
    dense = random_tensor(name, model.skeleton.shapes[name], device)
    return to_leaf(model, name, dense, device) if formats.is_quantized(model.base_shapes[name]) else dense


def random_tensor(name: str, like: Tensor, device: torch.device) -> Tensor:
    """It depends on its name alone: normal for matrices, 1 for norms."""
    if like.ndim < 2:
        return torch.full_like(like, 0 if name.endswith("bias") else 1, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    return torch.empty(like.shape, dtype=like.dtype, device=device).normal_(0, 0.02, generator=generator)
