"""Examples packed end to end, without padding between them."""

import bisect
import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.errors import UserError
from fnqlora.models.vision import image, sight

LEAST_SHARED = 4  # a shorter prefix does not repay gathering keys and values


class Batch(NamedTuple):
    """A tree of tensors on the CPU, made by `pack`. Each field is by row, by example or by target.

    A row is a token that the model computes. Without shared prefixes, those are the examples' tokens end to end.
    """

    tokens: Tensor
    """By row: its token."""
    positions: Tensor
    """By row: its position in its example, from 0."""
    ids: Tensor
    """By row, although `pack(ids=)` is by example: the id of the row's example. Dropout is drawn from it."""
    bounds: Tensor
    """(2, examples + 1): where each example's own rows begin, and where its tokens would without sharing."""
    rows: Tensor
    """With shared prefixes, the row of each token of each example. Otherwise empty."""
    groups: Tensor
    """By example: equal numbers belong together, as a preference pair does. -1 is padding."""
    target_rows: Tensor
    """By target: the row that predicts it. Without shared prefixes, that is its row of `apply`'s logits."""
    target_tokens: Tensor
    """By target: its token."""
    target_weights: Tensor
    """By target: 1, or 0 for padding."""
    target_examples: Tensor
    """By target: the index of its example in this batch."""
    extras: dict[str, Tensor] = {}  # noqa: RUF012
    """By example: float32 values for a loss of your own, by name. They are 0 for padding."""
    images: tuple[sight.Placed, ...] = ()
    """By image: its example, its positions there, and its pixels or its features."""


