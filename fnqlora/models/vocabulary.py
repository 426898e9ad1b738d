"""What an adapter does to the vocabulary: its size, and which rows of the embedding and the head it replaces."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.models.lora_config import LoraConfig, matching
from fnqlora.models.skeleton import Skeleton


class Rows(NamedTuple):
    """The trained rows of a table."""

    owner: str  # the table whose leaf `rows` holds them; for a head that stays tied, the embedding
    tokens: Sequence[int]  # ascending

    @property
    def whole(self) -> bool:
        """Whether the table is among `modules_to_save`."""
        return isinstance(self.tokens, range)


def size(skeleton: Skeleton, config: LoraConfig) -> int:
    largest = max((token for tokens in _chosen(skeleton, config).values() for token in tokens), default=-1)
    if config.vocab_size is not None and largest >= config.vocab_size:
        raise UserError(f"`trainable_tokens` has {largest}, but `vocab_size` is {config.vocab_size}. Raise that.")
    return config.vocab_size or max(skeleton.head_shape[0], largest + 1)


def trained_rows(skeleton: Skeleton, config: LoraConfig, targets: Collection[str]) -> dict[str, Rows]:
    """By table. A token that the base lacks always has one."""
    embedding, head = skeleton.tables
    entries, chosen = size(skeleton, config), _chosen(skeleton, config)
    whole = {_table(skeleton, name, "modules_to_save") for name in config.modules_to_save}
    new = range(skeleton.head_shape[0], entries)
    tokens: dict[str, Sequence[int]] = {
        table: range(entries) if table in whole else tuple(sorted({*chosen.get(table, ()), *new}))
        for table in skeleton.tables
    }
    alike = config.ensure_weight_tying if whole else head not in chosen or tokens[head] == tokens[embedding]
    if skeleton.tied and alike:
        rows = dict.fromkeys(skeleton.tables, Rows(embedding, range(entries) if whole else tokens[embedding]))
    else:
        rows = {table: Rows(table, own) for table, own in tokens.items()}
    rows = {table: own for table, own in rows.items() if own.tokens}
    _check(skeleton, config, targets, rows, entries)
    return rows


def starting_rows(table: Tensor, tokens: Sequence[int]) -> Tensor:
    """The base's own, in float32. A token that it lacks starts at their mean, which disturbs the others least."""
    known = [token for token in tokens if token < len(table)]
    rows = table[known].float()
    if len(known) == len(tokens):
        return rows
    mean = mean_row(table)
    return torch.cat([rows, mean.expand(len(tokens) - len(known), *mean.shape)])


def mean_row(table: Tensor) -> Tensor:
    """In float32, without a float32 copy of the table."""
    return torch.stack([part.float().sum(0) for part in table.split(4096)]).sum(0) / len(table)


def _chosen(skeleton: Skeleton, config: LoraConfig) -> dict[str, tuple[int, ...]]:
    if config.tokens_by_table is None:
        return dict.fromkeys(skeleton.tables, config.trainable_tokens)
    return {_table(skeleton, name, "trainable_tokens"): tokens for name, tokens in config.tokens_by_table.items()}


def _table(skeleton: Skeleton, name: str, argument: str) -> str:
    if not (found := matching(name, skeleton.tables)):
        choices = " and ".join(table.rpartition(".")[2] for table in skeleton.tables)
        raise UserError(f"`{argument}` names {name!r}, but only {choices} can be trained like that. Name those.")
    return found[0]


def _check(
    skeleton: Skeleton, config: LoraConfig, targets: Collection[str], rows: dict[str, Rows], entries: int
) -> None:
    stored = skeleton.head_shape[0]
    if not rows and entries == stored:
        return
    if skeleton.embedding not in skeleton.adaptable:
        raise UserError("This model's vocabulary cannot be changed: its embedding does more than look rows up.")
    weights = [f"{table}.weight" for table in skeleton.tables]
    known = {*weights, *(f"{name}.weight" for name in skeleton.block_linears)}
    others = [n for n, x in skeleton.shapes.items() if x.ndim == 2 and len(x) == stored and n not in known]
    if len(skeleton.shapes[weights[0]]) != stored or (entries > stored and others):
        cause = f"{others[0]} also has a row for each token" if others else "its embedding and head differ in length"
        raise UserError(f"This model's vocabulary cannot be changed: {cause}. Use tokens that it already has.")
    for table in (table for table in skeleton.tables if table in targets):
        if table in rows and rows[table].whole:
            raise UserError(f"{table} is trained whole by `modules_to_save`, and is in `targets` too. Keep one.")
        if config.dora and (table in rows or entries != stored):
            raise UserError(f"`dora` cannot adapt {table} beside new or trained rows. Leave it out of `targets`.")
        if skeleton.tied and len({own for own in rows.values() if not own.whole}) > 1:
            raise UserError(f"With {table} in `targets`, tied tables need the same `trainable_tokens`. Pass one list.")
