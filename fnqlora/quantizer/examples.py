"""Which examples a base is calibrated on, and which others it is then measured on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fnqlora.core.batch import Batch, pack, shared_length
from fnqlora.data import Dataset, Example
from fnqlora.errors import UserError
from fnqlora.models.vision.image import Image, identity

_MEASURED_TOKENS = 2048
_SHARING = 8  # With their shared prefixes counted in full, the examples have at most this many times the tokens.


class _Drawn(NamedTuple):
    example: Example
    images: tuple[Image, ...]
    identity: np.ndarray


def choose(dataset: Dataset, held_out: Dataset | None, tokens: int, seed: int, share: bool) -> tuple[Batch, Batch]:
    """About `tokens` of `dataset` to calibrate on. To measure on, `held_out`, or else other rows of `dataset`."""
    random = np.random.RandomState(seed % 2**32)  # NumPy keeps this stream stable.
    seen: set[bytes] = set()
    distinct = _distinct(dataset, random, seen)
    if held_out:
        calibrated = _first(distinct, tokens, share)
        measured = _first(_distinct(held_out, random, seen), _MEASURED_TOKENS, share)
    else:  # Of little data, a fifth is measured on.
        pool = _first(distinct, max(tokens + _MEASURED_TOKENS, 5 * _MEASURED_TOKENS), share)
        measured = _first(pool[: -(-len(pool) // 5)], _MEASURED_TOKENS, share)
        calibrated = _first(pool[len(measured) :], tokens, share)
    if not (calibrated and measured):
        raise UserError("The data has no row to measure on that is not calibrated on. Pass more, or other, rows.")
    return _packed(calibrated, share), _packed(measured, share)


def _distinct(dataset: Dataset, random: np.random.RandomState, seen: set[bytes]) -> Iterator[_Drawn]:
    """In a random order, those not yet `seen`. Of a preference pair, the chosen one."""
    for example, images in ((dataset[item][0], dataset.images(item)) for item in random.permutation(len(dataset))):
        if (ids := identity(example.input_ids, images)).tobytes() not in seen:
            seen.add(ids.tobytes())
            yield _Drawn(example, images, ids)


def _first(examples: Iterable[_Drawn], tokens: int, share: bool) -> list[_Drawn]:
    """Whole ones, up to the one that reaches so many tokens. A prefix that they share counts once."""
    chosen: list[_Drawn] = []
    computed = in_full = 0
    for drawn in examples:
        ids = drawn.identity
        computed += len(ids) - max((shared_length(ids, other.identity) for other in chosen if share), default=0)
        in_full += len(ids)
        chosen.append(drawn)
        if computed >= tokens or in_full >= _SHARING * tokens:
            break
    return chosen


def _packed(chosen: list[_Drawn], share: bool) -> Batch:
    """Bare prompts have no targets, and are measured on all their tokens."""
    examples, images, _ = zip(*chosen, strict=True)
    masks = [x.mask for x in examples] if examples[0].mask.any() else None
    return pack([x.input_ids for x in examples], masks, share_prefixes=share, images=images)
