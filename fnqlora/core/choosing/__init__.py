"""The likeliest of some fixed replies to each prompt, and its share of their probability.

The replies form a tree of tokens. A branch can never be likelier than its beginning, so most need not be computed.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from tensordict import TensorDict

from fnqlora import devices
from fnqlora.core import operands
from fnqlora.core.checks import check_images, check_tokens, checked_base
from fnqlora.core.choosing.readers import Cached, Reader, Recomputing
from fnqlora.core.choosing.search import Chosen, Search, Tree
from fnqlora.core.forward import to_device
from fnqlora.core.generation.limits import cell_budget
from fnqlora.core.generation.sequence import Sequence as Path
from fnqlora.models import seam
from fnqlora.models.base import Base
from fnqlora.models.bound import Bound
from fnqlora.models.model import Model
from fnqlora.models.vision.image import Input

_AT_ONCE = 128  # prompts
_IN_CACHE = 8  # rows of logits, on a CPU


def choose(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, prompts: Iterable[Input],
    replies: Sequence[Sequence[int]], emit: Callable[[Chosen], None],
) -> None:  # fmt: skip
    """Calls `emit` for each prompt in turn, which must not use the model. No reply may be the beginning of another.

    With a sharded base every rank makes the same call.
    """
    base, tree = checked_base(model, base), Tree(replies)
    check_tokens(model, columns := torch.tensor(tree.vocabulary))
    columns = to_device(model, columns)
    budget = cell_budget(model, devices.total_memory(model.device))
    groups = _groups(prompts, tree.size, base.ranks.broadcast(budget) if base.sharded else budget)

    def go_through(reader: Reader) -> None:
        for group in groups:
            tokens = torch.from_numpy(np.concatenate([path.prompt for path in group]))
            check_tokens(model, tokens)
            check_images(model, tokens, any(path.images for path in group))
            searches = [Search(tree, start) for start in reader.begin(group)]
            while pieces := [(search, piece) for search in searches for piece in search.next_pieces()]:
                found = _of_the_columns(reader.read([piece for _, piece in pieces]), columns)
                rows = zip(*base.ranks.broadcast(found) if base.sharded else found, strict=True)
                for search, piece in pieces:
                    search.learn(piece, itertools.islice(rows, len(piece.nodes)))
            for search in searches:
                emit(search.result())

    with torch.no_grad():
        if model.skeleton.recurrent or not model.can_share_prefixes:
            return go_through(Recomputing(model, base, lora))
        bound = Bound(model)
        values = seam.Values(model, base, operands.prepare(model, lora).operands, {})
        return bound.run(values, lambda: go_through(Cached(bound, budget)))


def _groups(prompts: Iterable[Input], nodes: int, budget: int) -> Iterator[list[Path]]:
    """Each fits the cache, even if every node of the tree has to be computed."""
    group: list[Path] = []
    for path in (Path(0, np.asarray(tokens, np.int64), 0, images=images) for tokens, images in prompts):
        if group and (len(group) == _AT_ONCE or sum(each.length + nodes for each in (*group, path)) > budget):
            yield group
            group = []
        group.append(path)
    yield from [group] if group else ()


def _of_the_columns(logits: Iterable[torch.Tensor], columns: torch.Tensor) -> tuple[np.ndarray, list[int]]:
    """For each row, the log-probabilities of the tree's tokens, and the likeliest token of all."""
    logprobs, likeliest = [], []
    for chunk in logits:
        for part in map(torch.Tensor.float, chunk.split(_IN_CACHE) if chunk.is_cpu else [chunk]):
            logprobs.append(part.log_softmax(1)[:, columns])
            likeliest.append(part.argmax(1))
    return torch.cat(logprobs).cpu().double().numpy(), torch.cat(likeliest).tolist()
