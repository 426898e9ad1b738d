"""Where a user's tools run, so that generation goes on meanwhile and none can hold it up for ever."""

import contextlib
import ctypes
import inspect
import sqlite3
import threading
import time
import types
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")
_DEPTH = 4  # of the references that are followed from a tool
_FEW = 16  # A larger collection is taken to be data.
_ALARM = "SIGALRM"


class TimedOut(BaseException):
    """It is no `Exception`, so that a tool does not catch it."""


def start(f: Callable[[], T]) -> "futures.Future[T]":
    return _started(f)[0]


def within(seconds: float, f: Callable[[], T], function: Callable[..., Any]) -> T:
    """`f()`, which calls `function`, or else `TimedOut`."""
    began = time.monotonic()
    if bound := thread_bound(function):
        with _interrupting(seconds, [each for each in bound if isinstance(each, sqlite3.Connection)]):
            future = at_once(f)
    else:
        future, thread = _started(f)
        if not futures.wait([future], seconds).done:  # It stops at its next line of Python.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimedOut))
            raise TimedOut
    if future.exception() and time.monotonic() - began >= seconds:
        raise TimedOut
    return future.result()


def at_once(f: Callable[[], T]) -> "futures.Future[T]":
    """On this thread."""
    future = futures.Future[T]()
    try:
        future.set_result(f())
    except (Exception, SystemExit) as error:
        future.set_exception(error)
    return future


def thread_bound(function: Callable[..., Any]) -> list[Any]:
    """What it can reach that Python refuses to another thread: SQLite's connections, and a handler of SIGALRM.

    TRL calls plain tools on the main thread, so files that were written for it use both.
    """
    if inspect.iscoroutinefunction(function):
        return []
    reached = {id(function): function}
    for _ in range(_DEPTH):
        reached |= {id(inner): inner for value in reached.values() for inner in _held_by(value)}
    return [each for each in reached.values() if each is _ALARM or isinstance(each, sqlite3.Connection)]


def _held_by(value: Any) -> list[Any]:
    """A function's closure and the globals that it names, and an object's fields and class."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*cells, *named, _ALARM if _ALARM in value.__code__.co_names else None]
    if isinstance(value, dict | list | tuple):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= _FEW else []
    if isinstance(value, sqlite3.Cursor):
        return [value.connection]
    if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
        return []
    return [type(value), *vars(value).copy().values()]


@contextlib.contextmanager
def _interrupting(seconds: float, connections: list[sqlite3.Connection]) -> Iterator[None]:
    def interrupt() -> None:
        for connection in connections:
            with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed.
                connection.interrupt()

    timer = threading.Timer(seconds, interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _started(f: Callable[[], T]) -> tuple["futures.Future[T]", threading.Thread]:
    """A pool's threads would be waited for when the process ends."""
    future = futures.Future[T]()

    def run() -> None:
        with contextlib.suppress(TimedOut):
            try:
                future.set_result(f())
            except TimedOut:
                raise
            except BaseException as error:  # It is raised on a thread that would take Ctrl-C for the user's.
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    thread = threading.Thread(target=run, name="a tool", daemon=True)
    thread.start()
    return future, thread
