"""Adapters in PEFT's format."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import tree
from fnqlora.core.checks import check_leaves, checked_lora
from fnqlora.errors import UserError
from fnqlora.io import files, hub
from fnqlora.models.layers import Embedding
from fnqlora.models.lora_config import ALL_LINEAR, LoraConfig
from fnqlora.models.model import Model, matching, with_lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude)(?:_vector)?(?:\.weight)?")
# Settings that we follow, or that do not bear on what the tensors compute. Any other must be unset.
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "fan_in_fan_out", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision"),
    *("auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base's weights
}


def save_adapter(path: str | os.PathLike[str], model: Model, lora: TensorDict, tokenizer: Any = None) -> None:
    """Write a folder that PEFT loads, with the tokenizer and its chat template if one is passed.

    If the model was loaded with a placement, every rank calls this, and the first writes.
    """
    leaves = checked_lora(model, lora)
    if not model.ranks.first:
        return
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "r": model.lora.rank,
        "lora_alpha": model.lora.effective_alpha,
        "lora_dropout": model.lora.dropout,
        "target_modules": _shortest(model.targets, model.skeleton.module_names),
        "use_dora": model.lora.dora,
        "use_rslora": model.lora.rslora,
        "fan_in_fan_out": bool(model.skeleton.transposed),
        "bias": "none",
        "inference_mode": True,
    }
    modules = model.skeleton.adaptable
    tensors = {_peft_key(modules, name): leaf.detach().cpu().contiguous() for name, leaf in leaves.items()}
    path = Path(path)
    with files.staging(path.parent, path) as folder:
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        files.publish_into(folder, path)


def load_adapter(path: str | os.PathLike[str], model: Model) -> tuple[Model, TensorDict]:
    """A PEFT LoRA folder as `model` with the adapter's settings, and the full adapter on its device."""
    path = Path(path)
    path = path / "adapter" if (path / "adapter" / CONFIG).exists() else path
    if not (path / CONFIG).exists():
        raise UserError(f"{path} has no {CONFIG}. Pass the folder of a PEFT adapter, or of a finished run.")
    config = hub.read_json(path / CONFIG)
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise UserError(
                f"{path / CONFIG} sets {name}={value!r}, which fnqlora does not implement. "
                "Merge that adapter into its model with PEFT, and train on the result."
            )

    leaves, modules = {}, model.skeleton.adaptable
    for key, tensor in _read_tensors(path).items():
        name = key.removeprefix(_PREFIX)
        if (match := _KEY.fullmatch(name)) and match[1] in modules:
            leaves[f"{match[1]}.lora_{match[2]}"] = tensor.to(model.device, torch.float32)
        elif not _is_copy_of_table(model, name, tensor):
            raise UserError(
                f"{path} holds {key} {tuple(tensor.shape)}, which is no adapter of a module of {model.name}. "
                f"It was made for {config.get('base_model_name_or_path') or 'another model'}."
            )
    names = tuple(dict.fromkeys(name.rpartition(".")[0] for name in leaves))
    blocks = model.skeleton.block_linears
    targets = _shortest(names, tuple(modules))
    if set(blocks) <= set(names):
        targets = [ALL_LINEAR, *_shortest(tuple(n for n in names if n not in blocks), tuple(modules))]
    settings = LoraConfig(
        rank=config.get("r", 8),
        alpha=config.get("lora_alpha", 8),
        dropout=config.get("lora_dropout", 0.0),
        targets=tuple(targets),
        dora=bool(config.get("use_dora")),
        rslora=bool(config.get("use_rslora")),
    )
    if settings.alpha == 2 * settings.rank:
        settings = dataclasses.replace(settings, alpha=None)
    model = with_lora(model, settings)
    check_leaves(f"adapter in {path}", leaves, model.lora_shapes)
    if bad := [name for name, leaf in leaves.items() if not leaf.isfinite().all()]:
        raise UserError(f"{bad[0]} in {path} holds values that are not finite. Use an earlier checkpoint.")
    return model, tree.nest(leaves)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    pickled = path / "adapter_model.bin"
    try:
        if pickled.exists() and not (path / WEIGHTS).exists():
            return torch.load(pickled, map_location="cpu", weights_only=True)
        return safetensors.torch.load((path / WEIGHTS).read_bytes())
    except Exception as error:  # each format fails in its own ways
        raise UserError(f"The adapter's weights in {path} cannot be read ({error}). Copy them again.") from error


def _is_copy_of_table(model: Model, name: str, tensor: Tensor) -> bool:
    """PEFT also saves the frozen embedding and head when it adapts one of them."""
    skeleton, name = model.skeleton, name.replace(".base_layer.", ".")
    owners = {n: leaf for site in (*skeleton.outer, skeleton.head) for n, leaf in site.leaves.items()}
    return name in owners and tensor.shape == skeleton.shapes[owners[name]].shape


def _peft_key(modules: dict[str, Any], leaf: str) -> str:
    module, _, part = leaf.rpartition(".lora_")
    if part == "magnitude":
        return f"{_PREFIX}{module}.lora_magnitude_vector"
    embedding = isinstance(modules[module], Embedding)
    return f"{_PREFIX}{module}.lora_embedding_{part}" if embedding else f"{_PREFIX}{module}.lora_{part}.weight"


def _shortest(names: tuple[str, ...], among: tuple[str, ...]) -> list[str]:
    """Last components where they select nothing more, such as a vision tower's layers; else full names."""
    chosen = set(names)
    exact = {s for s in {name.rpartition(".")[2] for name in names} if set(matching(s, among)) <= chosen}
    return sorted({short if (short := name.rpartition(".")[2]) in exact else name for name in names})
