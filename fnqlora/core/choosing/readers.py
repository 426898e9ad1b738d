"""Two ways to the logits after each node of some pieces."""

import itertools
from collections.abc import Iterator

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.batch import shared_length
from fnqlora.core.choosing.search import Piece
from fnqlora.core.continuations import logits_of_last
from fnqlora.core.forward import HEAD_ROWS
from fnqlora.core.generation.prompt_pass import in_passes, prompt_pass, upload
from fnqlora.core.generation.sequence import Sequence as Path
from fnqlora.models.base import Base
from fnqlora.models.bound import Bound
from fnqlora.models.cache import Cache
from fnqlora.models.model import Model


class Cached:
    """Each token is computed once, and a piece borrows the cells of all before it."""

    def __init__(self, bound: Bound, budget: int) -> None:
        self._bound, self._budget = bound, budget
        self._cache = Cache(torch.empty(0), torch.empty(0))
        self._used = 1  # cells

    def begin(self, prompts: list[Path]) -> list[Path]:
        """Earlier paths are forgotten."""
        paths: list[Path] = []
        self._used = 1
        for path in prompts:
            lent = (other.cells[: shared_length(path.identity, other.identity)] for other in (*paths[:1], *paths[-1:]))
            path.cells = max(lent, key=len, default=[])
            path.borrowed = len(path.cells)
            self._take_cells(path)
            paths.append(path)
        return paths

    def read(self, pieces: list[Piece]) -> Iterator[Tensor]:
        counts = {piece.path: len(piece.nodes) for piece in pieces}
        for path in counts:
            self._take_cells(path)
        if self._used > self._cache.cell_count:
            self._cache.cell_count = max(self._used, min(2 * self._used, self._budget))
        for paths in in_passes(counts):
            ends = itertools.accumulate(path.length - path.borrowed for path in paths)
            rows = [row for path, end in zip(paths, ends, strict=True) for row in range(end - counts[path], end)]
            hidden = prompt_pass(self._bound, self._cache, paths)[upload(rows, self._bound.model.device)]
            yield from map(self._bound.logits, hidden.split(HEAD_ROWS))

    def _take_cells(self, path: Path) -> None:
        first, self._used = self._used, self._used + path.length - len(path.cells)
        path.cells = [*path.cells, *range(first, self._used)]


class Recomputing:
    """For a model whose state after a token is not all in cells."""

    def __init__(self, model: Model, base: Base, lora: TensorDict | None) -> None:
        self._policy = model, base, lora

    def begin(self, prompts: list[Path]) -> list[Path]:
        return prompts

    def read(self, pieces: list[Piece]) -> Iterator[Tensor]:
        return logits_of_last(*self._policy, [(piece.path, len(piece.nodes)) for piece in pieces])


Reader = Cached | Recomputing
