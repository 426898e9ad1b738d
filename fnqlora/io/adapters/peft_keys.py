"""PEFT's names for an adapter's tensors. They follow the modules of the checkpoint's own class, as vLLM expects."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.models import families
from fnqlora.models.layers import Embedding
from fnqlora.models.lora_config import matching
from fnqlora.models.model import Model

PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude)(?:_vector)?(?:\.weight)?")


def to_key(model: Model, leaf: str) -> str:
    module, _, part = leaf.rpartition(".lora_")
    name = model.skeleton.stock_module(module)
    if part == "magnitude":
        return f"{name}.lora_magnitude_vector"
    embedding = isinstance(model.adaptable[module], Embedding)
    return f"{name}.lora_embedding_{part}" if embedding else f"{name}.lora_{part}.weight"


def from_key(model: Model, key: str, tensor: Tensor) -> tuple[str, str]:
    """The adapter's leaf that the tensor is, and its module as the key spells it."""
    skeleton, found = model.skeleton, f"it holds {key} {tuple(tensor.shape)}"
    if not (match := _KEY.fullmatch(key)):
        raise UserError(
            f"{found}, a whole weight that was trained beside the adapter, which fnqlora does not implement"
        )
    if (module := our_name(model, match[1]) or _in_the_tower(model, match[1])) is None:
        raise UserError(f"{found}, {_why_unknown(model, match[1])}")
    leaf, slot = f"{module}.lora_{match[2]}", "lora_A" if match[2] == "A" else "lora_B"
    layer = skeleton.adaptable.get(module) or skeleton.tower_linears[module]
    wanted = layer.adapter_shapes(-1)[slot][: 1 if match[2] == "magnitude" else None]
    fits = len(wanted) == tensor.ndim and all(n in (-1, m) for n, m in zip(wanted, tensor.shape, strict=True))
    if not fits and leaf not in by_token(model):
        sizes = ", ".join("rank" if n < 0 else str(n) for n in wanted)
        raise UserError(f"{found}, where {model.name} calls for ({sizes}). Its base had other sizes")
    return leaf, match[1]


def is_target_parameter(config: Mapping[str, Any], name: str) -> bool:
    return any(matching(target, [name]) for target in config.get("target_parameters") or ())


def by_token(model: Model) -> dict[str, int]:
    """The leaves that have an axis as long as the vocabulary, and that axis."""
    embedding, head = model.skeleton.tables
    return {f"{embedding}.lora_A": 1, f"{head}.lora_B": 0, f"{head}.lora_magnitude": 0}


def our_name(model: Model, name: str) -> str | None:
    """A module, under any of the prefixes that classes and versions of transformers have given it."""
    skeleton = model.skeleton
    if name in (skeleton.head.name, skeleton.stock_names.head) or f"{name}." in families.HEAD_PREFIXES:
        return skeleton.head.name
    prefixes = f"{skeleton.backbone_name}.", f"{skeleton.stock_names.backbone}.", *families.BACKBONE_PREFIXES
    inside = (f"{skeleton.backbone_name}.{name.removeprefix(prefix)}" for prefix in prefixes if name.startswith(prefix))
    return next((candidate for candidate in inside if candidate in skeleton.adaptable), None)


def _in_the_tower(model: Model, name: str) -> str | None:
    """Versions of transformers differ in the levels around a tower."""

    def bare(module: str) -> str:
        return module.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")

    return next((module for module in model.skeleton.tower_linears if bare(module) == bare(name)), None)


def _why_unknown(model: Model, name: str) -> str:
    names = model.skeleton.stock_names
    beside = [n.removeprefix("model.") for n in names.every if not f"{n}.".startswith(f"{names.backbone}.")]
    tower = name.removeprefix("model.").partition(".")[0]
    if tower in beside and tower not in names.backbone.split("."):
        return "which adapts a part outside the text model that is no linear layer of its tower"
    return f"but {model.name} has no linear layer or embedding {name} among its {len(model.skeleton.blocks)} blocks"
