"""What is held out, by each row's content. So equal rows fall on one side, and more rows move none."""

import numpy as np

from fnqlora.data.dataset import Dataset
from fnqlora.errors import UserError


def split(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """The rest, and about `fraction` of the items. Neither is empty.

    Rows about one picture fall on one side, so that those held out are unseen.
    """
    keys = dataset.keys[:, 0]
    if dataset.has_images and len(np.unique(of_images := dataset.image_facts[:, 4].astype(np.uint64))) > 1:
        keys = np.where(of_images > 0, of_images, keys)
    draws = _uniform(keys, seed)
    held = (draws < fraction) | (draws == draws.min())
    held &= draws < draws.max()
    if not held.any():
        raise UserError(
            f"`eval_fraction={fraction}` leaves no example to train on: {dataset.stats.sources[0]} has only one that "
            "differs from the others. Add rows, or pass `eval_path`."
        )
    return dataset.select(np.flatnonzero(~held)), dataset.select(np.flatnonzero(held))


def without(dataset: Dataset, *held_out: Dataset) -> Dataset:
    """Those items that have neither the content nor the tokens of one that is held out."""
    if not held_out:
        return dataset
    overlap = np.isin(dataset.keys, np.concatenate([part.keys for part in held_out])).any(axis=1)
    if overlap.all():
        raise UserError(
            f"Every row of {', '.join(dataset.stats.sources)} is also held out, and held-out rows are never trained "
            "on. Hold out other rows, or a share of these with `eval_fraction`."
        )
    return dataset.remove(np.asarray(overlap), "also held out")


def by_position(dataset: Dataset, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """The split of a run whose record had format 1 or 2."""
    size = max(1, round(fraction * len(dataset)))
    order = np.random.RandomState(seed % 2**32).permutation(len(dataset))  # NumPy keeps this stream stable.
    return dataset.select(np.sort(order[size:])), dataset.select(np.sort(order[:size]))


def _uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64. Runs are split again when they resume, so this must never change."""
    x = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x ^ (x >> np.uint64(31))) >> np.uint64(11)) / 2.0**53
