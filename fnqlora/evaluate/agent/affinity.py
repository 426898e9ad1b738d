"""Finding the tools that Python refuses to run on another thread: those that use SQLite, or handle SIGALRM.

TRL calls plain tools on the main thread, so files that were written for it do both.
"""

import inspect
import itertools
import sqlite3
import types
from collections.abc import Callable
from typing import Any

from fnqlora import user_code

_DEPTH = 6  # of the references that are followed from a tool
_FEW = 16  # items of a collection
_ALARM = "SIGALRM"


def needs_the_main_thread(function: Callable[..., Any]) -> bool:
    signs = _ALARM, sqlite3, sqlite3.connect
    reached = [] if inspect.iscoroutinefunction(function) else _reached(function)
    return any(type(each) is sqlite3.Connection or any(each is sign for sign in signs) for each in reached)


def connections(function: Callable[..., Any]) -> list[sqlite3.Connection]:
    return [each for each in _reached(function) if type(each) is sqlite3.Connection]


def _reached(function: Callable[..., Any]) -> list[Any]:
    reached = newest = {id(function): function}
    for _ in range(_DEPTH):
        newest = {
            id(inner): inner for value in newest.values() for inner in _held_by(value) if id(inner) not in reached
        }
        reached = reached | newest
    return list(reached.values())


def _held_by(value: Any) -> list[Any]:
    """Of a library's function, only what it wraps."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        names = _names(value.__code__)
        named = [] if user_code.is_a_library_s(value) else [value.__globals__.get(name) for name in names]
        of_modules = [vars(each).get(name) for each in named if isinstance(each, types.ModuleType) for name in names]
        return [*cells, *named, *of_modules, _ALARM if _ALARM in names else None]
    if isinstance(value, dict | list | tuple):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, _FEW))
    if isinstance(value, sqlite3.Cursor):
        return [value.connection]
    if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
        return []
    return [type(value), *vars(value).copy().values()]


def _names(code: types.CodeType) -> set[str]:
    """With those of the functions inside it."""
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, types.CodeType)))
