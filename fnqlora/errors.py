"""The one exception that the command line shows without a traceback."""

import math


class UserError(ValueError):
    """Bad input. The message says what was found, where, and what to do next.

    It names arguments in backticks, as `max_length` or `template='plain'`. The command line shows those as flags.
    """


def require_at_least(least: float, **arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not least <= value < math.inf:
            raise UserError(f"`{name}` is {value}. Pass a number of at least {least}.")


def require_positive(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"`{name}` is {value}. Pass a number above 0.")


def require_counts(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int) and value >= 1):
            raise UserError(f"`{name}` is {value!r}. Pass a whole number of at least 1.")
