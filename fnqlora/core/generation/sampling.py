"""From logits to tokens, on the device and for all rows at once."""

import dataclasses
import math

import torch
from torch import Tensor

from fnqlora.core import keys
from fnqlora.errors import UserError
from fnqlora.ops import hashing


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Greedy without a key. The settings act as transformers' do, and in its order."""

    key: Tensor | None = None
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.key is None and (self.temperature, self.top_k, self.top_p) != (1, None, 1):
            raise UserError("temperature, top_k and top_p apply to sampling. Pass key=fq.key(seed) as well.")
        if not (self.temperature > 0 and 0 < self.repetition_penalty < math.inf and 0 < self.top_p <= 1):
            raise UserError("temperature and repetition_penalty must be positive, and top_p above 0 and at most 1.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise UserError(f"top_k is {self.top_k!r}. Pass a whole number from 1 up, or None for all tokens.")
        if self.key is not None:
            keys.check(self.key)

    def penalised(self, logits: Tensor, seen: Tensor) -> Tensor:
        """`seen` marks the tokens that each row's text has."""
        lowered = torch.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        return torch.where(seen, lowered, logits)

    def draw(self, logits: Tensor, counters: Tensor) -> Tensor:
        """A token for each row. `counters` has the two words of the row's own key, and its step."""
        logits = (logits - logits.amax(1, keepdim=True)).div_(self.temperature)
        if self.top_k is not None or self.top_p < 1:
            logits.masked_fill_(logits < self._least(logits), -torch.inf)
        return _categorical(logits, counters)

    def _least(self, logits: Tensor) -> Tensor:
        """The lowest logit that is kept."""
        best = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1])).values
        if self.top_p == 1:
            return best[:, -1:]
        probabilities = best.softmax(1)
        before = probabilities.cumsum(1) - probabilities
        return best.gather(1, (before <= self.top_p).sum(1, keepdim=True).clamp(min=1) - 1)


def _categorical(logits: Tensor, counters: Tensor) -> Tensor:
    """Gumbel-max, first among runs of tokens and then within the chosen run, so that little noise is needed.

    Unlike with a cumulative sum, a rounding error in the logits almost never changes the token.
    """
    count = logits.shape[1]
    side = math.isqrt(count - 1) + 1
    runs = torch.nn.functional.pad(logits, (0, side * side - count), value=-torch.inf).view(-1, side, side)
    low, high, step = counters.split(1, 1)
    places = (2 * side * step + torch.arange(2 * side, device=logits.device)) & hashing.WORD
    uniform = ((hashing.mix(hashing.mix(places ^ low) ^ high) >> 9).float() + 0.5) / 2**23
    among, within = (-(-uniform.log()).log()).split(side, 1)
    run = (runs.exp().sum(2).log() + among).argmax(1)
    offset = (runs[torch.arange(len(run), device=run.device), run] + within).argmax(1)
    return (run * side + offset).clamp(max=count - 1)  # which only logits that are not finite need
