"""Writing a model's folder that is made from another's: its weights, one tensor at a time, and its small files."""

import errno
import functools
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnqlora.console import format_bytes
from fnqlora.io.export import processor_files
from fnqlora.io.load import hub
from fnqlora.io.load.conversions import ReadTensor, TensorGroup
from fnqlora.io.load.tensor_files import DTYPES
from fnqlora.io.load.weights import Weights, WeightSource

SHARD_BYTES = 5 * 10**9
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def rewritten(weights: Weights, leaves: dict[WeightSource, str], change: Callable[[str, Tensor], Tensor]) -> ReadTensor:
    """`weights.read`, with each of `leaves` put through `change`, which gets it as transformers holds it."""
    groups = {key: source.group for source in leaves for key in source.group.keys}

    @functools.lru_cache(maxsize=1)  # A group's keys come one after another.
    def changed(group: TensorGroup) -> dict[str, Tensor]:
        tensors = group.convert(weights.read)
        for name, tensor in tensors.items():
            if leaf := leaves.get(WeightSource(group, name)):
                tensors[name] = change(leaf, tensor)
        return group.revert(tensors)

    return lambda key: changed(groups[key])[key] if key in groups else weights.read(key)


def write_shards(folder: Path, entries: Mapping[str, Tensor], make: ReadTensor) -> None:
    """Shards of the tensors that `make` gives, asked for in the order of `entries` and cast to those dtypes.

    The widest dtypes come first, so that every tensor is aligned. The library's writer would need a whole shard in
    memory.
    """
    entries = dict(sorted(entries.items(), key=lambda entry: -entry[1].itemsize))
    headers: list[dict[str, Any]] = [{}]
    end = total = 0
    for key, entry in entries.items():
        size = entry.nbytes
        if end and end + size > SHARD_BYTES:
            headers, end = [*headers, {}], 0
        headers[-1][key] = {"dtype": _CODES[entry.dtype], "shape": entry.shape, "data_offsets": [end, end + size]}
        end, total = end + size, total + size

    if 0 < (free := shutil.disk_usage(folder).free) < total:  # Some file systems always say 0.
        raise OSError(errno.ENOSPC, f"it takes {format_bytes(total)}, and {format_bytes(free)} are free")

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
                stream.write(tensor.to(entries[key].dtype).contiguous().view(-1).view(torch.uint8).numpy().data)
                weight_map[key] = name
    if len(headers) > 1:
        (folder / hub.INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}))


def write_documents(folder: Path, source: Path, documents: dict[str, Any], for_images: Mapping[str, Any]) -> None:
    """These JSON files, and those of the source's vocabulary and processor, which gets the settings `for_images`."""
    processor_files.write(folder, source, for_images)
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(processor_files.without_remote_code(document), indent=2) + "\n")
    for file in (file for pattern in (*hub.TOKENIZER_SOURCES, "*.tiktoken") for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)  # transformers no longer saves these, and llama.cpp needs them.
