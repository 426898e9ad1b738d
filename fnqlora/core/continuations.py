"""Scoring the ends of given sequences, in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.batch import pack, shared_length
from fnqlora.core.forward import logits_at, to_device
from fnqlora.core.generation.prompt_pass import in_passes
from fnqlora.core.generation.sequence import Sequence as Path
from fnqlora.models.base import Base
from fnqlora.models.model import Model


def logits_of_last(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, sequences: Sequence[tuple[Path, int]]
) -> Iterator[Tensor]:
    """For each pair of a sequence and a count, the logits after so many of its last tokens, end to end and in parts.

    A beginning that neighbours share is computed once.
    """
    counts: dict[Path, int] = {}
    for i, (path, count) in enumerate(sequences):
        shared = shared_length(path.identity, sequences[i - 1][0].identity) if i and model.can_share_prefixes else 0
        counts[Path(i, path.prompt, 0, images=path.images, borrowed=shared)] = count
    for paths in in_passes(counts) if model.skeleton.packed else ([path] for path in counts):
        images = [path.images for path in paths]
        batch = pack([path.prompt for path in paths], share_prefixes=model.can_share_prefixes, images=images)
        ends = zip(paths, batch.bounds[1, 1:].tolist(), strict=True)
        places = torch.tensor([place for path, end in ends for place in range(end - counts[path], end)])
        yield from logits_at(model, base, lora, batch, batch.rows[places] if len(batch.rows) else places)


def score(
    model: Model, base: TensorDict | Base, lora: TensorDict | None, sequences: Sequence[tuple[np.ndarray, int]]
) -> list[tuple[float, bool]]:
    """For each pair of tokens and a count: the log-probability of so many of the last, and whether they are greedy."""
    targets = torch.from_numpy(np.concatenate([tokens[len(tokens) - count :] for tokens, count in sequences]))
    logprobs, greedy, done = [], [], 0
    for logits in logits_of_last(model, base, lora, [(Path(0, tokens[:-1], 0), count) for tokens, count in sequences]):
        wanted, done = to_device(model, targets[done : done + len(logits)]), done + len(logits)
        logprobs.append(logits.float().log_softmax(1).gather(1, wanted[:, None])[:, 0])
        greedy.append(logits.argmax(1) == wanted)
    by_sequence = (torch.cat(each).cpu().split([count for _, count in sequences]) for each in (logprobs, greedy))
    return [(float(each.double().sum()), bool(right.all())) for each, right in zip(*by_sequence, strict=True)]
