"""From logits to tokens, for all rows at once. The settings act as transformers' do, and in its order."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import hashing

if TYPE_CHECKING:
    from fnqlora.ops.backend import Backend


class Choice(NamedTuple):
    """But for `seen`, each has a value for each row. None stands for what no row asks for."""

    seen: Tensor | None  # by slot, marks on the tokens that a text has
    slots: Tensor
    penalty: Tensor
    temperature: Tensor | None  # 0 takes the likeliest token
    low: Tensor  # the two words of the row's key
    high: Tensor
    step: Tensor
    top_k: Tensor | None  # as floats
    top_p: Tensor


def choose(backend: "Backend", logits: Tensor, choice: Choice) -> Tensor:
    logits = logits.float()
    if choice.seen is not None:
        penalty = choice.penalty[:, None]
        lowered = torch.where(logits < 0, logits * penalty, logits / penalty)
        logits = torch.where(choice.seen[choice.slots], lowered, logits)
    if choice.temperature is None:
        return logits.argmax(1)
    peaks, likeliest = logits.max(1)
    draws = choice.temperature > 0
    logits = (logits - peaks[:, None]).div_(torch.where(draws, choice.temperature, 1)[:, None])
    if choice.top_k is not None:
        logits.masked_fill_(logits < _least_kept(logits, choice.top_k[:, None], choice.top_p[:, None]), -torch.inf)
    return torch.where(draws, _categorical(logits, choice), likeliest)


def _least_kept(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    best = logits.sort(1, descending=True).values
    beyond = torch.arange(logits.shape[1], device=logits.device) >= top_k
    probabilities = best.masked_fill(beyond, -torch.inf).softmax(1)
    beyond |= (probabilities.cumsum(1) - probabilities > top_p) & (top_p < 1)
    return best.masked_fill_(beyond, torch.inf).amin(1, keepdim=True)


def _categorical(logits: Tensor, choice: Choice) -> Tensor:
    """Gumbel-max, first among runs of tokens and then within the chosen run, so that little noise is needed.

    Unlike with a cumulative sum, a rounding error in the logits almost never changes the token.
    """
    count = logits.shape[1]
    side = math.isqrt(count - 1) + 1
    runs = torch.nn.functional.pad(logits, (0, side * side - count), value=-torch.inf).view(-1, side, side)
    low, high, step = (x[:, None] for x in (choice.low, choice.high, choice.step))
    places = (2 * side * step + torch.arange(2 * side, device=logits.device)) & hashing.WORD
    uniform = ((hashing.mix(hashing.mix(places ^ low) ^ high) >> 9).float() + 0.5) / 2**23
    among, within = (-(-uniform.log()).log()).split(side, 1)
    run = (runs.exp().sum(2).log() + among).argmax(1)
    offset = (runs[torch.arange(len(run), device=run.device), run] + within).argmax(1)
    return (run * side + offset).clamp(max=count - 1)  # which only logits that are not finite need
