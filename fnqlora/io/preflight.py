"""Trying the fast paths that a model will take, before its weights are read, and turning off those that fail."""

import warnings
from collections.abc import Callable

from fnqlora.models.model import Model
from fnqlora.ops import fast, verify


def choose_paths(model: Model, warn: Callable[[str], None] = warnings.warn) -> None:
    """Each of the model's ranks calls this, and a path that fails on any of them is off on all."""
    sizes = _attention_sizes(model)
    while True:  # Turning a path off may bring another into use.
        own = dict(verify.failures(sizes, model.device, model.dtype))
        failures = {path: why for found in model.ranks.everyone(own) for path, why in found.items()}
        if not failures:
            return
        fast.turn_off(failures, model.device)
        for reason in dict.fromkeys(failures.values()):
            paths = ", ".join(path for path, why in failures.items() if why == reason)
            warn(
                f"The fast path for {paths} failed its check ({reason}), so a portable one is used. "
                "It is slower, and gives the same results. fnqlora check shows more."
            )


def _attention_sizes(model: Model) -> list[verify.Size]:
    """Tiny inputs with the model's own heads, on which a kernel's limits depend."""
    if not model.skeleton.packed:
        return []
    config, modules = model.config, model.skeleton.backbone.modules()
    dims = {dim for module in modules if isinstance(dim := vars(module).get("head_dim"), int)}
    softcap = float(getattr(config, "attn_logit_softcapping", None) or 0)
    windows = (0, 20) if getattr(config, "sliding_window", None) else (0,)
    return [
        verify.Size(head_dim=dim, window=window, softcap=softcap, prefix=prefix)
        for dim in sorted(dims or [config.hidden_size // config.num_attention_heads])
        for window in windows
        for prefix in (0, 40)
    ]
