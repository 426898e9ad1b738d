"""How a check fails."""

from fnqlora.errors import UserError


def mismatch(finding: str) -> UserError:
    return UserError(f"{finding} Nothing was written. If it happens again on another disk, report it as a bug.")
