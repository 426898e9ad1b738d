"""One conversation with tools, as the tokens that the model saw and sampled."""

import dataclasses
import itertools
from typing import Any, NamedTuple

from fnqlora.data.dataset import KeptRow
from fnqlora.data.rows import DataRow
from fnqlora.evaluate.agent.tools import Result, Toolbox
from fnqlora.models.vision.image import Image


class Turn(NamedTuple):
    """A reply that called, and what it was told."""

    reply: list[int]
    results: list[Result]  # as they were cut
    inserted: list[int]  # their tokens, through the next generation prompt


@dataclasses.dataclass(eq=False)
class Episode:
    """Without tools, it is a prompt and its one reply."""

    number: int  # with the key, it decides the draws
    row: KeptRow  # with the messages and the tools that the prompt shows
    prompt: list[int]
    images: tuple[Image, ...] = ()
    tools: Toolbox | None = None
    environment: Any = None
    turns: list[Turn] = dataclasses.field(default_factory=list)
    last_reply: list[int] = dataclasses.field(default_factory=list)
    cut_off: bool = False  # whether a limit ended it
    calls: int = 0  # that were answered
    failures: int = 0
    cut_results: int = 0

    @property
    def answered(self) -> list[int]:
        """The tokens between the prompt and the last reply."""
        return [token for turn in self.turns for token in (*turn.reply, *turn.inserted)]

    @property
    def last_prompt(self) -> list[int]:
        """All that the last reply follows."""
        return self.prompt + self.answered

    @property
    def tokens(self) -> list[int]:
        """All after the prompt."""
        return self.answered + self.last_reply

    @property
    def sampled(self) -> list[bool]:
        """For each of `tokens`."""
        masks = ([True] * len(turn.reply) + [False] * len(turn.inserted) for turn in self.turns)
        return [*itertools.chain(*masks), *[True] * len(self.last_reply)]

    @property
    def schemas(self) -> list[DataRow]:
        return self.row.tools or []

    @property
    def counts(self) -> dict[str, int]:
        """As they are logged."""
        of_tools = {"calls": self.calls, "failures": self.failures, "cut_results": self.cut_results}
        return {"turns": len(self.turns)} | {f"tools/{name}": count for name, count in of_tools.items()}
