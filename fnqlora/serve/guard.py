"""What is checked before a request is looked at."""

import contextlib
import secrets
import urllib.parse

from fastapi import Request

from fnqlora.serve import address
from fnqlora.serve.refusal import Refusal

BODY_BYTES, BODY_BYTES_WITH_IMAGES = 4 * 2**20, 32 * 2**20


def admit(request: Request, key: str | None) -> None:
    """A page in a browser can reach loopback, also under a name of its own that it points there."""
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    if origin is not None and origin.partition("://")[2] != host:
        raise Refusal(403, "Pages of other origins are not let in. Call this server from your own back end.")
    if key is None:
        if not _names_loopback(host):
            raise Refusal(403, f"Without {address.KEY}, this server answers only as localhost or 127.0.0.1.")
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), key.encode()):
        message = f"The API key is missing or wrong. Send the server's {address.KEY} as: Authorization: Bearer KEY"
        raise Refusal(401, message, code="invalid_api_key")


async def body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, f"The request is over the limit of {limit:,} bytes. Shorten it.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > limit:
            raise too_large
    return bytes(received)


def _names_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return address.is_loopback(urllib.parse.urlsplit(f"//{host}").hostname or "")
    return False