class Extra(Tensor):
    """Values on the host that join the tensors of any device, as Python's numbers do.

    A batch is made without a model, so this is what lets one loss serve inside a step and outside, on every device.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        others = [x for x in compat.pytree_leaves((args, kwargs)) if isinstance(x, Tensor) and not isinstance(x, cls)]
        if all(x.is_cpu and not x.is_floating_point() for x in others):  # Indexed or masked, they are still extras.
            return super().__torch_function__(func, types, args, kwargs)
        in_place = re.fullmatch(r"\w*[^_]_|__(i\w+|setitem)__", func.__name__)
        with compat.without_subclass_hooks():
            device = next((x.device for x in others if not x.is_cpu), None)
            if device and not (in_place and isinstance(args[0], cls)):  # A copy must not be changed in its place.
                args, kwargs = compat.pytree_map_only(cls, lambda x: x.to(device), (args, kwargs))
            return func(*args, **kwargs or {})


def pack(
    sequences: Sequence[Any],
    masks: Sequence[Any] | None = None,
    *,
    ids: Sequence[int] | None = None,
    groups: Sequence[int] | None = None,
    pad_to: int | None = None,
    share_prefixes: bool = False,
    extras: Mapping[str, Any] | None = None,
    images: Sequence[Any] | None = None,
) -> Batch:
    """Pack sequences of token ids into one batch.

        pack([[1, 5, 9, 2], [1, 7, 2]], masks=[[0, 0, 1, 1], [0, 1, 1]])

    Args:
        masks: 1 marks a target. The default is every token; an example's first is never one.
        ids: one for each example. Dropout is drawn from them, so give each example of a step its own.
            The default counts from 0.
        groups: equal numbers mark examples that belong together, such as a preference pair.
        pad_to: pads with weightless tokens to this many, so that batches have one shape and stack.
        share_prefixes: computes a beginning that several examples have in common only once.
        extras: by name, a number for each example. A loss reads them from `batch.extras`.
        images: for each example, what a dataset's `images(item)` gives.
    """
    examples = [integers(s, f"sequences[{i}]") for i, s in enumerate(sequences)]
    if not examples:
        raise UserError("There is nothing to pack. Pass at least one sequence of token ids.")
    for name, values in ("masks", masks), ("ids", ids), ("groups", groups), ("lists of images", images):
        if values is not None and len(values) != len(examples):
            raise UserError(f"There are {len(values)} {name} for {len(examples)} sequences. Pass one each.")
    names, labels = (
        np.arange(len(examples)) if values is None else integers(values, name)
        for name, values in (("ids", ids), ("groups", groups))
    )
    targets = [_targets(e, None if masks is None else masks[i], i) for i, e in enumerate(examples)]
    counts = [len(t) for t in targets]
    columns = {name: _numbers(values, name, len(examples)) for name, values in (extras or {}).items()}

    if pad_to is not None:
        spare = pad_to - sum(map(len, examples))
        if spare < 0 or share_prefixes:
            raise UserError(
                f"pad_to={pad_to} must be at least the {pad_to - spare} tokens packed, and share_prefixes must be off."
            )
        examples += [np.zeros(spare, np.int64)] + [np.zeros(0, np.int64)] * (pad_to - len(examples))
        names, labels = _pad(names, len(examples), 0), _pad(labels, len(examples), -1)

    shown = [*(images or ()), *[()] * (len(examples) - len(images or ()))]
    paths, computed = _rows(list(map(image.identity, examples, shown)), share_prefixes)
    lengths = [len(e) for e in examples]
    placed = sight.place(examples, shown, [length - n for length, n in zip(lengths, computed, strict=True)])
    target_count = sum(counts) if pad_to is None else pad_to
    fields = (
        np.concatenate([e[len(e) - n :] for e, n in zip(examples, computed, strict=True)]),
        np.concatenate([np.arange(end - n, end) for end, n in zip(lengths, computed, strict=True)]),
        np.repeat(names, computed),
        np.cumsum([[0, *computed], [0, *lengths]], 1, dtype=np.int32),
        np.concatenate(paths) if computed != lengths else np.zeros(0, np.int64),
        labels,
        _pad(np.concatenate([paths[i][t - 1] for i, t in enumerate(targets)]), target_count, 0),
        _pad(np.concatenate([examples[i][t] for i, t in enumerate(targets)]), target_count, 0),
        _pad(np.ones(sum(counts), np.float32), target_count, 0),
        _pad(np.repeat(np.arange(len(counts)), counts), target_count, 0),
    )
    padded = {name: torch.from_numpy(_pad(x, len(examples), 0)).as_subclass(Extra) for name, x in columns.items()}
    return Batch._make([*map(torch.from_numpy, fields), padded, placed])


def shared_length(example: np.ndarray, earlier: np.ndarray) -> int:
    """How many of its first tokens `example` can take from `earlier`. It keeps at least one of its own.

    Both are as `image.identity` gives them. An image is taken whole or not at all.
    """
    limit = min(len(example) - 1, len(earlier))
    different = np.flatnonzero(example[:limit] != earlier[:limit])
    length = int(different[0]) if len(different) else limit
    if len(seen := np.flatnonzero(example[:length] < 0)) and (last := example[seen[-1]]) in example[length:]:
        length = int((example == last).argmax())
    return length if length >= LEAST_SHARED else 0


def _rows(examples: list[np.ndarray], share: bool) -> tuple[list[np.ndarray], list[int]]:
    """The rows of each example's tokens, and how many of them, at its end, are its own."""
    paths: list[np.ndarray] = []
    computed: list[int] = []
    seen: list[tuple[bytes, int]] = []  # sorted, so the longest common prefix is with a neighbour
    end = 0
    for i, example in enumerate(examples):
        borrowed = np.zeros(0, np.int64)
        if share:
            place = bisect.bisect(seen, entry := (example.tobytes(), i))
            near = [paths[j][: shared_length(example, examples[j])] for _, j in seen[max(0, place - 1) : place + 1]]
            borrowed = max(near, key=len, default=borrowed)
            seen.insert(place, entry)
        computed.append(len(example) - len(borrowed))
        paths.append(np.concatenate([borrowed, np.arange(end, end + computed[-1])]))
        end += computed[-1]
    return paths, computed


def _array(values: Any) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)


def integers(values: Any, name: str) -> np.ndarray:
    array = _array(values)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu" or array.min() < 0:
        raise UserError(f"{name} must be a non-empty list of integers from 0 up, found {values!r:.80}.")
    return array.astype(np.int64)


def _numbers(values: Any, name: str, count: int) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        array = torch.as_tensor(values).detach().cpu().float().numpy()
        if array.shape == (count,) and np.isfinite(array).all():
            return array
    raise UserError(f"extras[{name!r}] must hold a finite number for each of {count} sequences, found {values!r:.80}.")


def _targets(example: np.ndarray, mask: Any, index: int) -> np.ndarray:
    if mask is None:
        return np.arange(1, len(example))
    mask = _array(mask)
    if mask.shape != example.shape or not np.isin(mask, (0, 1)).all():
        raise UserError(f"masks[{index}] must hold a 0 or a 1 for each of the {len(example)} tokens.")
    return np.flatnonzero(mask[1:]) + 1


def _pad(values: np.ndarray, length: int, fill: int) -> np.ndarray:
    return np.pad(values, (0, length - len(values)), constant_values=fill)
