"""Finding a template's tokens that the base has never learned, and that the adapter does not train either."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fnqlora.core.checks import checked_base
from fnqlora.data import Dataset
from fnqlora.io.load.loader import UnreadBase
from fnqlora.models import vocabulary
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Site

_ITEMS, _PEERS = 200, 1024  # how many are looked at
Use = Callable[[Mapping[str, Tensor]], list[int]]  # of leaves that include a table


def in_the_files(base: UnreadBase, dataset: Dataset) -> list[int]:
    """Before the base is read, so that their rows can be made trainable."""
    model, weights = base.model, base.weights
    if weights is None:
        return []

    def use(site: Site, f: Use) -> list[int]:
        leaf = site.leaves[f"{site.name}.weight"]
        return f({leaf: weights.read_leaf(model, leaf, weights.sources(model.skeleton)[leaf], torch.device("cpu"))})

    return sorted({token for tokens in _find(model, dataset, use).values() for token in tokens})


def warning(model: Model, base: Any, dataset: Dataset) -> str | None:
    """For an adapter whose leaves are settled. Every rank calls this."""
    placed = checked_base(model, base)
    found = _find(model, dataset, lambda site, f: placed.use(site.name, f, in_backward=False))
    if not (tokens := sorted({token for tokens in found.values() for token in tokens})):
        return None
    return (
        f"The data has the tokens {names(dataset, tokens)}, whose embeddings look untrained in this model, and are "
        f"frozen. It may never learn to read or write them. Start a new adapter with `trainable_tokens={tokens}`, "
        "which the command line does unasked, or pass `template='plain'`."
    )


def names(dataset: Dataset, tokens: Sequence[int]) -> str:
    return ", ".join(map(repr, dataset.tokenizer.convert_ids_to_tokens(list(tokens))))


def _find(model: Model, dataset: Dataset, use: Callable[[Site, Use], list[int]]) -> dict[str, list[int]]:
    """By table."""
    added = getattr(dataset.tokenizer, "added_tokens_decoder", {})
    examples = [example for item in dataset.select(range(min(_ITEMS, len(dataset)))) for example in item]
    read = np.concatenate([example.input_ids for example in examples])
    written = np.concatenate([example.input_ids[example.mask] for example in examples])
    read = read[read != getattr(model.skeleton.config, "image_token_id", None)]  # whose row is never used
    uses = {model.skeleton.embedding: read, model.skeleton.head.name: written}

    found = {}
    for site, used in ((site, uses[site.name]) for site in model.skeleton.sites if site.name in uses):
        leaf, tokens = site.leaves[f"{site.name}.weight"], np.intersect1d(used, list(added)).astype(int).tolist()
        trained = model.trained_rows[site.name].tokens if site.name in model.trained_rows else ()
        tokens = [token for token in tokens if token not in trained]
        if tokens and site.name not in model.targets and len(model.skeleton.shapes[leaf]) > max(tokens):
            found[site.name] = use(site, functools.partial(_untrained, leaf, tokens))
    return found


def _untrained(leaf: str, tokens: list[int], weights: Mapping[str, Tensor]) -> list[int]:
    """Such a row is near zero, or is the same as other spare ones, or as the mean that it was filled with."""
    table = weights[leaf]
    ends = sorted({*range(min(_PEERS, len(table))), *range(max(0, len(table) - _PEERS), len(table)), *tokens})
    rows, peers = table[tokens].float(), table[ends].float()
    usual = table[:: max(1, len(table) // _PEERS)].float().norm(dim=1).median()
    mean = vocabulary.mean_row(table)
    distances = torch.cdist(rows, torch.cat([peers, mean[None]]), compute_mode="donot_use_mm_for_euclid_dist")
    twins = (distances < 0.01 * usual).sum(1) > 1  # Each is among the peers itself.
    untrained = twins | (rows.norm(dim=1) < 0.05 * usual)
    return [token for token, flag in zip(tokens, untrained.tolist(), strict=True) if flag]
