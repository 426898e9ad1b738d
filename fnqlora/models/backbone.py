"""From tokens to hidden states through transformers' own code, and from those to logits."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from fnqlora.models import head, layers, seam
from fnqlora.models.skeleton import Skeleton
from fnqlora.models.vision import sight
from fnqlora.ops.packing import Layout


def hidden_states(
    values: seam.Values, tokens: Tensor, positions: Tensor, layout: Layout, images: Sequence[sight.Placed] = ()
) -> Tensor:
    """The final hidden state of each row, for examples laid end to end."""
    skeleton = values.model.skeleton
    if skeleton.packed:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        if skeleton.selects_keys:
            inputs["cu_seq_lens_q"] = layout.host_bounds[0].unique_consecutive().to(tokens.device, non_blocking=True)
        to_blocks: dict[str, Any] = {"packed_backend": values.model.backend}
        with _connected(values, to_blocks), sight.showing(values, images, inputs, layout) as (inputs, layout):
            to_blocks["packed_layout"] = layout
            return _run(values, inputs).squeeze(0)

    # The examples side by side, each padded at its end, where a causal model cannot see it.
    starts, ends = layout.host_bounds[0, :-1].long(), layout.host_bounds[0, 1:].long()
    starts, ends = starts[ends > starts], ends[ends > starts]
    grid = starts[:, None] + torch.arange(int((ends - starts).max()))
    real = (grid < ends[:, None]).flatten().nonzero()[:, 0].to(tokens.device, non_blocking=True)
    grid = grid.minimum(ends[:, None] - 1).to(tokens.device, non_blocking=True)
    values = values._replace(seeds={name: seeds[grid.flatten()] for name, seeds in values.seeds.items()})
    with _connected(values, {}):
        hidden = _run(values, {"input_ids": tokens[grid]})
    if values.router_logits:
        values.router_logits[:] = [logits[real] for logits in values.router_logits]
    return hidden.flatten(0, 1)[real]


def logits(values: seam.Values, hidden: Tensor) -> Tensor:
    site = values.model.skeleton.head
    return values.base.use(site.name, lambda w: head.logits(values.model, seam.bind(values, site, w), hidden))


def _run(values: seam.Values, inputs: dict[str, Any]) -> Tensor:
    skeleton = values.model.skeleton
    loose = {path: values.base.leaves[name] for name, path in skeleton.loose.items()}
    inputs = inputs | {"use_cache": False} | ({} if values.router_logits is None else {"output_router_logits": True})
    output = functional_call(skeleton.backbone, loose, (), inputs, tie_weights=False)
    if values.router_logits is not None:
        values.router_logits.extend(logits.flatten(0, -2) for logits in output.get("router_logits") or ())
    return output[0]


@contextlib.contextmanager
def _connected(values: seam.Values, to_blocks: Mapping[str, Any]) -> Iterator[None]:
    """While transformers' model can be called, with every seam connected to `values`."""
    with values.model.skeleton.lock:
        try:
            connect(values, to_blocks)
            yield
        finally:
            disconnect(values.model.skeleton)


def connect(values: seam.Values, to_blocks: Mapping[str, Any]) -> None:
    layers.configure(values.model.settings[values.model.skeleton.backbone_name])
    for site in values.model.skeleton.outer:
        site.seam.handler = functools.partial(seam.run_outer, values, site)
    for index, site in enumerate(values.model.skeleton.blocks):
        site.seam.handler = functools.partial(seam.run_block, values, index, to_blocks)


def disconnect(skeleton: Skeleton) -> None:
    for site in skeleton.sites:
        site.seam.handler = None
