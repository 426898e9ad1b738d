"""What a run does to its process while it lasts: its signals, its heap and its garbage collector."""

import contextlib
import ctypes
import functools
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextlib.contextmanager
def deferring_signals(quiet: bool) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only listed, so that the loop can finish its step and save.

    After a Ctrl-C, the next signal ends the process at once. A repeated SIGTERM does not, since a
    scheduler and torchrun may each send one.
    """
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if signal.SIGINT in received:
            os._exit(128 + signal.SIGINT)
        received.append(number)
        if len(received) == 1 and not quiet:
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after this step, to save. Press Ctrl-C again to stop at once.\n")

    with _handling(handle, signal.SIGINT, signal.SIGTERM):
        yield received


def exiting_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """By an exception, so that what is half written is removed."""
    return _handling(lambda number, _: sys.exit(128 + number), signal.SIGTERM)


@contextlib.contextmanager
def _handling(handle: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def trimming(limit: int) -> Iterator[None]:
    """Hand the heap's holes back whenever the process holds more bytes than `limit`.

    Recomputed blocks leave holes where they use torch's own operations. Faulting those in again is slow.
    """
    done, process = threading.Event(), psutil.Process()

    def trim() -> None:
        while not done.wait(0.5):
            if process.memory_info().rss > limit:
                _trim()

    threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Keep the libraries' objects out of garbage collection, or every few dozen steps it pauses to walk them all."""
    gc.collect()  # Or what a sweep's last run left would be kept as well, in the heap or in its holes.
    _trim()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def keep_freed_memory() -> None:
    """For good, so only for a process of our own. Faulting activations in again costs a sixth of a CPU step."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _trim() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
