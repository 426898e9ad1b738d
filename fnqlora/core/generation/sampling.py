"""How a sequence's tokens are chosen. `ops/portable/choice.py` has the formulas."""

import dataclasses
import math

from torch import Tensor

from fnqlora.core import keys
from fnqlora.errors import UserError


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
