"""Reward functions, which also serve as metrics, called as TRL calls them. Their faults are traced to a row."""

import collections
import copy
import dis
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers

from fnqlora import user_code
from fnqlora.data.dataset import KeptRow
from fnqlora.data.rows import fold
from fnqlora.data.shapes import REFERENCES
from fnqlora.errors import UserError
from fnqlora.evaluate import built_in
from fnqlora.evaluate.completions import Completion
from fnqlora.evaluate.policy import Policy

_OURS: tuple[str, ...] = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_OURS += ("reference_replies", "parsed_replies", "parsed_references")
_LARGEST = float(np.finfo(np.float32).max)
A_FUNCTION = "a function"  # the identity of one that is not named by text
OF_AN_ENVIRONMENT = "get_reward"
_LOCAL = (*dis.haslocal, *dis.hasfree)  # the instructions that name a variable, or two
CHOICES = f"{', '.join(built_in.REWARDS)}, or FILE.py:NAME for a function of your own"
Arguments = dict[str, Any]  # A list among them has an entry for each reply.


class Reward(NamedTuple):
    name: str  # in the metrics
    function: Callable[..., Any]
    identity: str  # what resuming compares
    role: str = "reward"  # or "metric", for messages

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @property
    def columns(self) -> list[str]:
        """Those that it cannot be called without."""
        named = (p for p in self.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
        return [p.name for p in named if p.default is p.empty and p.name not in _OURS]

    def taken(self, arguments: Arguments) -> Arguments:
        """Those that it has a parameter for."""
        parameters = self.parameters
        takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters}

    def reads_column(self, column: str) -> bool:
        """By its name, or perhaps among `**kwargs`, unless its code never touches those."""
        rest = next((p.name for p in self.parameters.values() if p.kind == p.VAR_KEYWORD), None)
        if column in map(fold, self.parameters) or rest is None:
            return column in map(fold, self.parameters)
        code = getattr(self.function, "__code__", None)
        if code is None or rest not in code.co_varnames:
            return True
        return any(rest in np.atleast_1d(each.argval) for each in dis.get_instructions(code) if each.opcode in _LOCAL)


def resolve(given: Sequence[str | Callable[..., Any]], role: str = "reward") -> tuple[Reward, ...]:
    """From functions, the names of built-in ones, and FILE.py:NAME. Each file is run once."""
    argument = "grpo.reward" if role == "reward" else "metrics"
    in_files = collections.defaultdict(list)
    for path, _, name in (each.rpartition(":") for each in given if isinstance(each, str) and ":" in each):
        in_files[path].append(name)
    known: dict[Any, Any] = {name: (function, name) for name, function in built_in.REWARDS.items()}
    for path, names in in_files.items():
        loaded = user_code.functions(Path(path).expanduser(), names, argument)
        known |= {f"{path}:{name}": pair for name, pair in zip(names, loaded, strict=True)}

    rewards: list[Reward] = []
    for each in given:
        if callable(each):
            name, found = getattr(getattr(each, "func", each), "__name__", type(each).__name__), (each, A_FUNCTION)
        elif isinstance(each, str) and (found := known.get(each) or known.get(each.replace("_", "-"))):  # type: ignore[assignment]
            name = each.rpartition(":")[2] if ":" in each else found[1]
            name = name.replace("-", "_") if role == "reward" else name
        else:
            raise UserError(f"`{argument}` is {each!r:.80}. Pass {CHOICES}.")
        taken = any(other.name == name for other in rewards)
        rewards.append(Reward(f"{name}_{len(rewards) + 1}" if taken else name, *found, role))
    return tuple(rewards)


