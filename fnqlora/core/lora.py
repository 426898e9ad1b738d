"""Making an adapter, and folding one into a weight."""

import functools
from collections.abc import Mapping

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import keys, tree
from fnqlora.core.checks import checked_base
from fnqlora.models import vocabulary
from fnqlora.models.base import Base
from fnqlora.models.layers import Embedding
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site
from fnqlora.ops import formats, linear


def init_lora(key: Tensor, model: Model, base: TensorDict | Base) -> TensorDict:
    """An adapter that changes nothing yet, with PEFT's distributions, the same on every device and rank.

    A linear layer has A uniform in +-1/sqrt(in) and B zero. An embedding has A zero and B normal.
    DoRA's magnitudes start as the norms of the base's rows.
    Trained rows start as the base's, and new ones at their mean.
    """
    source, generator = checked_base(model, base, to_run=model.lora.dora), keys.generator(key)
    leaves = {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in model.lora_shapes.items()}
    modules = model.adaptable
    for name in model.targets:
        if isinstance(modules[name], Embedding):
            leaves[f"{name}.lora_B"].normal_(generator=generator)
        else:
            bound = modules[name].in_features ** -0.5
            leaves[f"{name}.lora_A"].uniform_(-bound, bound, generator=generator)
    leaves = {name: leaf.to(model.device) for name, leaf in leaves.items()}

    def set_magnitude(name: str, weight: Tensor) -> None:
        weight = weight.to(model.device).T if isinstance(modules[name], Embedding) else weight
        a, b = leaves[f"{name}.lora_A"], leaves[f"{name}.lora_B"]  # B A is still 0.
        leaves[f"{name}.lora_magnitude"] = linear.row_norms(model.backend, formats.frozen(weight), a, b)

    def set_magnitudes(site: Site, weights: Mapping[str, Tensor]) -> None:
        for name in site.adaptable.keys() & model.targets:
            set_magnitude(name, weights[site.leaves[f"{name}.weight"]])

    def set_rows(site: Site, weights: Mapping[str, Tensor]) -> None:
        tokens = {"rows": model.trained_rows[site.name].tokens, "trained_bias": range(model.vocab_size)}
        for operand, stored in ("rows", "weight"), ("trained_bias", "bias"):
            if f"{site.name}.{operand}" in leaves:
                table = weights[site.leaves[f"{site.name}.{stored}"]]
                leaves[f"{site.name}.{operand}"] = vocabulary.starting_rows(table, tokens[operand]).to(model.device)

    for site in model.skeleton.sites:
        if model.lora.dora:
            source.use(site.name, functools.partial(set_magnitudes, site))
        if site.name in model.trained_rows:
            source.use(site.name, functools.partial(set_rows, site))
    for name in model.tower_targets if model.lora.dora else ():
        set_magnitude(name, model.read_tower()[f"{name}.weight"])
    return source.place_adapter(tree.nest(leaves))


def merge_(weight: Tensor, a: Tensor, b: Tensor, scale: float, magnitude: Tensor | None) -> None:
    """Fold an adapter into a float32 (out, in) weight, or a stack of experts, in place."""
    if a.ndim == 3:
        weight.view(len(a), -1, weight.shape[1]).baddbmm_(b, a, alpha=scale)
    else:
        weight.addmm_(b, a, alpha=scale)
    if magnitude is not None:
        weight *= (magnitude / weight.norm(dim=1).clamp(min=1e-12))[:, None]
