"""Running a user's code so that generation goes on meanwhile, and nothing holds it up for ever."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")


class TimedOut(BaseException):
    """It is no `Exception`, so that a tool does not catch it."""


def start(f: Callable[[], T]) -> "futures.Future[T]":
    return _started(f)[0]


def done(result: T) -> "futures.Future[T]":
    future = futures.Future[T]()
    future.set_result(result)
    return future


def on_another_thread(f: Callable[[], T], seconds: float) -> T:
    """`f()`, or else `TimedOut`."""
    future, thread = _started(f)
    if not futures.wait([future], seconds).done:
        _raise_in(thread, TimedOut)
        raise TimedOut
    return future.result()


def on_this_thread(f: Callable[[], T], seconds: float, interrupt: Callable[[], None]) -> T:
    """Likewise, but only once `f` is back in Python. `interrupt` is called from another thread, to hasten that."""
    caller, unfinished = threading.current_thread(), threading.Lock()

    def stop() -> None:
        if unfinished.acquire(blocking=False):
            _raise_in(caller, TimedOut)
            interrupt()

    timer = threading.Timer(seconds, stop)
    timer.daemon = True
    timer.start()
    try:
        return f()
    finally:
        if not unfinished.acquire(blocking=False):  # `TimedOut` is on its way, and must not come after this.
            timer.join()
        timer.cancel()


def _raise_in(thread: threading.Thread, error: type[BaseException]) -> None:
    """At its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))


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
