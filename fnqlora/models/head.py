"""Log-probabilities under a head that has an adapter of its own.

The adapter's gradient needs the logits again, so each tile of tokens and vocabulary is recomputed in backward.
The head is read once for each tile's worth of tokens, however large the vocabulary.
"""

import functools

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fnqlora import compat
from fnqlora.models import layers
from fnqlora.models.model import Model
from fnqlora.ops import formats, linear, logprobs


def target_logprobs(
    model: Model, head: dict[str, Tensor], hidden: Tensor, seeds: Tensor | None, targets: Tensor
) -> Tensor:
    """`head` holds the tensors of a `layers.Linear`, by slot."""
    rows, columns = logprobs.tile_shape(model.device, len(hidden))
    by_entry = {slot: x.split(columns) for slot, x in head.items() if slot != "lora_A"}
    tiles = [dict(zip(by_entry, parts, strict=True)) for parts in zip(*by_entry.values(), strict=True)]
    # In float32, so that their gradients are summed over the tiles in float32.
    hidden, a = hidden.float(), head["lora_A"].float()

    results = []
    for i in (slice(start, start + rows) for start in range(0, max(1, len(hidden)), rows)):
        score = functools.partial(_score, model, hidden[i], a, None if seeds is None else seeds[i])
        score = score if compat.transforms() else functools.partial(checkpoint, score, **layers.CHECKPOINT)
        picked, sums = zip(*(score(tile, targets[i] - n * columns) for n, tile in enumerate(tiles)), strict=True)
        results.append(torch.stack(picked).sum(0) - torch.stack(sums).logsumexp(0))
    return torch.cat(results)


def _score(
    model: Model, hidden: Tensor, a: Tensor, seeds: Tensor | None, tile: dict[str, Tensor], targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The logit of each target that is in the tile, or else 0, and the log-sum-exp of the tile's logits."""
    x, size, skeleton = hidden.to(model.dtype), len(tile["weight"]), model.skeleton
    layer = linear.Layer(formats.frozen(tile["weight"]), size, a.to(model.dtype), tile["lora_B"], seeds)
    if model.lora.dora:
        raw = layers.dora(x, [layer], [tile["lora_magnitude"]], model.lora.dropout)
    else:
        raw = linear.project(x, [layer], model.lora.dropout)
    raw = raw.float() + tile["bias"] if "bias" in tile else raw.float()
    logits = logprobs.finish_logits(raw, skeleton.logit_scale, skeleton.logit_softcap)
    column = targets.clamp(0, size - 1)
    return torch.where(column == targets, logits.gather(1, column[:, None])[:, 0], 0.0), logits.logsumexp(1)
