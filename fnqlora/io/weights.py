"""A model's safetensors files, checked as a whole and read one tensor at a time."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from fnqlora import checksums
from fnqlora.errors import UserError
from fnqlora.io import conversions, files, hub
from fnqlora.models import families
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Skeleton
from fnqlora.ops import formats

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_AGAIN = "Download or copy the model again."
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


class Stored(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # in the file
    stop: int


class Source(NamedTuple):
    """Where a tensor of transformers' model comes from."""

    group: conversions.Group
    name: str  # among the group's results

    @property
    def key(self) -> str:
        """The first of its stored tensors."""
        return next(iter(self.group.keys))


class Weights:
    def __init__(self, folder: Path, config: Any) -> None:
        self.folder = folder
        self.stored: dict[str, Stored] = {}
        listed = hub.weight_map(folder) if (folder / hub.INDEX).exists() else {}
        if not listed and not (folder / hub.SINGLE).exists():
            pickled = "Its weights may be pickles, which are not loaded: " if any(folder.glob("*.bin")) else ""
            raise UserError(
                f"{folder} has no {hub.SINGLE}. {pickled}Pass a model in safetensors format, which "
                "transformers' save_pretrained writes."
            )
        for name, file in listed.items():
            if not (folder / file).exists():
                raise UserError(f"The shard {folder / file}, which holds {name}, is missing. {_AGAIN}")
        for file in sorted(set(listed.values())) or [hub.SINGLE]:
            self.stored |= _header(folder / file)
        self._listed = listed
        self.groups = conversions.groups(config, list(self.stored))
        self._shapes = {group: self._result_shapes(group) for group in self.groups}
        self._sources: dict[str, Source] = {}
        for group in self.groups:
            self._sources |= {name: Source(group, name) for name in self._shapes[group] or [group.name]}
        for group in (group for group in self.groups if group.converter is None):  # also under its own name
            self._sources.setdefault(next(iter(group.keys)), Source(group, group.name))

    def sources(self, skeleton: Skeleton) -> dict[str, Source]:
        """For each leaf, once all are known to be there, in floating point and in shape."""
        sources = {}
        for leaf, expected in skeleton.shapes.items():
            names = [skeleton.stock_leaf(leaf), *(n for n, owner in skeleton.head.leaves.items() if owner == leaf)]
            source = next(filter(None, (self.find(skeleton, name) for name in names)), None)
            if source is None:
                place = self.folder / self._listed.get(leaf, hub.INDEX if self._listed else hub.SINGLE)
                raise UserError(f"{place} lacks the tensor {names[0]}, which config.json calls for. {_AGAIN}")
            for key in source.group.keys:
                file, dtype, *_ = self.stored[key]
                if expected.is_floating_point() and dtype not in FLOATS:
                    raise UserError(f"{key} in {file} is {dtype}: it is already quantised. Pass the original model.")
            shape, wanted = self._shapes[source.group].get(source.name), tuple(skeleton.to_stock(leaf, expected).shape)
            if shape != wanted:
                found = "lacks a part" if shape is None else f"has the shape {shape}"
                raise UserError(f"{self._describe(source)} {found}, but config.json says {wanted}. {_AGAIN}")
            sources[leaf] = source
        return sources

    def find(self, skeleton: Skeleton, name: str) -> Source | None:
        """A weight by its name in transformers' model, if it is there."""
        in_head = name.startswith(f"{skeleton.head.name}.")
        inside = name.removeprefix(f"{skeleton.head.name if in_head else skeleton.backbone_name}.")
        prefixes = families.HEAD_PREFIXES if in_head else families.BACKBONE_PREFIXES
        candidates = [name, *(prefix + inside for prefix in prefixes)]
        return next((self._sources[key] for key in candidates if key in self._sources), None)

    def _result_shapes(self, group: conversions.Group) -> dict[str, tuple[int, ...]]:
        """Empty if the group's tensors do not fit together."""
        if group.converter is None:
            return {group.name: self.stored[next(iter(group.keys))].shape}
        try:
            results = group.convert(lambda key: torch.empty(self.stored[key].shape, device="meta"))
        except Exception:  # transformers' code. It is a fault only if the model needs the result.
            return {}
        return {name: tuple(x.shape) for name, x in results.items()}

    def _describe(self, source: Source) -> str:
        others = len(source.group.keys) - 1
        made = f"{source.name}, made of {source.key} and {others} more," if others else source.key
        return f"{made} in {self.stored[source.key].file}"

    def load(self, source: Source) -> Tensor:
        return source.group.convert(self.read)[source.name]

    def read(self, key: str) -> Tensor:
        """A tensor backed by a mapping of its own, so that its pages leave memory when it is dropped."""
        file = self.stored[key].file
        try:
            with safetensors.safe_open(file, "pt") as opened:
                return opened.get_tensor(key)
        except safetensors.SafetensorError as error:
            raise UserError(f"{key} in {file} cannot be read: {error}. {_AGAIN}") from error

    def sample(self, key: str) -> bytes:
        """A digest of a tensor of up to 1 MiB, or of 1 MiB from evenly spaced places in a larger one."""
        file, dtype, shape, start, stop = self.stored[key]
        pieces = [f"{dtype}{shape}".encode()]
        with file.open("rb") as stream:
            for offset in range(start, stop, max(_SAMPLE_BYTES, (stop - start) // _SAMPLES)):
                stream.seek(offset)
                pieces.append(stream.read(min(_SAMPLE_BYTES, stop - offset)))
        return bytes.fromhex(checksums.of_bytes(pieces))

    def fingerprint(self) -> str:
        """Identifies the config and the weights, wherever they lie and however they are split into files."""
        config = files.read_json(self.folder / "config.json")
        config = {k: v for k, v in config.items() if k not in ("transformers_version", "_name_or_path")}
        samples = (key.encode() + self.sample(key) for key in sorted(self.stored))
        return checksums.of_bytes([json.dumps(config, sort_keys=True).encode(), *samples])

    def read_leaf(self, model: Model, name: str, source: Source, device: torch.device) -> Tensor:
        leaf = to_leaf(model, name, model.skeleton.from_stock(name, self.load(source)), device)
        if not formats.is_finite(leaf):
            raise UserError(f"{self._describe(source)} holds values that are not finite. {_AGAIN}")
        return leaf


def to_leaf(model: Model, name: str, dense: Tensor, device: torch.device) -> Tensor:
    """A stored tensor in the form that the base keeps it in."""
    abstract = model.base_shapes[name]
    return formats.of(abstract).encode(dense.to(device), abstract.dtype)


def random_leaf(model: Model, name: str, device: torch.device) -> Tensor:
    """A leaf of the true shape that depends on its name alone: normal for matrices, 1 for norms."""
    shape = model.skeleton.shapes[name]
    if shape.ndim < 2:
        return torch.full_like(shape, 0 if name.endswith("bias") else 1, device=device)
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    dense = torch.empty(shape.shape, dtype=shape.dtype, device=device).normal_(0, 0.02, generator=generator)
    return to_leaf(model, name, dense, device) if formats.is_quantized(model.base_shapes[name]) else dense


def _header(file: Path) -> dict[str, Stored]:
    """safetensors itself gives no offsets, and would not say which tensor a short file cuts."""
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            entries = json.loads(stream.read(length if length < size else 0))
        entries.pop("__metadata__", None)
        stored = {
            name: Stored(file, e["dtype"], tuple(e["shape"]), *(8 + length + n for n in e["data_offsets"]))
            for name, e in entries.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is truncated, or is no safetensors file. {_AGAIN}") from error
    if cut := [name for name, entry in stored.items() if entry.stop > size]:
        first = min(cut, key=lambda name: stored[name].start)
        raise UserError(f"{file} is truncated: it ends after {size:,} bytes, inside {first}. {_AGAIN}")
    return stored
