"""Where a vision tower's weights come from, when they are first needed."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.io.load import in_memory
from fnqlora.io.load.tensor_files import AGAIN
from fnqlora.io.load.weights import Weights, random_tensor
from fnqlora.models import stock
from fnqlora.models.model import Model
from fnqlora.models.vision.weights import TowerWeights


def in_files(model: Model, weights: Weights) -> TowerWeights | None:
    """`model` has the files' fingerprint."""
    config = model.skeleton.config
    read = functools.partial(_read_files, weights.folder, config, model.fingerprint)
    return TowerWeights(str(model.fingerprint), read) if stock.has_a_tower(config) else None


def of_a_module(model: Model, tensors: Mapping[str, Tensor]) -> TowerWeights | None:
    """They are copied, so that the module may change or go."""
    if not model.skeleton.tower_linears:
        return None
    held = {name: tensors[name].to("cpu", copy=True) for name in model.skeleton.tower.shapes if name in tensors}
    return TowerWeights(in_memory.of_values(held.values()), functools.partial(_like, model.name, held.get))


def at_random(model: Model) -> TowerWeights | None:
    return TowerWeights(str(model.fingerprint), _draw) if stock.has_a_tower(model.skeleton.config) else None


def _read_files(
    folder: Path, config: Any, fingerprint: str | None, shapes: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    weights = Weights(folder, config)
    if weights.fingerprint() != fingerprint:
        raise UserError(f"The files in {folder} have changed since the model was loaded. Load it again.")
    return _like(str(folder), lambda name: (source := weights.source(name)) and weights.load(source), shapes, device)


def _like(
    place: str, find: Callable[[str], Tensor | None], shapes: Mapping[str, Tensor], device: torch.device
) -> dict[str, Tensor]:
    found = {}
    for name, expected in shapes.items():
        if (x := find(name)) is None or x.shape != expected.shape:
            fault = "lacks the tensor" if x is None else "has another shape than its config says for"
            raise UserError(f"{place} {fault} {name}, of its vision tower. {AGAIN}")
        if x.isnan().any():  # Gemma 4's limits may be infinite.
            raise UserError(f"{name} in {place} holds values that are no numbers. {AGAIN}")
        found[name] = x.to(device, expected.dtype, copy=True)
    return found


def _draw(shapes: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: random_tensor(name, like, device) for name, like in shapes.items()}
