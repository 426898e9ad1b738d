"""A Hugging Face folder with the adapter folded in, written one tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.checks import checked_lora
from fnqlora.io import files, hub, merged_weights
from fnqlora.io.weights import FLOATS, Stored, Weights
from fnqlora.models.model import Model

SHARD_BYTES = 5 * 10**9
_GENERATION = "generation_config.json"


def save_merged(
    path: Path,
    model: Model,
    weights: Weights,
    lora: TensorDict,
    tokenizer: Any,
    *,
    dequantized: bool,
    dtype: torch.dtype | None,
    stop: list[int],
) -> None:
    """Every stored tensor keeps its name, a vision tower's too. `dtype=None` keeps its dtype as well.

    `stop` are the base's end tokens, and the one that ends a turn in the template that was trained with.
    """
    skeleton = model.skeleton
    entries, merged = merged_weights.plan(model, weights, checked_lora(model, lora), dequantized)
    config = files.read_json(weights.folder / "config.json")
    for section in (config, config.get("text_config", {})):
        if model.unties or not skeleton.tied:
            section["tie_word_embeddings"] = False
        if model.resized and ("vocab_size" in section or section is config.get("text_config", config)):
            section["vocab_size"] = model.vocab_size
        if dtype is not None:
            section.pop("torch_dtype", None)
            section["dtype"] = str(dtype).removeprefix("torch.")

    with files.staging(path.parent, path) as folder:
        _write_shards(folder, {key: _as(entry, dtype) for key, entry in entries.items()}, merged)
        origin = {"base_model": model.name, "revision": model.revision}
        documents = {file.name: files.read_json(file) for file in weights.folder.glob("*processor_config.json")} | {
            "config.json": config,
            _GENERATION: _generation_config(weights.folder) | {"eos_token_id": stop},
            files.NOTES: {"merged_into": "dequantized" if dequantized else "original", **origin},
        }
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(_without_remote_code(document), indent=2) + "\n")
        for file in (file for pattern in hub.TOKENIZER_FILES for file in weights.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)  # transformers no longer saves these, and llama.cpp needs them.
        tokenizer.save_pretrained(folder)
        files.publish(folder, path)


def _generation_config(folder: Path) -> dict[str, Any]:
    return files.read_json(folder / _GENERATION) if (folder / _GENERATION).exists() else {}


def _without_remote_code(value: Any) -> Any:
    """`auto_map` names files that are not copied. The model was trained with transformers' own code."""
    if not isinstance(value, dict):
        return value
    return {name: _without_remote_code(item) for name, item in value.items() if name != "auto_map"}


def _as(entry: Stored, dtype: torch.dtype | None) -> Stored:
    if entry.dtype not in FLOATS:
        return entry
    dtype = dtype or FLOATS[entry.dtype]
    code = next(code for code, known in FLOATS.items() if known == dtype)
    return entry._replace(dtype=code, start=0, stop=math.prod(entry.shape) * dtype.itemsize)


def _write_shards(folder: Path, entries: dict[str, Stored], make: Callable[[str], Tensor]) -> None:
    """safetensors' own writer wants a whole shard in memory. The format is a JSON header, then the bytes."""
    headers: list[dict[str, Any]] = [{}]
    end = total = 0
    for key, entry in entries.items():
        size = entry.stop - entry.start
        if end and end + size > SHARD_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + size]}
        end, total = end + size, total + size

    weight_map = {}
    for number, header in enumerate(headers, 1):
        name = f"model-{number:05}-of-{len(headers):05}.safetensors" if len(headers) > 1 else hub.SINGLE
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for key in header:
                tensor = make(key)
                assert tensor.shape == entries[key].shape, key
                tensor = tensor.to(FLOATS.get(entries[key].dtype, tensor.dtype)).contiguous()
                stream.write(tensor.view(-1).view(torch.uint8).numpy().data)
                weight_map[key] = name
    if len(headers) > 1:
        (folder / hub.INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))
