"""Ctrl-C and SIGTERM ask the loop to finish its step and save."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from fnqlora.sharding import world


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """The signals received so far. After a Ctrl-C, the next signal ends the process at once.

    A repeated SIGTERM does not, since a scheduler and torchrun may each send one.
    """
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if signal.SIGINT in received:
            os._exit(128 + signal.SIGINT)
        received.append(number)
        if len(received) == 1 and world.rank() == 0:
            os.write(2, b"\nStopping after this step, to save. Press Ctrl-C again to stop at once.\n")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
