"""PEFT's names for an adapter's tensors. They follow the modules of the checkpoint's own class, as vLLM expects."""

import re

from torch import Tensor

from fnqlora.models import families
from fnqlora.models.layers import Embedding
from fnqlora.models.model import Model

_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude)(?:_vector)?(?:\.weight)?")


def stock_name(model: Model, module: str) -> str:
    skeleton = model.skeleton
    if module == skeleton.head.name:
        return skeleton.stock_names.head
    return skeleton.stock_names.backbone + module.removeprefix(skeleton.backbone_name)


def to_key(model: Model, leaf: str) -> str:
    module, _, part = leaf.rpartition(".lora_")
    name = _PREFIX + stock_name(model, module)
    if part == "magnitude":
        return f"{name}.lora_magnitude_vector"
    embedding = isinstance(model.skeleton.adaptable[module], Embedding)
    return f"{name}.lora_embedding_{part}" if embedding else f"{name}.lora_{part}.weight"


def from_key(model: Model, key: str, tensor: Tensor) -> tuple[str, str | None]:
    """The adapter's leaf that the tensor is, or the base's that it copies. Or else why it is neither."""
    skeleton, name = model.skeleton, key.removeprefix(_PREFIX)
    if match := _KEY.fullmatch(name):
        if (module := _ours(model, match[1])) is None:
            return "", _why_unknown(model, match[1])
        own, axis = skeleton.adaptable[module], -1 if match[2] == "A" else 0
        size = own.in_features if match[2] == "A" else own.out_features
        if tensor.ndim and tensor.shape[axis] != size:
            return "", _why_other_size(model, module, size)
        return f"{module}.lora_{match[2]}", None

    path, _, attribute = name.replace(".base_layer.", ".").rpartition(".")
    owners = {n: leaf for site in (*skeleton.outer, skeleton.head) for n, leaf in site.leaves.items()}
    if (leaf := owners.get(f"{(module := _ours(model, path))}.{attribute}")) is None:
        return "", "a whole weight that was trained beside the adapter, which fnqlora does not implement"
    shape = skeleton.shapes[leaf].shape
    return leaf, None if tensor.shape == shape else _why_other_size(model, str(module), tuple(shape))


def _ours(model: Model, name: str) -> str | None:
    """A module, under any of the prefixes that classes and versions of transformers have given it."""
    skeleton = model.skeleton
    if name == skeleton.head.name or f"{name}." in families.HEAD_PREFIXES:
        return skeleton.head.name
    prefixes = f"{skeleton.backbone_name}.", f"{skeleton.stock_names.backbone}.", *families.BACKBONE_PREFIXES
    inside = (f"{skeleton.backbone_name}.{name.removeprefix(prefix)}" for prefix in prefixes if name.startswith(prefix))
    return next((candidate for candidate in inside if candidate in skeleton.adaptable), None)


def _why_unknown(model: Model, name: str) -> str:
    names = model.skeleton.stock_names
    beside = [n.removeprefix("model.") for n in names.every if not f"{n}.".startswith(f"{names.backbone}.")]
    tower = name.removeprefix("model.").partition(".")[0]
    if tower in beside and tower not in names.backbone.split("."):
        return "which adapts a part outside the text model, such as a vision tower. Only the text model is run here"
    return f"but {model.name} has no linear layer or embedding {name} among its {len(model.skeleton.blocks)} blocks"


def _why_other_size(model: Model, module: str, size: object) -> str:
    table = module == model.skeleton.head.name or isinstance(model.skeleton.adaptable[module], Embedding)
    cause = (
        "Its vocabulary may have been resized, which fnqlora does not implement"
        if table
        else "Its base had other sizes"
    )
    return f"where {model.name} calls for {size}. {cause}"
