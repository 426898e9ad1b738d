"""Calling one site with explicit weights. Gathering, rematerialisation and compilation attach here."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fnqlora import devices
from fnqlora.models import compiled, families, layers, vocabulary
from fnqlora.models.base import Base
from fnqlora.models.experts import Router
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site
from fnqlora.ops import formats

Operands = Mapping[str, Mapping[str, Tensor]]  # by module, then by name, such as lora_A


class Values(NamedTuple):
    """All that one forward pass hands to the sites."""

    model: Model
    base: Base
    lora: Operands
    seeds: Mapping[str, Tensor]  # for dropout, by module
    router_logits: list[Tensor] | None = None  # If it is a list, the pass adds each layer's, by row.


def bind(values: Values, site: Site, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The site's tensors by their paths inside it. For the compiler, a weight becomes its plain parts."""
    tensors = {site.paths[name]: weights[leaf] for name, leaf in site.leaves.items()}
    for name, module in site.adaptable.items():
        prefix, operands = site.paths[name] and f"{site.paths[name]}.", values.lora.get(name, {})
        weight = tensors[f"{prefix}weight"]
        if isinstance(module, Router):
            if operands:
                tensors[f"{prefix}weight"] = (weight + operands["lora_B"] @ operands["lora_A"]).to(weight.dtype)
            continue
        if values.model.compile:
            tensors |= {prefix + key: part for key, part in formats.named_parts(weight).items()}
        for key, operand in operands.items():
            tensors[prefix + key] = operand
        if name in values.seeds:
            tensors[f"{prefix}seeds"] = values.seeds[name]
    return _as_table(values.model, site.name, tensors) if site.name in values.model.skeleton.tables else tensors


def _as_table(model: Model, name: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The embedding's or the head's tensors, for the model's vocabulary. Without an adapter, new rows are means."""
    stored, entries = model.skeleton.head_shape[0], model.vocab_size
    if "trained_bias" in tensors:
        tensors["bias"] = tensors.pop("trained_bias")
    if "rows" in tensors:
        tensors["row_tokens"] = model.row_tokens[name]
    elif entries > stored:
        tensors["rows"] = vocabulary.starting_rows(tensors["weight"], range(stored, entries)).to(model.device)
        tensors["row_tokens"] = model.row_tokens[name][stored - entries :]
        tensors |= {"bias": vocabulary.starting_rows(tensors["bias"], range(entries))} if "bias" in tensors else {}
    if entries < stored:
        tensors |= {key: tensors[key][:entries] for key in ("weight", "bias") if key in tensors}
    return tensors


def run_outer(values: Values, site: Site, *args: Any, **kwargs: Any) -> Any:
    return values.base.use(
        site.name,
        lambda weights: _call(values.model, site, site.seam.inner, bind(values, site, weights), args, kwargs),
        in_backward=isinstance(site.seam.inner, layers.Linear),
    )


def run_block(
    values: Values, index: int, extra: Mapping[str, Any], hidden: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    model = values.model
    site, training = model.skeleton.blocks[index], torch.is_grad_enabled()
    compilable = not (site.recurrent or model.skeleton.selects_keys)  # These loop over the examples.
    compilable &= getattr(extra.get("packed_layout"), "ahead", None) is None
    compilable &= values.router_logits is None  # transformers' hooks note them.
    kwargs |= extra
    # The block gets copies of these as they are now, so that a recomputation neither sees nor overwrites later ones.
    shared = families.shared_between_blocks(kwargs)
    before = {name: dict(mapping) for name, mapping in shared.items()}

    def inner(tensors: dict[str, Tensor], hidden: Tensor) -> tuple[Any, dict[str, Any]]:
        copies = {name: dict(mapping) for name, mapping in before.items()}
        module = site.seam.inner
        if model.compile and training and hidden.shape[1] <= layers.MLP_SLICE and compilable:
            module = compiled.Compiled(module)
        return _call(model, site, module, tensors, (hidden, *args), kwargs | copies), copies

    def with_weights(weights: Mapping[str, Tensor]) -> Any:
        # The checkpoint goes around the functional_call, with the tensors captured. Inside it, it would
        # recompute after they were swapped back, and the gradients would be silently wrong.
        run: Callable[..., Any] = functools.partial(inner, bind(values, site, weights))
        if training and index < model.remat:
            with _on_host() if "activations" in model.offload else contextlib.nullcontext():
                output, changed = checkpoint(run, hidden, **layers.CHECKPOINT)
        else:
            output, changed = run(hidden)
        for name, mapping in shared.items():
            mapping.update(changed[name])
        return output

    return values.base.use(site.name, with_weights)


def _call(model: Model, site: Site, module: nn.Module, tensors: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
    if module is not site.seam.inner:
        tensors = {f"inner.{path}": tensor for path, tensor in tensors.items()}
    with model.skeleton.lock:
        layers.configure(model.settings[site.name])
        return functional_call(module, tensors, args, kwargs, tie_weights=False)


def _on_host() -> torch.autograd.graph.saved_tensors_hooks:
    """Keep a checkpoint's input in host memory. Both copies are in stream order, so nothing waits."""

    def pack(x: Tensor) -> tuple[Tensor, torch.device]:
        host = devices.host_buffer(x.shape, x.dtype, x.device)
        return host.copy_(x.detach(), non_blocking=True), x.device

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda s: s[0].to(s[1], non_blocking=True))
