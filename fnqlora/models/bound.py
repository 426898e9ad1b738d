"""The skeleton with its weights handed in once, for the many small passes of a generation."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.func import functional_call

from fnqlora.models import backbone, head, layers, seam
from fnqlora.models.cache import Cache
from fnqlora.models.skeleton import Site
from fnqlora.ops.packing import Layout

T = TypeVar("T")


def run(values: seam.Values, f: Callable[["Bound"], T]) -> T:
    """Call `f`, during which other threads cannot use the model."""
    bound, skeleton = Bound(values), values.model.skeleton
    sites = [site for site in (*skeleton.outer, *skeleton.blocks) if bound.at_hand(site)]
    tensors = {f"0.{path}": values.base.leaves[name] for name, path in skeleton.loose.items()}
    for number, site in enumerate(sites, 1):
        tensors |= {f"{number}.{path}": x for path, x in seam.bind(values, site, values.base.leaves).items()}
    adaptable = [module for site in sites for module in site.adaptable.values()]
    holder = _Calling([skeleton.backbone, *(site.seam.inner for site in sites)])

    with values.base.keep_gathered(), skeleton.lock:
        try:
            backbone.connect(values, bound.to_blocks)
            for site in sites:
                layers.configure(values.model.settings[site.name])
                extra = bound.to_blocks if site in skeleton.blocks else {}
                site.seam.handler = functools.partial(_call, site.seam.inner, extra)
            for module in adaptable:
                vars(module)["prepared"] = bound.prepared
            return functional_call(holder, tensors, (functools.partial(f, bound),), tie_weights=False)
        finally:
            backbone.disconnect(skeleton)
            for module in adaptable:
                vars(module).pop("prepared", None)
            bound.tell_rope(False)


class Bound:
    """A site whose weights have to be fetched is still handed them in each pass."""

    def __init__(self, values: seam.Values) -> None:
        self.values, self.model = values, values.model
        self.to_blocks: dict[str, Any] = {}
        self.prepared = layers.Prepared()
        site, children = self.model.skeleton.head, self.model.skeleton.backbone.children()
        self.logits: Callable[[Tensor], Tensor] = functools.partial(backbone.logits, values)
        if self.at_hand(site):
            self.logits = head.prepare_logits(self.model, seam.bind(values, site, values.base.leaves))
        self._ropes = [module for module in children if isinstance(module, layers.RopeByExample)]

    def at_hand(self, site: Site) -> bool:
        return not any(self.values.base.leaves[leaf].is_meta for leaf in site.leaves.values())

    def packed(self, tokens: Tensor, positions: Tensor, layout: Layout | None, cache: Cache) -> Tensor:
        """The final hidden state of each row. Without a layout, each is the next token of a sequence in the cache."""
        self.to_blocks |= {"packed_backend": self.model.backend, "packed_layout": layout, "packed_cache": cache}
        self.prepared.one_token_each = layout is None
        self.tell_rope(layout is None)
        return self.stock(input_ids=tokens[None], position_ids=positions[None], use_cache=False)[0][0]

    def stock(self, **inputs: Any) -> Any:
        return self.model.skeleton.backbone(**inputs)

    def tell_rope(self, one_token_each: bool) -> None:
        for rope in self._ropes:
            rope.one_token_each = one_token_each


class _Calling(nn.ModuleList):
    def forward(self, f: Callable[[], T]) -> T:
        return f()


def _call(module: nn.Module, extra: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs | extra)
