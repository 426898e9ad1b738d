"""The `fnqlora` command: flags in, and for bad input one clear message out.

Each command is a module of this package. Only here are flags known by name.
"""

import importlib
import sys
import traceback
from collections.abc import Sequence

from fnqlora.cli import failure, parsing
from fnqlora.cli.flags import COMMANDS
from fnqlora.cli.spelling import as_flags
from fnqlora.console import printable
from fnqlora.errors import UserError


def main(argv: Sequence[str] | None = None) -> None:
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return
    with failure.reported_once() as reporter:
        try:
            if name not in COMMANDS:
                raise UserError(f"Unknown command {name!r}.\n{_usage()}")
            flags = parsing.parse(name, words)
            importlib.import_module(f"fnqlora.cli.{name}").main(flags)  # last, because torch takes seconds
        except BrokenPipeError:
            raise SystemExit(1) from None
        except parsing.BadFlags as error:
            reporter.fail(str(error), 2)
        except (UserError, OSError) as error:
            reporter.fail(printable(f"Error: {as_flags(str(error))}"), 1)
        except KeyboardInterrupt:
            reporter.fail("Interrupted.", 130)
        except Exception:
            reporter.fail(printable(traceback.format_exc()), 1)


def _usage() -> str:
    lines = [f"  {name:10}{(kind.__doc__ or '').partition('. ')[0].rstrip('.')}" for name, kind in COMMANDS.items()]
    return "\n".join(["usage: fnqlora COMMAND [--help] [FLAGS]", "", *lines])
