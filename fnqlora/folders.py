"""Where fnqlora keeps what outlives a run."""

import os
from pathlib import Path


def user_cache() -> Path:
    """The user's own. Without a home or XDG_CACHE_HOME it is a RuntimeError."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fnqlora").expanduser()
