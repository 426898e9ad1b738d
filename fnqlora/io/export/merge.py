"""A Hugging Face folder with the adapter folded in, written one tensor at a time."""

import collections
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core.checks import checked_lora
from fnqlora.core.lora import merge_
from fnqlora.data import prompts
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapters import card, tables
from fnqlora.io.export import model_folder, rounding, serving
from fnqlora.io.load import hub
from fnqlora.io.load.conversions import ReadTensor
from fnqlora.io.load.tensor_files import FLOATS, Stored
from fnqlora.io.load.weights import Weights, to_leaf
from fnqlora.models import stock
from fnqlora.models.layers import Embedding
from fnqlora.models.model import Model
from fnqlora.ops import decoding, formats


class Target(NamedTuple):
    """What an adapter is merged into: the values of `weights` in the format `model.quantize`."""

    model: Model
    weights: Weights

    @property
    def kind(self) -> str:
        is_original = self.model.quantize == "none" and self.model.prequantized is None
        return "original" if is_original else "dequantized"


def write_merged(
    folder: Path, target: Target, lora: TensorDict, dtype: torch.dtype | None, stop: list[int], notes: dict[str, Any]
) -> None:
    """All but the tokenizer. Every stored tensor keeps its name, a vision tower's too, and with `dtype=None` its dtype.

    `stop` are the base's end tokens, and the one that ends a turn in the template that was trained with.
    `notes` are the adapter's.
    """
    model, weights = target
    entries, tied = _entries(target)
    main_dtype = dtype or _main_dtype(entries)
    shapes = _in_dtypes(target, entries, dtype, main_dtype)
    model_folder.write_shards(folder, shapes, _maker(target, checked_lora(model, lora), tied, shapes))

    name, revision = card.public_base(model)
    remark = f"It was merged into the {target.kind} weights."
    (folder / card.NAME).write_text(card.text("merged", model, notes, remark), "utf-8")
    documents = {
        "config.json": _config(target, main_dtype),
        hub.GENERATION_CONFIG: serving.generation_config(hub.generation_config(weights.folder), stop, notes),
        files.NOTES: {"merged_into": target.kind, "base_model": name or Path(model.name).name, "revision": revision},
    }
    if for_images := prompts.processor_keywords(notes):
        documents[files.NOTES]["processor_kwargs"] = json.dumps(for_images)
    model_folder.write_documents(folder, weights.folder, documents, for_images)


def _config(target: Target, dtype: torch.dtype) -> dict[str, Any]:
    """It names the dtype that was written. In a narrower one, transformers would round the update away."""
    model = target.model
    config = files.read_json(target.weights.folder / "config.json")
    for section in (config, config.get("text_config", {})):
        section.pop("quantization_config", None)
        if model.unties or not model.skeleton.tied:
            section["tie_word_embeddings"] = False
        if model.resized and ("vocab_size" in section or section is config.get("text_config", config)):
            section["vocab_size"] = model.vocab_size
        section["dtype"] = str(dtype).removeprefix("torch.")
        if "torch_dtype" in section:  # which older programs read
            section["torch_dtype"] = section["dtype"]
    return config


def _entries(target: Target) -> tuple[dict[str, Stored], dict[str, str]]:
    """Each key's stored dtype and new shape, a group's keys together. Then the tied tables among them, by key."""
    model, weights = target
    skeleton, sources = model.skeleton, weights.sources(model.skeleton)

    # A tied head is written only if it has come to differ. The embedding always is, even if only the head was stored.
    stored = {table: weights.find(skeleton, f"{table}.weight") for table in skeleton.tables if skeleton.tied}
    written = list(stored) if model.unties else list(stored)[:1]
    tied = {source.key if (source := stored[table]) else f"{table}.weight": table for table in written}
    table_keys = {source.key for source in stored.values() if source}

    entries = {key: weights.stored[sources[skeleton.table_leaf(table)].key] for key, table in tied.items()}
    entries |= {key: weights.stored[key] for group in weights.groups for key in group.keys if key not in table_keys}
    if model.resized:
        by_token = *(f"{table}.weight" for table in skeleton.tables), f"{skeleton.head.name}.bias"
        for key in entries.keys() & {*tied, *(sources[leaf].key for leaf in by_token if leaf in sources)}:
            entries[key] = entries[key]._replace(shape=(model.vocab_size, *entries[key].shape[1:]))
    return entries, tied


