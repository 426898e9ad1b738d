"""The one exception that the command line shows without a traceback."""


class UserError(ValueError):
    """Bad input. The message says what was found, where, and what to do next."""
