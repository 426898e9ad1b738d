"""Writing an NF4 base as a model's folder in bitsandbytes' layout.

That layout holds only plain linear layers. Any other leaf, such as a stack of experts, is written twice: as its
quantised values in the source's dtype, which transformers reads, and as codes in a subfolder, which we do.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizers_utils import should_convert_module

from fnqlora import compat
from fnqlora.io import files
from fnqlora.io.export import model_folder
from fnqlora.io.load import hub, tensor_files, tokenizer
from fnqlora.io.load.conversions import ReadTensor
from fnqlora.io.load.quantized import bitsandbytes
from fnqlora.io.load.tensor_files import Stored
from fnqlora.io.load.weights import Weights
from fnqlora.models import families, stock
from fnqlora.models.model import Model
from fnqlora.ops import decoding


def unsupported_linears(model: Model, weights: Weights) -> list[str]:
    """The blocks' linear layers that transformers would not load from bitsandbytes' tensors."""
    skeleton, outline = model.skeleton, stock.outline(model.skeleton.config)
    sources, never = weights.sources(skeleton), compat.never_quantized(outline)
    plain = {name for name, module in outline.named_modules() if families.bitsandbytes_replaces(module)}
    plain -= {name for name in plain if name.endswith("weight")}  # which its loader takes for the tensor's name
    return [
        name
        for name in skeleton.block_linears
        if name not in plain or sources[f"{name}.weight"].group.converter or not should_convert_module(name, never)
    ]


@contextlib.contextmanager
def writing(
    path: Path, model: Model, weights: Weights, dtype: torch.dtype, notes: dict[str, Any]
) -> Iterator[Callable[[str, Tensor], None]]:
    """Gives the function that takes each leaf. The folder appears once all have come, and is for serving in `dtype`."""
    sources = weights.sources(model.skeleton)
    beside = {f"{name}.weight" for name in unsupported_linears(model, weights)}
    spooled: dict[str, dict[str, Stored]] = {}  # A file's header comes first, and needs the sizes of all.

    with files.new_folder(path) as folder, files.staging(folder.parent, path) as scratch:

        def keep(name: str, leaf: Tensor) -> None:
            tensors = bitsandbytes.tensors(name if name in beside else sources[name].key, leaf, dtype)
            _write(scratch / str(len(spooled)), tensors, tensors.__getitem__)
            spooled[name] = tensor_files.contents(scratch / str(len(spooled)))

        yield keep

        inside = {key: entry for name in spooled if name not in beside for key, entry in spooled[name].items()}
        _write_weights(folder, model, weights, inside, {name: spooled[name] for name in beside})
        if beside:
            codes = {key: entry for name in sorted(beside) for key, entry in spooled[name].items()}
            shapes = {key: entry.abstract() for key, entry in codes.items()}
            _write(folder / hub.BESIDE, shapes, lambda key: codes[key].read())
        settings = bitsandbytes.settings(_skipped(model, weights, spooled.keys() - beside), dtype)
        source = {"model": model.name, "revision": model.revision, "fingerprint": model.fingerprint}
        documents = {
            "config.json": files.read_json(weights.folder / "config.json") | {"quantization_config": settings},
            files.NOTES: {"source": source, "weights_beside": bool(beside), **notes},
        }
        if generation := hub.generation_config(weights.folder):
            documents[hub.GENERATION_CONFIG] = generation
        model_folder.write_documents(folder, weights.folder, documents, {})
        if tokenizer.is_in(weights.folder):
            tokenizer.load_tokenizer(weights.folder).save_pretrained(folder)


def _write(folder: Path, entries: Mapping[str, Tensor], make: ReadTensor) -> None:
    folder.mkdir(exist_ok=True)
    model_folder.write_shards(folder, entries, make)


def _write_weights(
    folder: Path, model: Model, weights: Weights, inside: dict[str, Stored], beside: dict[str, dict[str, Stored]]
) -> None:
    """All the source's tensors: as they were, or replaced by those `inside`, or with the values of a leaf `beside`."""
    sources = weights.sources(model.skeleton)

    def decoded(name: str, original: Tensor) -> Tensor:
        leaf = dict(bitsandbytes.find(beside[name]))[name].leaves[False](Stored.read)
        return model.skeleton.to_stock(name, decoding.dequantize(leaf, original.dtype))

    read = model_folder.rewritten(weights, {sources[name]: name for name in beside}, decoded)
    entries = {key: weights.stored[key] for group in weights.groups for key in group.keys} | inside
    shapes = {key: entry.abstract() for key, entry in entries.items()}
    _write(folder, shapes, lambda key: inside[key].read() if key in inside else read(key))


def _skipped(model: Model, weights: Weights, leaves: set[str]) -> list[str]:
    """The largest modules that hold a matrix but none of `leaves`, by their names in each class and in the files."""
    skeleton, sources = model.skeleton, weights.sources(model.skeleton)

    def ancestors(module: str) -> list[str]:
        return list(accumulate(module.split("."), "{}.{}".format))

    modules = [leaf.removesuffix(".weight") for leaf in leaves]
    quantized = [*modules, *map(skeleton.stock_module, modules), *(sources[leaf].key for leaf in leaves)]
    taken = {path for module in quantized for path in ancestors(module)}
    matrices = [key.removesuffix(".weight") for key, entry in weights.stored.items() if len(entry.shape) == 2]
    matrices += [*skeleton.adaptable, *skeleton.stock_names.linears]
    return sorted({path for m in matrices for path in [p for p in ancestors(m) if p not in taken][:1]})