def _main_dtype(entries: dict[str, Stored]) -> torch.dtype:
    counts: collections.Counter[str] = collections.Counter()
    for entry in entries.values():
        if entry.dtype in FLOATS:
            counts[entry.dtype] += entry.abstract().numel()
    return FLOATS[counts.most_common(1)[0][0]]


def _in_dtypes(
    target: Target, entries: dict[str, Stored], asked: torch.dtype | None, main: torch.dtype
) -> dict[str, Tensor]:
    """The entries on the meta device. What the checkpoint or transformers sets apart in float32 is written so."""
    in_float32 = _kept_in_float32(target, main) if main.itemsize == 2 else set()
    if _main_dtype(entries).itemsize == 2:
        in_float32 |= {key for key, entry in entries.items() if entry.dtype == "F32"}
    shapes = {key: entry.abstract() for key, entry in entries.items()}
    for key, entry in entries.items():
        if entry.dtype in FLOATS:
            shapes[key] = shapes[key].to(torch.float32 if key in in_float32 else asked or shapes[key].dtype)
    return shapes


def _kept_in_float32(target: Target, dtype: torch.dtype) -> set[str]:
    """The keys that transformers loads in float32 into a model of this dtype."""
    model = stock.build(target.model.skeleton.config, "eager", dtype)
    declared = {name for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    patterns = compat.kept_in_float32(model)
    if dtype == torch.float16:
        patterns += compat.never_quantized(model)
    return {
        key
        for group in target.weights.groups
        if group.name in declared or any(re.search(pattern, group.name) for pattern in patterns)
        for key in group.keys
    }


def _maker(target: Target, adapter: dict[str, Tensor], tied: dict[str, str], shapes: dict[str, Tensor]) -> ReadTensor:
    """The function that makes each key's tensor. Ask for a group's keys one after another."""
    model, weights = target
    skeleton, sources = model.skeleton, weights.sources(model.skeleton) | weights.adapted_in_the_tower(model)
    requantize = model.kept_leaves is None  # Those weights are read as their quantised values.

    def merge(leaf: str, tensor: Tensor, key: str) -> Tensor:
        merged, module = merged_tensor(model, adapter, leaf, tensor, requantize), leaf.rpartition(".")[0]
        if module in model.targets or module in model.trained_rows:
            return rounding.stochastic(merged, shapes[key].dtype, seed=leaf)
        return merged

    leaves = {source: leaf for leaf, source in sources.items()}
    read = model_folder.rewritten(weights, leaves, lambda leaf, tensor: merge(leaf, tensor, sources[leaf].key))

    def make(key: str) -> Tensor:
        table = tied.get(key)
        tensor = (
            merge(f"{table}.weight", weights.load(sources[skeleton.table_leaf(table)]), key) if table else read(key)
        )
        tensor = tensor.to(shapes[key].dtype)
        if tensor.dtype == torch.float16 and tensor.isinf().any():
            raise UserError(f"{key} holds values that are too large for float16. Pass `dtype='bfloat16'`.")
        return tensor

    return make


def merged_tensor(model: Model, adapter: dict[str, Tensor], leaf: str, tensor: Tensor, requantize: bool) -> Tensor:
    """One of transformers' tensors with all that the adapter does to it, unrounded.

    With `requantize`, it first goes through the format that the base keeps it in.
    """
    skeleton, (module, _, attribute) = model.skeleton, leaf.rpartition(".")
    if module in skeleton.tables:
        tensor = tables.with_rows(model, adapter, module, attribute, tensor)
    requantize = requantize and leaf in model.base_shapes and formats.is_quantized(model.base_shapes[leaf])
    if attribute != "weight" or not (requantize or module in model.targets):
        return tensor
    looks_up = isinstance(model.adaptable[module], Embedding)
    weight = tensor.T if looks_up else skeleton.from_stock(leaf, tensor)
    weight = decoding.dequantize(to_leaf(model, leaf, weight, weight.device) if requantize else weight)
    if module in model.targets:
        a, b = adapter[f"{module}.lora_A"], adapter[f"{module}.lora_B"]
        merge_(weight, a, b, model.configs[module].scale, adapter.get(f"{module}.lora_magnitude"))
    return weight.T if looks_up else skeleton.to_stock(leaf, weight)
