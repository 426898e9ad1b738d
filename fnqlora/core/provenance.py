"""Optimizers, schedules and losses remember the call that made them, so that a resumed run can compare it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]  # but for those that are the default


def remembered(factory: Callable[P, T]) -> Callable[P, T]:
    signature = inspect.signature(factory)

    def is_default(name: str, value: Any) -> bool:
        return isinstance(value, int | float | None) and value == signature.parameters[name].default

    @functools.wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> T:
        made = factory(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        call = Call(factory.__name__, {name: value for name, value in given.items() if not is_default(name, value)})
        remember(getattr(made, "update", made), call)
        return made

    return make


def remember(function: Any, call: Call) -> None:
    vars(function)["made_by"] = call


def of(function: Any) -> Call | None:
    return getattr(function, "__dict__", {}).get("made_by")
