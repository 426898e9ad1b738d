"""Environments, as TRL's `environment_factory` has them: `reset`, public methods as tools, and `get_reward`."""

import contextlib
import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fnqlora import user_code
from fnqlora.errors import UserError
from fnqlora.evaluate import rewards
from fnqlora.evaluate.agent import tools
from fnqlora.evaluate.agent.tools import Tool
from fnqlora.evaluate.rewards import Reward

COLUMN = "environment"  # which names a row's own, among several


class Environment:
    """One kind of them. An instance is made here, to see what it has."""

    def __init__(self, factory: Callable[[], Any], identity: str, argument: str) -> None:
        self._factory, self.identity = factory, identity
        try:
            instance = factory()
        except (Exception, SystemExit) as error:
            raise UserError(f"`{argument}` cannot be called without arguments:\n{user_code.trace(error)}") from error
        self.kind, self.name = type(instance), type(instance).__name__
        self.methods = dict(inspect.getmembers(self.kind, inspect.isfunction))  # An instance would run properties.
        if not callable(getattr(instance, "reset", None)):
            raise UserError(f"`{argument}` gives a {self.name}, which has no method reset. Add reset(self, **columns).")
        self.reset = Reward(f"{self.name}.reset", instance.reset, identity, "environment")  # It reads columns alike.
        public = (name for name in self.methods if not name.startswith("_") and name not in ("reset", "get_reward"))
        self.tools = {name: tools.describe(getattr(instance, name), argument) for name in public}

    def start(self, columns: rewards.Arguments, seed: int, place: str) -> tuple[Any, list[Tool], str]:
        """A new instance, its tools, and the text that it adds to the prompt."""
        given = self.reset.taken(columns)
        try:
            with _seeded(seed):
                instance = self._factory()
                value = _awaited(instance.reset(**dict.fromkeys(self.reset.columns) | copy.deepcopy(given)))
            text = value if isinstance(value, str) else "" if value is None else tools.text_of_parts(value)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{place}: the environment {self.name} failed to reset:\n{user_code.trace(error)}"
            ) from error
        if text is None:
            raise UserError(f"{place}: {self.reset.name} returned {value!r:.80}. Return text for the prompt, or None.")
        return instance, [tool._replace(function=getattr(instance, name)) for name, tool in self.tools.items()], text

    def reward(self, role: str) -> Reward | None:
        """It has no verdict on the episodes of another kind."""

        def get_reward(environments: list[Any]) -> list[Any]:
            return [_awaited(each.get_reward()) if type(each) is self.kind else None for each in environments]

        return Reward(self.name, get_reward, rewards.OF_AN_ENVIRONMENT, role) if "get_reward" in self.methods else None


def is_a_factory(value: Any) -> bool:
    """Or several, by name."""
    return callable(value) or (isinstance(value, Mapping) and bool(value) and all(map(callable, value.values())))


def _awaited(value: Any) -> Any:
    return user_code.wait_for(value) if inspect.isawaitable(value) else value


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """An environment that draws its task from Python's or NumPy's global generator then draws the same on resuming."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
