"""Choosing a model's kernels: those that it has a use for, and that pass their trials at its own shapes."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from fnqlora.models import delta_net, fused
from fnqlora.models.model import Model
from fnqlora.ops import verify
from fnqlora.ops.trials import DECODED, DECODING, Shape

_FEW_TOKENS = (3,)  # enough for a kernel that takes each row alone
_TILE = 128  # the grouped matmul's largest
_TILE_OF_LOGITS = 1100  # which ends in a part of a vector, and of a GPU's span
_SOFTCAP = 2.0  # The trials' scores would never reach a model's own.


def checked(model: Model, warn: Callable[[str], None]) -> Model:
    """Each of the model's ranks calls this, and a kernel that is missing or fails on any of them is left out on all."""
    shapes = trial_shapes(model)
    backend = model.backend.only([kernel for kernel, trial in model.backend.KERNELS.items() if shapes.get(trial)])
    backend = backend.only(set.intersection(*model.ranks.all_gather(set(backend.kernels))))
    while True:  # Leaving a kernel out may bring another into use.
        by_rank = model.ranks.all_gather(verify.failures(backend, shapes, model.device, model.dtype))
        failures = {kernel: reason for found in by_rank for kernel, reason in found.items()}
        if not failures:
            return dataclasses.replace(model, backend=backend)
        backend = backend.without(failures)
        for reason in dict.fromkeys(failures.values()):
            names = ", ".join(kernel for kernel in failures if failures[kernel] == reason)
            warn(
                f"The fast path for {names} failed its check ({reason}), so a portable one is used. "
                "It is slower, and gives the same results. fnqlora check shows more."
            )


def trial_shapes(model: Model) -> dict[str, list[Shape]]:
    """By trial. Tokens and output rows are few, but widths, heads and experts are the model's."""
    skeleton, modules = model.skeleton, list(model.skeleton.backbone.modules())
    in_floats = tuple(format for format in model.formats if format in DECODED)
    common = Shape(rank=model.lora.rank, formats=in_floats)

    def of_widths(widths: Any, **changes: Any) -> list[Shape]:
        return [common._replace(width=width, **changes) for width in sorted(set(widths))]

    linears = [skeleton.adaptable[name] for name in skeleton.block_linears]
    inputs, outputs = [m.in_features for m in linears], [m.out_features for m in linears]
    heads = _attention_shapes(model, modules)
    shapes = {
        "norm": of_widths((len(m.weight) for m in modules if isinstance(m, fused.Norm)), lengths=_FEW_TOKENS),
        "gate": of_widths(inputs, lengths=_FEW_TOKENS),
        "dropout": of_widths(inputs, lengths=_FEW_TOKENS),
        "softmax": [Shape(_FEW_TOKENS, width=_TILE_OF_LOGITS, softcap=_SOFTCAP if skeleton.logit_softcap else 0.0)],
        "rope": [shape._replace(lengths=_FEW_TOKENS) for shape in heads],
        "matmul": of_widths(inputs),
        "few-rows": of_widths(inputs),
        "few-experts": _expert_shapes(model, common)[:1],
        "choose": [Shape()],
        "replay": [Shape()] if skeleton.packed else [],
        "attention": [shape._replace(prefix=prefix) for shape in heads for prefix in (0, 40)],
        "cached-attention": heads,
        "delta-rule": [Shape(head_dim=m.key_dim) for m in modules if isinstance(m, delta_net.GatedDeltaNet)][:1],
    }
    shapes |= {format: [DECODING] for format in in_floats}
    if model.matmul == "int8":
        shapes["to-int8"] = of_widths([*inputs, skeleton.head_shape[1]])
    elif "int8" not in model.formats:
        return shapes | {"grouped-matmul": _expert_shapes(model, common)}
    of_stacks = (size for stack in skeleton.experts.values() for size in (stack.in_features, stack.out_features))
    grouped = [*_expert_shapes(model, common), *of_widths(of_stacks, lengths=(5, 1, 3))]
    return shapes | {"int8": of_widths([*inputs, *outputs], lengths=(33,)), "grouped-int8": grouped}


def _expert_shapes(model: Model, common: Shape) -> list[Shape]:
    """As many experts as the model has, and a short run of them, each cut down to one tile."""
    sizes = {
        (count, min(stack.in_features, _TILE), min(stack.out_features, _TILE))
        for stack in model.skeleton.experts.values()
        for count in (common.experts, max(common.experts, stack.experts))
    }
    return [
        common._replace(lengths=(count + 70, 1, 9), experts=count, width=width, out_features=rows)
        for count, width, rows in sorted(sizes)
    ]


def _attention_shapes(model: Model, modules: list[Any]) -> list[Shape]:
    """With two key heads, and as many query heads for each as the model has."""
    if not model.skeleton.packed:
        return []
    config = model.config
    kinds = {
        (dim, vars(module).get("num_key_value_groups") or 1, hasattr(module, "sinks"))
        for module in modules
        if isinstance(dim := vars(module).get("qk_head_dim") or vars(module).get("head_dim"), int)
    }
    kinds = kinds or {(config.hidden_size // config.num_attention_heads, 1, False)}
    softcap = _SOFTCAP if getattr(config, "attn_logit_softcapping", None) else 0.0
    windows = (0, 20) if getattr(config, "sliding_window", None) else (0,)
    return [
        Shape(heads=2 * groups, head_dim=dim, window=window, softcap=softcap, sinks=sinks)
        for (dim, groups, sinks), window in itertools.product(sorted(kinds), windows)
    ]
