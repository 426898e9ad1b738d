"""The server's two threads: this one generates, and uvicorn has another."""

import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn

from fnqlora.serve.scheduler import Scheduler

_GRACE = 10  # seconds that replies have to end, after a signal


def run(app: Any, scheduler: Scheduler, listener: socket.socket, ready: Callable[[], None]) -> None:
    """Until Ctrl-C or SIGTERM. Generation stays on the thread that loaded the model, whose OpenMP team it needs."""
    options: dict[str, Any] = {"log_level": "error", "lifespan": "off", "ws": "none", "server_header": False}
    server = uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=_GRACE, proxy_headers=False, **options))
    thread = threading.Thread(target=server.run, args=([listener],), name="uvicorn", daemon=True)
    before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        listener.listen()
        thread.start()
        ready()
        scheduler.run(lambda: not thread.is_alive())
    finally:
        server.should_exit = True
        for number, handler in before.items():
            signal.signal(number, handler)
