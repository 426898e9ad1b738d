"""What a run trains for, as a value. The loop knows none of them by name."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from fnqlora import user_code
from fnqlora.console import Console
from fnqlora.core import gradients, keys, losses, provenance
from fnqlora.core.batch import Batch
from fnqlora.data import Dataset, steps
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.policy import Policy
from fnqlora.models.model import Model
from fnqlora.planner.workload import Replies, Teacher
from fnqlora.settings import Fixed
from fnqlora.sharding.spec import Grid

Items = Sequence[int] | np.ndarray
_A_FUNCTION = "a function"
_TRAINING, _HELD_OUT = 2, 3  # folded into the seed's key, whose 0 and 1 make the adapter and dropout


class Work(NamedTuple):
    """One rank's part of a step."""

    batches: list[Batch]
    loss_fn: losses.LossFn
    metrics: Mapping[str, float] = {}  # of the whole step. They join or replace those of `train_step`.
    samples: Sequence[dict[str, Any]] = ()  # some text to look at


@dataclasses.dataclass(frozen=True)
class Objective:
    """A `loss_fn` that also says which data it reads, and how a step's items become batches."""

    loss: Fixed[str]  # tells it from others
    loss_fn: losses.LossFn
    reads: Kind | None  # None leaves it to the data whether rows are pairs
    knows_shared_prefixes: bool = False  # With those, a batch's rows are not its tokens.

    headline: ClassVar[str] = "loss"  # the metric that the console shows
    without_gradient: ClassVar[str] = "Does the total of `loss_fn` depend on the adapter?"

    def __call__(self, *arguments: Any) -> losses.Totals:
        return self.loss_fn(*arguments)

    @property
    def on_policy(self) -> bool:
        """Otherwise `work` runs a step ahead, on another thread, with an older policy."""
        return self.replies is not None

    @property
    def user_functions(self) -> tuple[Callable[..., Any], ...]:
        """Those that a call from Python gave, of which no setting tells."""
        return (self.loss_fn,) if self.loss == _A_FUNCTION else ()

    def reads_column(self, column: str) -> bool:
        """Whether it can make use of a column that is no part of the examples, as a user's loss can of `extras`."""
        return self.loss_fn is not losses.cross_entropy and provenance.of(self.loss_fn) is None

    def for_run(self, model: Model, datasets: Sequence[Dataset], console: Console) -> "Objective":
        """With what it takes from the run's model and data, the training set first. No weight is downloaded yet."""
        return self

    def opened(self, model: Model, console: Console) -> "Objective":
        """With the files of any model of its own checked, as the run's are now."""
        return self

    def loaded(self, grid: Grid, console: Console) -> "Objective":
        """With that model's weights."""
        return self

    def check(self, model: Model, dataset: Dataset) -> None:
        """Refuse, before the run begins, data that it cannot use."""

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        return Work(steps.divide(dataset, items, division), self.loss_fn)

    def evaluate(
        self, policy: Policy, dataset: Dataset, division: steps.Division, at_once: int,
        advance: Callable[[int], None] = lambda count: None,
    ) -> dict[str, float]:  # fmt: skip
        """The loss and its `aux` values. `at_once` bounds the items in a pass: each gathers a shared prefix's keys."""
        sums: dict[str, Any] = {}
        for start in range(0, len(dataset), at_once):
            items = range(start, min(start + at_once, len(dataset)))
            work = self.work(policy, dataset, items, division)
            totals = gradients.evaluate(work.loss_fn, policy.model, policy.base, policy.lora, work.batches)
            sums |= {name: sums.get(name, 0) + value.cpu().double() for name, value in totals.items()}
            advance(len(items))
        return {name: float(value) for name, value in gradients.means(sums).items() if name not in gradients.COUNTS}

    def lengths(self, of_items: np.ndarray) -> np.ndarray:
        """The most tokens in each of the things that a step divides, for items of these lengths."""
        return of_items if self.replies is None else np.repeat(of_items + self.replies.tokens, self.replies.samples)

    @property
    def replies(self) -> Replies | None:
        """For the plan: what it samples for each item, if it does."""
        return None

    @property
    def teacher(self) -> Teacher | None:
        """For the plan."""
        return None

    @property
    def agent(self) -> Agent | None:
        """What the model may call when it answers."""
        return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Dpo(Objective):
    dpo_beta: Fixed[float]

    def work(self, policy: Policy, dataset: Dataset, items: Items, division: steps.Division) -> Work:
        """The reference is the adapter that the run began with."""
        return Work(steps.divide(dataset, items, division), losses.dpo_loss(self.dpo_beta, policy.start))


def sampling_key(policy: Policy, held_out: bool) -> Tensor:
    """Each step has its own, and every evaluation the same."""
    key = keys.key(policy.seed)
    return keys.fold_in(key, _HELD_OUT) if held_out else keys.fold_in(keys.fold_in(key, _TRAINING), policy.step)


def only_in_fit(*_: Any) -> losses.Totals:
    raise UserError("This loss needs a whole step, and its run's model. Pass it to fq.fit as `loss_fn`.")


def sft() -> Objective:
    return Objective("sft", losses.cross_entropy, reads="examples", knows_shared_prefixes=True)


def dpo(beta: float) -> Objective:
    return _Dpo("dpo", losses.dpo_loss(beta), reads="pairs", knows_shared_prefixes=True, dpo_beta=beta)


def of(loss_fn: losses.LossFn | None) -> Objective:
    if loss_fn is None or isinstance(loss_fn, Objective):
        return loss_fn or sft()
    if not callable(loss_fn):
        raise UserError(f"`loss_fn` is {loss_fn!r:.80}. Pass a function of (model, base, lora, batch, key).")
    return Objective(_A_FUNCTION, loss_fn, reads=None)


def of_file(path: Path, name: str) -> Objective:
    ((loss_fn, identity),) = user_code.functions(path, [name], "loss_fn")
    return Objective(identity, loss_fn, reads=None)
