"""Reading an adapter in PEFT's format."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import tree
from fnqlora.core.checks import check_leaves
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapters import experts, peft_keys, tables
from fnqlora.models.layers import Embedding
from fnqlora.models.lora_config import ALL_LINEAR, DENSE_LINEAR, LoraConfig, shortest
from fnqlora.models.model import Model, with_lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BESIDE = ("new_embeddings.safetensors", "non_lora_trainables.bin")  # vLLM's and LLaVA's
_MERGE = "Merge that adapter into its model with PEFT, and train on the result."
# Settings that we follow, or that do not bear on what the tensors compute. Any other must be unset.
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "fan_in_fan_out", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision"),
    *("auto_mapping", "peft_version", "inference_mode", "megatron_core", "qalora_group_size", "eva_config"),
    *("rank_pattern", "alpha_pattern", "target_parameters", "modules_to_save", "trainable_token_indices"),
    *("ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
}
_ALLOWED = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base's weights
}


def adapter_folder(path: Path) -> Path:
    """A finished run's, or else the path itself."""
    return path / "adapter" if (path / "adapter" / CONFIG).exists() else path


def load_adapter(path: str | os.PathLike[str], model: Model) -> tuple[Model, TensorDict]:
    """A PEFT LoRA folder as `model` with the adapter's settings, and the full adapter on its device."""
    path = adapter_folder(Path(path).expanduser())
    if not (path / CONFIG).exists():
        raise UserError(f"{path} has no {CONFIG}. Pass the folder of a PEFT adapter, or of a finished run.")
    config = files.read_json(path / CONFIG)
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _ALLOWED.get(name, ()):
            raise UserError(f"{path / CONFIG} sets {name}={value!r}, which fnqlora does not implement. {_MERGE}")

    if beside := [path / name for name in _BESIDE if (path / name).exists()]:
        raise UserError(f"{beside[0]} holds further trained weights, which fnqlora cannot use. {_MERGE}")
    notes, tensors = files.read_notes(path), _read_tensors(path)
    try:
        model, leaves = _interpret(model, config, tensors, notes.get("vocab_size"))
    except UserError as error:
        made_for = config.get("base_model_name_or_path")
        same = not made_for or Path(made_for).name.lower() == Path(model.name).name.lower()
        origin = f" {_MERGE}" if same else f" It was made for {made_for}."
        raise UserError(f"The adapter in {path} cannot be used: {str(error).removesuffix('.')}.{origin}") from error
    model = dataclasses.replace(model, stop=(*model.stop, *notes.get("stop", ())))
    leaves = {name: leaf.to(model.device, torch.float32).contiguous() for name, leaf in leaves.items()}
    check_leaves(f"adapter in {path}", leaves, model.lora_shapes)
    if bad := [name for name, leaf in leaves.items() if not leaf.isfinite().all()]:
        raise UserError(f"{bad[0]} in {path} holds values that are not finite. Use an earlier checkpoint.")
    return model, tree.nest(leaves)


def _interpret(
    model: Model, config: dict[str, Any], tensors: dict[str, Tensor], vocab_size: int | None
) -> tuple[Model, dict[str, Tensor]]:
    """The tensors say what is adapted, and the config how."""
    tensors = {key.removeprefix(peft_keys.PREFIX): x for key, x in tensors.items()}
    tensors, renamed = experts.from_peft(model, config, tensors)
    leaves, pieces, origins = {}, {}, {}
    for key, tensor in tensors.items():
        if piece := tables.piece(model, config, key):
            pieces[piece] = tensor
            continue
        leaf, spelled = peft_keys.from_key(model, key, tensor)
        if leaf in leaves:
            raise UserError(f"it holds {leaf} twice, under two spellings")
        leaves[leaf] = tensor
        origins[leaf.rpartition(".")[0]] = renamed.get(spelled, experts.Origin((spelled,)))
    if not leaves:
        raise UserError("it holds no LoRA weights")

    sizes = (leaves[leaf].shape[axis] for leaf, axis in peft_keys.by_token(model).items() if leaf in leaves)
    of_tables, rows = tables.settings_and_rows(model, config, pieces, set(origins), next(sizes, vocab_size))
    settings = dataclasses.replace(_settings(model, config, origins), **of_tables)
    model = dataclasses.replace(model, lora=settings)
    return model, leaves | tables.leaves(model, pieces, rows)


