"""Checkpoints that are quantised already: how their tensors become leaves unchanged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.quantizers_utils import should_convert_module

from fnqlora.io.load.conversions import TensorGroup
from fnqlora.io.load.quantized import bitsandbytes, floats, kinds
from fnqlora.io.load.quantized.stored import MakeLeaf, Quantized, ReadStored
from fnqlora.io.load.tensor_files import Stored
from fnqlora.models import families, stock
from fnqlora.models.skeleton import Skeleton
from fnqlora.ops import formats


def expected(name: str, skeleton: Skeleton) -> dict[str, Tensor] | None:
    """The quantised leaves as the config describes them, for plans that are made before the weights are fetched."""
    if (kind := kinds.require_readable(name, skeleton.config)) is None:
        return None
    settings = kinds.settings_of(skeleton.config)
    skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert")

    def abstract(module: str) -> Tensor | None:
        weight, in_stack = skeleton.shapes[f"{module}.weight"], module in skeleton.experts
        if not all(should_convert_module(spelling, skipped) for spelling in (module, skeleton.stock_module(module))):
            return None
        if kind == "fp8":
            return formats.fp8.abstract(weight, settings.get("weight_block_size") or weight.shape)
        if kind == "mxfp4":
            return formats.mxfp4.abstract(weight) if in_stack else None
        nested = bool(settings.get("bnb_4bit_use_double_quant"))
        return None if in_stack else formats.bitsandbytes.abstract(weight, nested=nested)

    return {f"{module}.weight": leaf for module in skeleton.block_linears if (leaf := abstract(module)) is not None}


def find(name: str, stored: Mapping[str, Stored], config: Any) -> dict[str, Quantized]:
    """By the key that an ordinary checkpoint has for each."""
    if (kind := kinds.require_readable(name, config)) is None:
        return {}
    if kind == "fp8":
        return dict(floats.find_fp8(stored, kinds.settings_of(config).get("weight_block_size")))
    if kind == "mxfp4":
        return dict(floats.find_mxfp4(stored))
    modules = stock.outline(config).named_modules()
    ends = tuple(f"{path.partition('.')[2]}.weight" for path, m in modules if families.is_transposed_linear(m))
    return dict(bitsandbytes.find(stored, {key for key in stored if key.endswith(ends)}))


def unchanged(found: Mapping[str, Quantized], group: TensorGroup, transposed: bool) -> MakeLeaf | None:
    """What makes the leaf of a group's result from its stored codes, if it need not be decoded on the way.

    `transposed` says whether transformers holds that result as (in, out).
    """
    if not found.keys() >= group.keys.keys():
        return None
    keys, first = list(group.keys), found[next(iter(group.keys))]
    if group.converter is None:
        return first.leaves.get(transposed)
    if group.only_transposes and first.shape[-1] != first.shape[-2]:
        (result,) = group.convert(lambda key: torch.empty(first.shape, device="meta")).values()
        return first.leaves.get(transposed != (result.shape != first.shape))
    if not group.only_joins or transposed or any(len(found[key].shape) != 2 for key in keys):
        return None

    numbers = {key: torch.tensor([[number]]) for number, key in enumerate(keys)}
    (order,) = group.convert(numbers.__getitem__).values()

    def stacked(read: ReadStored) -> Tensor | None:
        pieces = [found[keys[number]].leaves[False](read) for number in order.flatten().tolist()]
        return formats.of(pieces[0]).stack(pieces)  # type: ignore[attr-defined]

    return stacked if order.shape[-1] == 1 else None
