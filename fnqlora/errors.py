"""The one exception that the command line shows without a traceback, and the one warning."""

import math
import numbers
import re
import warnings

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # The last two reorder text.
_QUOTED = 5000  # characters from each end of a message, which may quote a user's text of any length
_SMALLEST, _LARGEST, _LARGEST_COUNT = 1e-30, 1e30, 10**9  # of any setting, so that it fits in 32 bits


class UserError(ValueError):
    """Bad input. The message says what was found, where, and what to do next.

    It names arguments in backticks, as `max_length` or `template='plain'`. The command line shows those as flags.
    """

    def __init__(self, message: str) -> None:
        if len(message) > 2 * _QUOTED:
            message = f"{message[:_QUOTED]} ... {message[-_QUOTED:]}"
        super().__init__(escape(message))


class Notice(UserWarning):
    """Something that the user may not have meant. It names arguments as a `UserError` does."""


def warn(message: str) -> None:
    warnings.warn(escape(message), Notice, stacklevel=3)


def escape(text: str) -> str:
    """What a terminal would obey becomes text."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """Another library's error, as a cause within a message."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]:.300}"


def require_at_least(minimum: float, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Real) and minimum <= value < math.inf):
            raise UserError(f"`{name}` is {_shown(value)}. Pass a number of at least {minimum}.")
        require_at_most(_LARGEST_COUNT if isinstance(value, int) else _LARGEST, **{name: value})


def require_positive(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
            raise UserError(f"`{name}` is {_shown(value)}. Pass a number above 0.")
    require_at_least(_SMALLEST, **arguments)


def require_counts(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Integral) and value >= 1):
            raise UserError(f"`{name}` is {_shown(value)}. Pass a whole number of at least 1.")
    require_at_most(_LARGEST_COUNT, **arguments)


def require_at_most(limit: float, /, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and value > limit:
            raise UserError(f"`{name}` is {_shown(value)}, over the limit of {limit:,}. Lower it.")


def require_seed(seed: int) -> None:
    if not (isinstance(seed, numbers.Integral) and -(2**63) <= seed < 2**64):
        raise UserError(f"`seed` is {_shown(seed)}. Pass a whole number that fits in 64 bits.")


def _shown(value: object) -> str:
    return "a number of over 30 digits" if isinstance(value, int) and abs(value) >= 10**30 else f"{value!r:.40}"
