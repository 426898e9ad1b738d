"""What a pass knows of each of its sequences, as data in buffers that stay where they are.

Rows beyond the sequences, and those whose sequence has ended, are idle: they compute position 0 of slot 0.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.core.generation.limits import LONGEST_BURST, SLOTS
from fnqlora.core.generation.prompt_pass import upload
from fnqlora.core.generation.sequence import Sequence
from fnqlora.models.model import Model
from fnqlora.ops.portable.choice import Choice

_LARGEST = 2**62


class Needs(NamedTuple):
    """The parts of sampling that some sequence asks for. The others are left out of a pass."""

    penalty: bool
    draw: bool
    truncation: bool

    @classmethod
    def of(cls, sequences: list[Sequence]) -> "Needs":
        samplings = [sequence.sampling for sequence in sequences]
        return cls(
            any(each.repetition_penalty != 1 for each in samplings),
            any(each.key is not None for each in samplings),
            any(each.top_k is not None or each.top_p < 1 for each in samplings),
        )


class _Integers(NamedTuple):
    token: Tensor  # the latest
    position: Tensor  # that one's
    slot: Tensor
    remaining: Tensor  # tokens that it may still take
    low: Tensor  # the words of its key
    high: Tensor
    drawn: Tensor  # tokens so far
    turn: Tensor  # steps since the rows were loaded
    shift: Tensor  # from its position to the one that RoPE is given


class Rows:
    def __init__(self, model: Model) -> None:
        self._model, device = model, model.device
        self._integers = torch.zeros(len(_Integers._fields), SLOTS, dtype=torch.int64, device=device)
        self._settings = torch.zeros(4, SLOTS, dtype=torch.float32, device=device)
        self._history = torch.zeros(LONGEST_BURST, SLOTS, dtype=torch.int64, device=device)
        self._goes_on = torch.ones(model.vocab_size, dtype=torch.bool, device=device)  # after each token
        self._seen: Tensor | None = None

    def stop_at(self, stops: Collection[int]) -> None:
        goes_on = torch.ones(len(self._goes_on), dtype=torch.bool, device="cpu")
        goes_on[[token for token in stops if 0 <= token < len(goes_on)]] = False
        self._goes_on.copy_(goes_on, non_blocking=True)

    def mark_seen(self, sequences: list[Sequence]) -> None:
        """Before a slot's first pass."""
        for sequence in (s for s in sequences if s.sampling.repetition_penalty != 1):
            if self._seen is None:
                self._seen = self._goes_on.new_zeros(1 + SLOTS, len(self._goes_on))
            tokens = upload(sequence.tokens, self._seen.device)
            self._seen[sequence.slot].zero_().index_fill_(0, tokens, True)

    def load(self, sequences: list[Sequence]) -> None:
        vocabulary, idle = len(self._goes_on), SLOTS - len(sequences)
        integers = [
            (s.last_new, s.length - 1, s.slot, min(s.remaining, _LARGEST), *s.words, len(s.new), 0, s.shift)
            for s in sequences
        ]
        settings = [
            (
                s.repetition_penalty,
                0 if s.key is None else s.temperature,
                min(s.top_k or vocabulary, vocabulary),
                s.top_p,
            )
            for s in (sequence.sampling for sequence in sequences)
        ]
        _upload(self._integers, integers + [(0,) * len(self._integers)] * idle)
        _upload(self._settings, settings + [(1, 0, vocabulary, 1)] * idle)

    def choose(self, logits: Tensor, needs: Needs) -> Tensor:
        """A token for each of the first rows."""
        rows, (penalty, temperature, top_k, top_p) = self._first(len(logits)), self._settings[:, : len(logits)]
        seen = self._seen if needs.penalty else None
        drawing = temperature if needs.draw else None, rows.low, rows.high, rows.drawn
        choice = Choice(seen, rows.slot, penalty, *drawing, top_k if needs.truncation else None, top_p)
        tokens = self._model.backend.choose(logits, choice)
        if seen is not None:
            seen.index_put_((rows.slot, tokens), seen.new_ones(()))
        return tokens

    def step(self, count: int, needs: Needs, logits_of: Callable[..., Tensor]) -> Tensor:
        """Take the first rows one token further, with no word from the host. Gives their logits."""
        rows = self._first(count)
        logits = logits_of(rows.token, rows.position, rows.slot, rows.shift)
        tokens = self.choose(logits, needs)
        self._history.scatter_(0, rows.turn[None], tokens[None])
        goes_on = self._goes_on[tokens] * (rows.remaining > 1)
        rows.token.copy_(tokens)
        rows.position.add_(1).mul_(goes_on)
        rows.slot.mul_(goes_on)
        rows.remaining.sub_(1).mul_(goes_on)
        rows.drawn.add_(1)
        rows.turn.add_(1)
        return logits

    def read(self, turns: int) -> list[list[int]]:
        """By step, each row's token. It waits for the device."""
        return self._history[:turns].tolist()

    def _first(self, count: int) -> _Integers:
        return _Integers(*self._integers[:, :count])


def _upload(buffer: Tensor, rows: list[Any]) -> None:
    buffer.copy_(torch.tensor(rows, dtype=buffer.dtype, device="cpu").T.contiguous(), non_blocking=True)
