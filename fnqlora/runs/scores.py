"""A run's held-out results by step, and which of them is the best."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from pathlib import Path

from fnqlora.runs import metrics, record
from fnqlora.runs.metrics import Row


@dataclasses.dataclass(frozen=True)
class Scores:
    headline: str  # the figure that ranks them: the loss, of which less is better, the reward, or the first metric
    rows: Mapping[int, Row]  # of metrics.jsonl, by step

    def with_row(self, row: Row) -> "Scores":
        return dataclasses.replace(self, rows={**self.rows, row["step"]: row})

    def value(self, step: int) -> float:
        """NaN if it was not finite."""
        value = self.rows[step][f"eval_{self.headline}"]
        return value if value is not None and math.isfinite(value) else math.nan

    def rank(self, step: int) -> tuple[float, float]:
        """The lower the better. The loss decides between equal values of a metric."""
        value, loss = self.value(step) * (1 if self.headline == "loss" else -1), self.rows[step]["eval_loss"]
        return math.inf if math.isnan(value) else value, loss if loss is not None and math.isfinite(loss) else math.inf

    def best(self, among: Collection[int] | None = None) -> int | None:
        """The earliest of those that rank first."""
        return min(sorted(step for step in self.rows if among is None or step in among), key=self.rank, default=None)

    def is_out_of_patience(self, patience: int | None) -> bool:
        """A lower loss alone is no progress of a metric."""
        since = min(sorted(self.rows), key=lambda step: self.rank(step)[0], default=0)
        return patience is not None and sum(step > since for step in self.rows) >= patience


def read(folder: Path) -> Scores:
    saved = record.read(folder / record.NAME)
    headline, since = (saved.headline, saved.held_out_since) if saved else ("loss", 0)
    rows = (row for row in metrics.read(folder) if f"eval_{headline}" in row and row["step"] >= since)
    return Scores(headline, {row["step"]: row for row in rows})
