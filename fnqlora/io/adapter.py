"""Adapters in PEFT's format."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import tree
from fnqlora.core.checks import check_leaves, checked_lora
from fnqlora.errors import UserError, warn
from fnqlora.io import adapter_keys, files, hub, load
from fnqlora.io.tokenizer import stop_tokens
from fnqlora.io.weights import Weights
from fnqlora.models.lora_config import ALL_LINEAR, LoraConfig
from fnqlora.models.model import Model, matching

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BESIDE = ("new_embeddings.safetensors", "non_lora_trainables.bin")  # vLLM's and LLaVA's
_MERGE = "Merge that adapter into its model with PEFT, and train on the result."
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
    write_adapter(Path(path), model, lora, tokenizer, {})


def write_adapter(path: Path, model: Model, lora: TensorDict, tokenizer: Any, notes: dict[str, Any]) -> None:
    leaves = checked_lora(model, lora)
    if not model.ranks.first:
        return
    chat = tokenizer is not None and notes.get("chat", bool(tokenizer.chat_template))
    notes = {"quantize": model.quantize, "stop": stop_tokens(model, tokenizer, chat)} | notes
    targets = tuple(adapter_keys.stock_name(model, name) for name in model.targets)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "r": model.lora.rank,
        "lora_alpha": model.lora.effective_alpha,
        "lora_dropout": model.lora.dropout,
        "target_modules": _shortest(targets, model.skeleton.stock_names.every),
        "use_dora": model.lora.dora,
        "use_rslora": model.lora.rslora,
        "fan_in_fan_out": bool(model.skeleton.transposed),
        "bias": "none",
        "inference_mode": True,
    }
    tensors = {adapter_keys.to_key(model, name): leaf.detach().cpu().contiguous() for name, leaf in leaves.items()}
    with files.staging(path.parent, path) as folder:
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        (folder / files.NOTES).write_text(json.dumps(notes, indent=2) + "\n")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        files.publish_into(folder, path)


def load_adapter(path: str | os.PathLike[str], model: Model) -> tuple[Model, TensorDict]:
    """A PEFT LoRA folder as `model` with the adapter's settings, and the full adapter on its device."""
    path = Path(path)
    path = path / "adapter" if (path / "adapter" / CONFIG).exists() else path
    if not (path / CONFIG).exists():
        raise UserError(f"{path} has no {CONFIG}. Pass the folder of a PEFT adapter, or of a finished run.")
    config = files.read_json(path / CONFIG)
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise UserError(f"{path / CONFIG} sets {name}={value!r}, which fnqlora does not implement. {_MERGE}")

    if beside := [path / name for name in _BESIDE if (path / name).exists()]:
        raise UserError(f"{beside[0]} holds further trained weights, which fnqlora cannot use. {_MERGE}")
    leaves, modules = _leaves(path, model, config.get("base_model_name_or_path")), model.skeleton.adaptable
    names = tuple(dict.fromkeys(name.rpartition(".")[0] for name in leaves))
    blocks = model.skeleton.block_linears
    targets = _shortest(names, tuple(modules))
    if set(blocks) <= set(names):
        targets = [ALL_LINEAR, *_shortest(tuple(n for n in names if n not in blocks), tuple(modules))]
    settings = LoraConfig(
        rank=config.get("r", 8),
        alpha=config.get("lora_alpha", 8),
        dropout=config.get("lora_dropout") or 0.0,
        targets=tuple(targets),
        dora=bool(config.get("use_dora")),
        rslora=bool(config.get("use_rslora")),
    )
    if settings.alpha == 2 * settings.rank:
        settings = dataclasses.replace(settings, alpha=None)
    model = dataclasses.replace(model, lora=settings, stop=(*model.stop, *files.read_notes(path).get("stop", ())))
    check_leaves(f"adapter in {path}", leaves, model.lora_shapes)
    if bad := [name for name, leaf in leaves.items() if not leaf.isfinite().all()]:
        raise UserError(f"{bad[0]} in {path} holds values that are not finite. Use an earlier checkpoint.")
    return model, tree.nest(leaves)


def _leaves(path: Path, model: Model, made_for: str | None) -> dict[str, Tensor]:
    same = not made_for or Path(made_for).name.lower() == Path(model.name).name.lower()
    origin = "" if same else f" It was made for {made_for}."
    leaves = {}
    for key, tensor in _read_tensors(path).items():
        name, fault = adapter_keys.from_key(model, key, tensor)
        if fault:
            raise UserError(f"{path} holds {key} {tuple(tensor.shape)}, {fault}.{origin}")
        if name in leaves:
            raise UserError(f"{path} holds {name} twice, under two spellings. Keep one.")
        if name in model.skeleton.shapes:
            _check_unchanged(path, model, name, tensor)
        else:
            leaves[name] = tensor.to(model.device, torch.float32)
    if not leaves:
        raise UserError(f"{path} holds no LoRA weights. Save the adapter again.")
    return leaves


def _check_unchanged(path: Path, model: Model, leaf: str, copy: Tensor) -> None:
    """PEFT also saves the embedding and the head when it adapts one of them, whether or not they were trained."""
    if load.has_random_weights(model) or not (os.path.isabs(model.name) or model.revision):
        warn(f"{path} holds a copy of {leaf}, which is not read, and cannot be compared with the base's.")
        return
    weights = Weights(hub.folder(model.name, model.revision, weights=True))
    stored = weights.read(weights.keys(model.skeleton)[leaf])
    loaded_as = copy.dtype, torch.bfloat16, torch.float16
    if not any(torch.equal(stored.to(dtype).to(copy.dtype), copy) for dtype in loaded_as):
        raise UserError(f"{path} holds a {leaf} that differs from the base's, which fnqlora cannot use. {_MERGE}")


def _read_tensors(path: Path) -> dict[str, Tensor]:
    pickled = path / "adapter_model.bin"
    try:
        if pickled.exists() and not (path / WEIGHTS).exists():
            return torch.load(pickled, map_location="cpu", weights_only=True)
        return safetensors.torch.load((path / WEIGHTS).read_bytes())
    except Exception as error:  # each format fails in its own ways
        raise UserError(f"The adapter's weights in {path} cannot be read ({error}). Copy them again.") from error


def _shortest(names: tuple[str, ...], among: tuple[str, ...]) -> list[str]:
    """Last components where they select nothing more, such as a vision tower's layers; else full names."""
    chosen = set(names)
    exact = {s for s in {name.rpartition(".")[2] for name in names} if set(matching(s, among)) <= chosen}
    return sorted({short if (short := name.rpartition(".")[2]) in exact else name for name in names})
