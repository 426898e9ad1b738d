"""Reading a GGUF file back, to compare it with the merged model and the tokenizer that it was made from."""

import collections
import re
from collections.abc import Iterable, Iterator
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.io.export import gguf_tokenizer
from fnqlora.io.load.tensor_files import FLOATS, Stored

_CURE = "Nothing was written. Try another version of llama.cpp's converter, or `format='merged'`."
# The matrices whose rows a converter may reorder or stack, but whose values it leaves alone.
_PLAIN = re.compile(r"(blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps|_shexp)?)|token_embd|output)")
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")
_TOLERANCES = {"F32": 1e-4, "F16": 1e-3, "BF16": 1e-2, "Q8_0": 0.05}
_OF_FEWER_BITS = 0.4
_PROBES, _ROWS = 4, 4096


def check_matrices(file: gguf.GGUFReader, merged: dict[str, Stored], blocks: int) -> tuple[int, float]:
    """How many matrices could be compared with the `merged` model's, and their largest relative difference."""
    sources = _by_gguf_name(file, merged, blocks)
    differences = []
    for tensor in file.tensors:
        parts = sources.get(tensor.name.removesuffix(".weight"), [])
        if sum(part.abstract().numel() for part in parts) != tensor.n_elements:
            continue
        width = int(tensor.shape[0])
        found = _sketch(_rows_in_file(tensor), width)
        layouts = [flip for flip in (False, True) if parts[0].shape[-2 if flip else -1] == width]
        if not layouts:
            continue
        tolerance = _TOLERANCES.get(tensor.tensor_type.name, _OF_FEWER_BITS)
        for flip in layouts:  # Some families store (in, out).
            difference = float((found - _sketch(_rows_in_folder(parts, flip), width)).norm())
            if difference <= tolerance:
                differences.append(difference)
                break
        else:
            raise UserError(f"{tensor.name} in the GGUF file differs from the merged model's beyond rounding. {_CURE}")
    return len(differences), max(differences, default=0.0)


def check_tokenizer(file: gguf.GGUFReader, tokenizer: Any, chat: bool) -> None:
    keys = gguf.Keys.Tokenizer
    stored = [_plain(token) for token in file.fields[keys.LIST].contents()]
    ours = {index: _plain(text) for text, index in tokenizer.get_vocab().items() if index < len(stored)}
    wrong = [index for index, text in ours.items() if stored[index] != text]
    added = [index for index in wrong if index in tokenizer.added_tokens_decoder and ours[index]]
    if added or len(wrong) > len(ours) / 100:  # Converters respell a few, such as NUL.
        index = min(added or wrong)
        raise UserError(f"Token {index} is {stored[index]!r} in the GGUF file, but was {ours[index]!r}. {_CURE}")
    if chat and _contents(file, keys.CHAT_TEMPLATE) != gguf_tokenizer.chat_template(tokenizer):
        raise UserError(f"The GGUF file does not have the run's chat template. {_CURE}")
    stops = [_contents(file, key) for key in (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID)]
    if (end := gguf_tokenizer.eos_id(tokenizer, chat)) not in stops:
        raise UserError(f"The GGUF file does not stop at token {end}, which ends a reply. {_CURE}")


def _contents(file: gguf.GGUFReader, key: str) -> Any:
    return file.fields[key].contents() if key in file.fields else None


def _plain(token: str) -> str:
    return token.replace("▁", " ").strip()


def _by_gguf_name(file: gguf.GGUFReader, merged: dict[str, Stored], blocks: int) -> dict[str, list[Stored]]:
    """A stack of experts may be made of many. An architecture that is newer than the library goes by Llama's names."""
    known = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    architecture = known.get(_contents(file, gguf.Keys.General.ARCHITECTURE), gguf.MODEL_ARCH.LLAMA)
    names, sources = gguf.get_tensor_name_map(architecture, blocks), collections.defaultdict(list)
    for key, entry in merged.items():
        module = _EXPERT.sub("", key).replace("language_model.", "").removesuffix(".weight")
        module = re.sub(r"^model\.(.*)\.block_sparse_moe\.experts", r"\1.feed_forward.experts", module)  # Mixtral
        name = names.get_name(module)
        if name and _PLAIN.fullmatch(name) and len(entry.shape) > 1 and entry.dtype in FLOATS:
            sources[name].append(entry)
    return sources


def _rows_in_file(tensor: gguf.ReaderTensor) -> Iterator[Tensor]:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    for start in range(0, len(rows), _ROWS):
        yield torch.from_numpy(np.array(gguf.dequantize(rows[start : start + _ROWS], tensor.tensor_type), np.float32))


def _rows_in_folder(parts: list[Stored], flip: bool) -> Iterator[Tensor]:
    for part in parts:
        tensor = part.read().mT if flip else part.read()
        yield from (rows.float() for rows in tensor.flatten(0, -2).split(_ROWS))


def _sketch(pieces: Iterable[Tensor], width: int) -> Tensor:
    """W^T W times a few random vectors, at unit length. It depends on every value, but not on the rows' order."""
    probes = torch.randn(width, _PROBES, generator=torch.Generator().manual_seed(0))
    total = torch.zeros(width, _PROBES)
    for rows in pieces:
        total += rows.T @ (rows @ probes)
    return total / total.norm().clamp(min=1e-30)
