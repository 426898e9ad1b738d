"""The head under an adapter, which may add B A to it, replace some of its rows, and resize it.

The adapter's gradient needs the logits again, so in training each tile of tokens and vocabulary is recomputed in
backward. The head is read once for each tile's worth of tokens, however large the vocabulary.
"""

import bisect
import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fnqlora import compat
from fnqlora.models import layers
from fnqlora.models.model import Model
from fnqlora.models.prepared import Prepared
from fnqlora.ops import custom, formats, linear, logprobs, rowwise

Tensors = dict[str, Tensor]  # the head's tensors, as `seam.bind` gives them, or those of a run of its entries


def logits(model: Model, head: Tensors, hidden: Tensor) -> Tensor:
    """Some families leave the hidden states in float32."""
    raw = _product(model, hidden.to(model.dtype), head.get("lora_A"), head.get("seeds"), head, model.vocab_size)
    return _finished(model, head, raw)


def prepare_logits(model: Model, head: Tensors, prepared: Prepared) -> Callable[[Tensor], Tensor]:
    """`logits` for many calls with a few rows, as in generation. The head's tensors may be changed in place."""
    trained, backend = len(head.get("rows", ())), model.for_products
    if trained == model.vocab_size:
        return functools.partial(logits, model, head)
    weight = backend.for_many_reads(head["weight"])
    layer, scaling = linear.Layer(formats.frozen(weight), len(weight)), {}
    if not trained:
        layer = layer._replace(a=head.get("lora_A"), b=head.get("lora_B"))
        scaling = {"lora_magnitude": head.get("lora_magnitude")}
    product = prepared.projection("head", backend, lambda: ([scaling], [layer]), weight.shape[1], model.dtype)

    def finished(hidden: Tensor) -> Tensor:
        if custom.traced(hidden):
            return logits(model, head, hidden)
        x = hidden.to(model.dtype)
        raw = product(x)
        if trained:
            raw = _with_trained_rows(model, x, head.get("lora_A"), None, head, model.vocab_size, raw)
        return _finished(model, head, raw)

    return finished


def _finished(model: Model, head: Tensors, raw: Tensor) -> Tensor:
    raw = raw + head["bias"].to(raw.dtype) if "bias" in head else raw
    return logprobs.finish_logits(raw, model.skeleton.logit_scale, model.skeleton.logit_softcap)


def target_logprobs(model: Model, head: Tensors, hidden: Tensor, seeds: Tensor | None, targets: Tensor) -> Tensor:
    rows, columns = logprobs.tile_shape(model.device, len(hidden))
    edges = [*range(0, model.vocab_size, columns), model.vocab_size]
    tiles = list(zip(_tiles(model, head, edges), pairwise(edges), strict=True))
    # In float32, so that their gradients are summed over the tiles in float32.
    hidden, a = hidden.float(), head["lora_A"].float() if "lora_A" in head else None

    results = []
    for i in (slice(start, start + rows) for start in range(0, max(1, len(hidden)), rows)):
        score = functools.partial(_score, model, hidden[i], a, None if seeds is None else seeds[i])
        score = score if compat.transforms() else functools.partial(checkpoint, score, **layers.CHECKPOINT)
        scores = (score(tile, stop - start, targets[i] - start) for tile, (start, stop) in tiles)
        picked, sums = zip(*scores, strict=True)
        results.append(torch.stack(picked).sum(0) - torch.stack(sums).logsumexp(0))
    return torch.cat(results)


def _tiles(model: Model, head: Tensors, edges: list[int]) -> list[Tensors]:
    """The runs of entries between the edges. Where the vocabulary has grown, a run's `weight` is short or empty."""
    sizes = [stop - start for start, stop in pairwise(edges)]
    by_entry: dict[str, Any] = {
        name: head[name].split(sizes) for name in ("bias", "lora_B", "lora_magnitude") if name in head
    }
    by_entry["weight"] = head["weight"].tensor_split(edges[1:-1])
    if "rows" in head:
        tokens = model.trained_rows[model.skeleton.head.name].tokens[-len(head["rows"]) :]
        counts = [bisect.bisect_left(tokens, b) - bisect.bisect_left(tokens, a) for a, b in pairwise(edges)]
        by_entry["rows"] = head["rows"].split(counts)
        by_entry["row_tokens"] = (head["row_tokens"] % edges[1]).split(counts)
    return [dict(zip(by_entry, parts, strict=True)) for parts in zip(*by_entry.values(), strict=True)]


def _score(
    model: Model, hidden: Tensor, a: Tensor | None, seeds: Tensor | None, tile: Tensors, size: int, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The logit of each target that is in the tile, or else 0, and the log-sum-exp of the tile's logits."""
    raw = _product(model, hidden.to(model.dtype), None if a is None else a.to(model.dtype), seeds, tile, size).float()
    raw = raw + tile["bias"] if "bias" in tile else raw
    logits = logprobs.finish_logits(raw, model.skeleton.logit_scale, model.skeleton.logit_softcap)
    column = targets.clamp(0, size - 1)
    return torch.where(column == targets, logits.gather(1, column[:, None])[:, 0], 0.0), logits.logsumexp(1)


def _product(model: Model, x: Tensor, a: Tensor | None, seeds: Tensor | None, tile: Tensors, size: int) -> Tensor:
    """The logits of `size` entries, before the bias."""
    frozen, rate = linear.Layer(formats.frozen(tile["weight"]), len(tile["weight"])), model.lora.dropout
    backend = model.for_products
    if not len(tile.get("rows", ())):
        layer = frozen._replace(a=a, b=tile.get("lora_B"), seeds=seeds)
        if "lora_magnitude" in tile:
            return layers.dora(backend, x, [layer], [tile["lora_magnitude"]], rate)
        return linear.project(backend, x, [layer], rate)

    stored = linear.project(backend, x, [frozen]) if len(tile["rows"]) < size else None
    return _with_trained_rows(model, x, a, seeds, tile, size, stored)


def _with_trained_rows(
    model: Model, x: Tensor, a: Tensor | None, seeds: Tensor | None, tile: Tensors, size: int, stored: Tensor | None
) -> Tensor:
    """`stored` has the logits of the base's own rows, unless all of those are replaced."""
    raw = x @ tile["rows"].to(x.dtype).T
    if stored is not None:
        stored = torch.nn.functional.pad(stored, (0, size - stored.shape[1]))
        raw = stored.index_copy(1, tile["row_tokens"], raw.to(stored.dtype))
    if a is None:
        return raw
    dropped = x if seeds is None else rowwise.dropout(model.for_products, x, seeds[None], model.lora.dropout)[0]
    return raw + dropped @ a.T @ tile["lora_B"].T