def check(reward: Reward, rows: Iterable[tuple[str, KeptRow]], has_environments: bool = False) -> None:
    """Whether the rows, each with its place, have what it reads."""
    missing, needs = set(reward.columns), built_in.NEEDS.get(reward.identity)
    missing -= {"environments"} if has_environments else set()
    columns: list[str] = []
    for place, row in rows:
        if not (missing or needs):
            return
        missing, columns = missing - row.columns.keys(), columns or list(row.columns)
        if needs and row.reference is None:
            cure = f"Give it one in a column such as {REFERENCES[2]!r}, or pass `prompt` and `completion`"
            raise UserError(f"{place}: the {reward.role} {reward.name} needs a reference. {cure}.")
        if needs and not needs.is_in(row.reference):
            raise UserError(f"{place}: the {reward.role} {reward.name} needs {needs.what} in the reference.")
    if missing:
        raise UserError(
            f"The {reward.role} {reward.name} takes {min(missing)!r}, which is no column of the data. It is given "
            f"{', '.join(['prompts', 'completions', 'completion_ids', *map(repr, columns)])}."
        )


def arguments(policy: Policy, epoch: float, said: Sequence[Completion], columns: Iterable[str]) -> Arguments:
    """All but the two functions that log."""
    rows = [completion.row for completion in said]
    environments = [completion.environment for completion in said]
    return {
        **{name: [row.columns.get(name) for row in rows] for name in columns},
        **({"environments": environments} if any(each is not None for each in environments) else {}),
        "prompts": [row.messages if row.as_messages else row.messages[-1]["content"] for row in rows],
        "completions": [completion.for_rewards for completion in said],
        "completion_ids": [completion.tokens for completion in said],
        "trainer_state": transformers.TrainerState(epoch=epoch, global_step=policy.step, max_steps=policy.steps),
        "reference_replies": [completion.reference and completion.reference.content for completion in said],
        "parsed_replies": [completion.reply for completion in said],
        "parsed_references": [completion.reference for completion in said],
    }


def score(reward: Reward, arguments: Arguments, places: Sequence[str]) -> list[float]:
    """For the replies to the rows at `places`, equally many to each. None becomes NaN, which stands for no verdict."""
    size = len(arguments["completions"]) // len(places)
    try:
        values = _call(reward, arguments)
    except _Fault as fault:
        for number, where in enumerate(places):  # It was given several rows. Which of them is at fault?
            rows = slice(number * size, (number + 1) * size)
            try:
                _call(reward, {name: x[rows] if isinstance(x, list) else x for name, x in arguments.items()})
            except _Fault as alone:
                raise UserError(f"{where}: the {reward.role} {reward.name} {alone}") from alone.__cause__
        raise UserError(f"{'; '.join(places)}: the {reward.role} {reward.name} {fault}") from fault.__cause__
    for number, value in enumerate(values):
        if value is not None and not (isinstance(value, numbers.Real) and abs(value) <= _LARGEST):  # type: ignore[operator]
            fault_ = f"returned {value!r:.80}. Return a finite number, or None for no verdict."
            raise UserError(f"{places[number // size]}: the {reward.role} {reward.name} {fault_}")
    return [math.nan if value is None else float(value) for value in values]


class _Fault(Exception):
    pass


def _call(reward: Reward, arguments: Arguments) -> list[Any]:
    """Each function gets copies, and only the keywords that it takes. A column that no row here has is None."""
    count = len(arguments["completions"])
    given = {name: [None] * count for name in reward.columns} | {
        name: (copy.copy if name == "environments" else copy.deepcopy)(x) if isinstance(x, list) else x
        for name, x in reward.taken(arguments).items()
    }
    try:
        result = reward.function(**given)
        if inspect.isawaitable(result):
            result = user_code.wait_for(result)
        values = result.tolist() if hasattr(result, "tolist") else result
        values = [x.item() if getattr(x, "ndim", None) == 0 else x for x in values] if _is_many(values) else None
    except (Exception, SystemExit) as error:
        raise _Fault(f"failed:\n{user_code.trace(error)}") from error
    if values is None or len(values) != count:
        found = f"{result!r:.80}" if values is None else f"{len(values)} values"
        raise _Fault(f"returned {found} for {count} completions. Return a list with one number for each.")
    return values


def _is_many(value: Any) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, str | dict)