def _settings(model: Model, config: dict[str, Any], origins: dict[str, experts.Origin]) -> LoraConfig:
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    targets, vision = _targets(model, list(origins))
    settings = LoraConfig(
        rank=rank,
        alpha=None if alpha == 2 * rank else alpha,
        dropout=config.get("lora_dropout") or 0.0,
        targets=targets,
        vision=vision,
        dora=bool(config.get("use_dora")),
        rslora=bool(config.get("use_rslora")),
        rank_pattern=config.get("rank_pattern") or (),
        alpha_pattern=config.get("alpha_pattern") or (),
    )

    def rank_and_alpha(lora: LoraConfig, parts: int = 1) -> tuple[int, float]:
        return lora.rank * parts, lora.effective_alpha * parts ** (0.5 if lora.rslora else 1)

    wanted = {}
    for module, (names, parts) in origins.items():
        found = {rank_and_alpha(settings.of_module(_as_targeted(config, name)), parts) for name in names}
        layer = model.skeleton.adaptable.get(module)
        transposed = isinstance(layer, Embedding) or getattr(layer, "transposed", False)
        if transposed and _as_targeted(config, names[0]) != names[0]:
            raise UserError(f"its target_parameters name the weight of {module}, which is not stored as (out, in)")
        if len(found) > 1:
            raise UserError(f"the experts of {module} differ in rank or alpha")
        wanted[module] = found.pop()
    configs = dataclasses.replace(model, lora=settings).configs
    if all(rank_and_alpha(configs[module]) == pair for module, pair in wanted.items()):
        return settings
    # The patterns go by names that are not ours, so each module gets one of its own.
    ranks = {re.escape(module): its_rank for module, (its_rank, _) in wanted.items() if its_rank != rank}
    alphas = {re.escape(module): its_alpha for module, (_, its_alpha) in wanted.items() if its_alpha != alpha}
    return dataclasses.replace(settings, rank_pattern=ranks, alpha_pattern=alphas)


def _as_targeted(config: dict[str, Any], module: str) -> str:
    """The name that PEFT's patterns see: the weight's, if that was targeted as a parameter."""
    weight = f"{module}.weight"
    return weight if peft_keys.is_target_parameter(config, weight) else module


def _targets(model: Model, names: list[str]) -> tuple[tuple[str, ...], bool]:
    """`targets` and `vision`."""
    of_the_text = [name for name in names if name in model.skeleton.adaptable]
    others = [name for name in names if name not in model.skeleton.adaptable]
    if not (of_the_text and others):
        return _text_targets(model, of_the_text) if of_the_text else tuple(others), False
    whole = set(model.skeleton.tower.linears)
    covered = whole if whole <= set(others) else set()
    return (*_text_targets(model, of_the_text), *(name for name in others if name not in covered)), bool(covered)


def _text_targets(model: Model, names: list[str]) -> tuple[str, ...]:
    skeleton = model.skeleton
    dense = {name for name in skeleton.block_linears if name not in skeleton.experts}
    keywords = {ALL_LINEAR: set(skeleton.block_linears), DENSE_LINEAR: dense}
    keyword = [word for word, covered in keywords.items() if covered <= set(names)][:1]
    covered = keywords[keyword[0]] if keyword else set()
    rest = [name for name in names if name not in covered]
    targets = (*keyword, *shortest(rest, list(skeleton.adaptable)))
    exact = set(with_lora(model, LoraConfig(targets=targets)).targets) == set(names)  # gate_proj may name experts too
    return targets if exact else (*keyword, *rest)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    pickled = path / "adapter_model.bin"
    try:
        if pickled.exists() and not (path / WEIGHTS).exists():
            return torch.load(pickled, map_location="cpu", weights_only=True)
        return safetensors.torch.load((path / WEIGHTS).read_bytes())
    except Exception as error:  # each format fails in its own ways
        raise UserError(f"The adapter's weights in {path} cannot be read ({error}). Copy them again.") from error
