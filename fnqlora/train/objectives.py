"""What a run trains for, as a value. The loop knows none of them by name."""

import dataclasses
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tensordict import TensorDict

from fnqlora import checksums
from fnqlora.core import losses
from fnqlora.core.batch import Batch
from fnqlora.data import Dataset, steps
from fnqlora.errors import UserError
from fnqlora.settings import Fixed
from fnqlora.train.config import FitConfig


@dataclasses.dataclass(frozen=True)
class Objective:
    loss: Fixed[str]  # tells it from others
    loss_fn: losses.LossFn
    pairs: bool | None  # whether it reads chosen and rejected replies. None leaves that to the data.
    knows_shared_prefixes: bool = False  # With those, a batch's rows are not its tokens.
    batches: Callable[[Dataset, Sequence[int] | np.ndarray, steps.Division], list[Batch]] = steps.divide

    def constrain(self, config: FitConfig) -> FitConfig:
        """Only the user can say that a loss of theirs gives the same result when prefixes are shared."""
        unsure = config.share_prefixes == "auto" and not self.knows_shared_prefixes
        return dataclasses.replace(config, share_prefixes="off") if unsure else config


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Dpo(Objective):
    dpo_beta: Fixed[float]


def sft() -> Objective:
    return Objective("sft", losses.cross_entropy, pairs=False, knows_shared_prefixes=True)


def dpo(beta: float, reference: TensorDict | None) -> Objective:
    return _Dpo("dpo", losses.dpo_loss(beta, reference), pairs=True, knows_shared_prefixes=True, dpo_beta=beta)


def of(loss_fn: losses.LossFn | Objective | None) -> Objective:
    """What a function computes cannot be told from outside, so any two count as the same."""
    if loss_fn is None or isinstance(loss_fn, Objective):
        return loss_fn or sft()
    if not callable(loss_fn):
        raise UserError(f"`loss_fn` is {loss_fn!r:.80}. Pass a function of (model, base, lora, batch, key).")
    return Objective("a function", loss_fn, pairs=None)


def of_file(path: Path, name: str) -> Objective:
    """A function in a Python file, which is run as a module, with its folder on the path as a script's is."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"`loss_fn` names {path}, which cannot be read: {error.strerror}. Check the path.") from None
    module = sys.modules["fnqlora_loss"] = types.ModuleType("fnqlora_loss")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(source, path, "exec"), vars(module))  # the very bytes that are checksummed
    except Exception as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, own_frames)[bool(own_frames) :])
        raise UserError(f"`loss_fn` names {path}, which fails to load:\n{trace.rstrip()}") from error
    if not callable(loss_fn := getattr(module, name, None)):
        own = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{path} defines no function {name!r} for `loss_fn`. It has: {', '.join(own) or 'none'}.")
    return Objective(f"{name} in a file with SHA-256 {checksums.of_bytes([source])}", loss_fn, pairs=None)
