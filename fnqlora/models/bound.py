"""The skeleton with its weights handed in once, for the many small passes of a generation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.func import functional_call

from fnqlora import compat
from fnqlora.models import backbone, head, layers, seam
from fnqlora.models.cache import Cache
from fnqlora.models.model import Model
from fnqlora.models.prepared import Prepared, own_copy
from fnqlora.models.skeleton import Site
from fnqlora.models.vision import sight
from fnqlora.ops.packing import Layout

T = TypeVar("T")


class Bound:
    """It serves one base, and any values of one adapter: what a pass reads keeps its address in each `run`.

    A site whose weights have to be fetched is still handed them in each pass.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.all_at_hand = model, True
        self.logits: Callable[[Tensor], Tensor]
        self._values: seam.Values | None = None  # during a run
        self._to_blocks: dict[str, Any] = {}
        self._prepared = Prepared()
        self._held: dict[tuple[str, str], Tensor] = {}  # by site and path
        children = model.skeleton.backbone.children()
        self._ropes = [module for module in children if isinstance(module, layers.RopeByExample)]

    def run(self, values: seam.Values, f: Callable[[], T]) -> T:
        """Call `f`, during which other threads cannot use the model."""
        skeleton, leaves = self.model.skeleton, values.base.leaves
        sites = [site for site in skeleton.sites if not any(leaves[leaf].is_meta for leaf in site.leaves.values())]
        self.all_at_hand = len(sites) == len(skeleton.sites)
        if skeleton.head in sites:
            of_head = self._bind(values, sites.pop())
            if not hasattr(self, "logits"):
                self.logits = head.prepare_logits(self.model, of_head, self._prepared)
        else:
            self.logits = functools.partial(backbone.logits, values)

        tensors = {f"0.{path}": leaves[name] for name, path in skeleton.loose.items()}
        for number, site in enumerate(sites, 1):
            tensors |= {f"{number}.{path}": x for path, x in self._bind(values, site).items()}
        adaptable = [module for site in sites for module in site.adaptable.values()]
        holder = layers.Calling([skeleton.backbone, *(site.seam.inner for site in sites)])

        def refreshed() -> T:
            self._prepared.refresh()
            return f()

        with values.base.keep_gathered(), skeleton.lock:
            try:
                self._values = values
                backbone.connect(values, self._to_blocks)
                for site in sites:
                    layers.configure(self.model.settings[site.name])
                    extra = self._to_blocks if site in skeleton.blocks else {}
                    site.seam.handler = functools.partial(_call, site.seam.inner, extra)
                for module in adaptable:
                    vars(module)["prepared"] = self._prepared
                return functional_call(holder, tensors, (refreshed,), tie_weights=False)
            finally:
                self._values = None
                backbone.disconnect(skeleton)
                for module in adaptable:
                    vars(module).pop("prepared", None)
                self._tell_rope(False)

    def packed(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: Layout | None,
        cache: Cache,
        images: Sequence[sight.Placed] = (),
    ) -> Tensor:
        """The final hidden state of each row. Without a layout, each is the next token of a sequence in the cache."""
        self._prepared.one_token_each = layout is None
        self._tell_rope(layout is None)
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        with sight.showing(self._values, images, inputs, layout) as (inputs, layout):  # type: ignore[arg-type]
            self._to_blocks |= {"packed_backend": self.model.backend, "packed_layout": layout, "packed_cache": cache}
            return self.model.skeleton.backbone(**inputs, use_cache=False)[0][0]

    def stock(self, tokens: Tensor, **state: Any) -> Any:
        """transformers' output for one sequence's next tokens, over its own cache."""
        self._prepared.one_token_each = len(tokens) == 1
        return self.model.skeleton.backbone(input_ids=tokens[None], use_cache=True, **state)

    def _bind(self, values: seam.Values, site: Site) -> dict[str, Tensor]:
        """The adapter's tensors that a pass reads as they are, such as an embedding's, are held here."""
        tensors = seam.bind(values, site, values.base.leaves)
        stored = {site.paths[name]: values.base.leaves[leaf] for name, leaf in site.leaves.items()}
        linears = {site.paths[name] for name, module in site.adaptable.items() if isinstance(module, layers.Linear)}
        for path, x in tensors.items():
            is_prepared = path.rpartition(".")[0] in linears and site is not self.model.skeleton.head
            if is_prepared or (path in stored and compat.are_aliases(x, stored[path])):
                continue
            held = self._held.get((site.name, path))
            tensors[path] = self._held[site.name, path] = own_copy(x) if held is None else held.copy_(x)
        return tensors

    def _tell_rope(self, one_token_each: bool) -> None:
        for rope in self._ropes:
            rope.one_token_each = one_token_each


def _call(module: nn.Module, extra: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs | extra)
