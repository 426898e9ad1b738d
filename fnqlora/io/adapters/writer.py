"""Writing an adapter in PEFT's format."""

import dataclasses
import json
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from fnqlora.core import tree
from fnqlora.core.checks import checked_lora
from fnqlora.data import prompts
from fnqlora.io import files
from fnqlora.io.adapters import card, experts, peft_keys, tables
from fnqlora.io.adapters.reader import CONFIG, WEIGHTS
from fnqlora.io.export import processor_files
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.models.experts import Router
from fnqlora.models.layers import Linear
from fnqlora.models.lora_config import shortest
from fnqlora.models.model import Model, with_lora


def save_adapter(path: str | os.PathLike[str], model: Model, lora: TensorDict, tokenizer: Any = None) -> None:
    """Write a folder that PEFT loads, with the tokenizer and its chat template if one is passed.

    If the model was loaded with a placement, every rank calls this, and the first writes.
    """
    write_adapter(Path(path).expanduser(), model, lora, tokenizer, {})


def write_adapter(path: Path, model: Model, lora: TensorDict, tokenizer: Any, notes: dict[str, Any]) -> None:
    leaves = checked_lora(model, lora)
    if not model.ranks.is_main:
        return
    chat = tokenizer is not None and notes.get("chat", bool(tokenizer.chat_template))
    of_the_base = {"quantize": model.quantize, "matmul": model.matmul, "dtype": str(model.dtype).removeprefix("torch.")}
    notes = of_the_base | {"stop": stop_tokens(model, tokenizer, chat)} | notes
    notes |= {"vocab_size": model.vocab_size} if model.resized else {}
    of_tables, tensors = tables.to_peft(model, leaves)
    tensors = {
        peft_keys.PREFIX + key: x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, x in (tensors | _matrices(model, leaves)).items()
    }
    with files.staging_for(path) as folder:
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        (folder / CONFIG).write_text(json.dumps(_config(model) | of_tables, indent=2) + "\n")
        (folder / files.NOTES).write_text(json.dumps(notes, indent=2) + "\n")
        if not (path / card.NAME).exists() or card.is_ours(path / card.NAME):
            (folder / card.NAME).write_text(card.text("peft", model, notes), "utf-8")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        if "images" in notes and (source := getattr(tokenizer, "name_or_path", "")):
            processor_files.write(folder, Path(source), prompts.processor_keywords(notes))
        files.publish_into(folder, path)


def with_one_rank(model: Model, lora: TensorDict) -> tuple[Model, TensorDict]:
    """The same adapter without per-module ranks and alphas, since vLLM scales all modules alike.

    Zeros pad the smaller ranks, and each module's scale goes into its B.
    """
    if not (model.lora.rank_pattern or model.lora.alpha_pattern):
        return model, lora
    rank = max(model.configs[name].rank for name in model.targets)
    alpha = model.lora.effective_alpha
    settings = dataclasses.replace(model.lora, rank=rank, alpha=alpha, rank_pattern=(), alpha_pattern=())
    leaves = dict(checked_lora(model, lora))
    for name in model.targets:
        padding, factor = rank - model.configs[name].rank, model.configs[name].scale / settings.scale
        leaves[f"{name}.lora_A"] = nn.functional.pad(leaves[f"{name}.lora_A"], (0, 0, 0, padding))
        leaves[f"{name}.lora_B"] = nn.functional.pad(leaves[f"{name}.lora_B"] * factor, (0, padding))
    return with_lora(model, settings), tree.nest(leaves)


def _matrices(model: Model, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    stacks = model.skeleton.experts
    for name, leaf in leaves.items():
        module, _, slot = name.rpartition(".")
        if module not in stacks and slot.startswith("lora_"):
            tensors[peft_keys.to_key(model, name)] = leaf
    for module in (name for name in model.targets if name in stacks):
        tensors |= experts.to_peft(model, module, leaves[f"{module}.lora_A"], leaves[f"{module}.lora_B"])
    return tensors


def _config(model: Model) -> dict[str, Any]:
    skeleton, lora = model.skeleton, model.lora
    names, parameters = {name: skeleton.stock_module(name) for name in model.targets}, []
    for name in model.targets:  # PEFT adapts what is no linear layer as a parameter.
        router = isinstance(module := model.adaptable[name], Router) and not module.is_linear
        if router or name in skeleton.experts:
            names[name] += ".weight" if router else ""
            parameters.append(names[name])
    modules = [name for name in names.values() if name not in parameters]
    configs = {re.escape(stock): model.configs[name] for name, stock in names.items()}
    ranks = {name: config.rank for name, config in configs.items() if config.rank != lora.rank}
    alphas = {name: c.effective_alpha for name, c in configs.items() if c.effective_alpha != lora.effective_alpha}
    optional = {"target_parameters": parameters, "rank_pattern": ranks, "alpha_pattern": alphas}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.name,
        "revision": model.revision,
        "r": lora.rank,
        "lora_alpha": lora.effective_alpha,
        "lora_dropout": 0.0 if parameters else lora.dropout,  # PEFT has none for parameters, and refuses to load it.
        # In a mixture, PEFT would take a short name such as down_proj for the experts' too.
        "target_modules": modules if skeleton.experts else shortest(modules, skeleton.stock_names.every),
        "use_dora": lora.dora,
        "use_rslora": lora.rslora,
        "fan_in_fan_out": any(type(m) is Linear and m.transposed for m in skeleton.adaptable.values()),
        "bias": "none",
        "inference_mode": True,
    } | {name: value for name, value in optional.items() if value}
