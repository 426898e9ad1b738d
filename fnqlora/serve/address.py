"""Where the server listens, and who may reach it there."""

import ipaddress
import os
import socket

from fnqlora.errors import UserError

KEY = "FNQLORA_API_KEY"


def key() -> str | None:
    return os.environ.get(KEY, "").strip() or None


def is_loopback(host: str) -> bool:
    """By its spelling alone: a name that resolves to loopback today may be anyone's."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def require_protection(host: str) -> None:
    if not (is_loopback(host) or key()):
        raise UserError(
            f"`host={host!r}` lets other machines in. Set {KEY} to a secret that clients must send, or leave it out."
        )


def bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Pass another `port` or `host`."
        ) from None
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
