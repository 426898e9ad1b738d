"""The marks around what an export adds to a chat template, by which fnqlora gets the plain one back.

fnqlora supplies a run's system turn, tools and prompt template itself, and a new run must not inherit them.
"""

import re

_BEGIN, _END = "{# Added by fnqlora, so that prompts are as in training. #}\n", "{# End of what fnqlora added. #}\n"
_ADDITION = re.compile(rf"{re.escape(_BEGIN)}.*?\n{re.escape(_END)}", re.DOTALL)


def wrap(source: str, before: list[str], after: list[str]) -> str:
    """With these Jinja statements, one to a line, around it. They write no white space."""
    if after:
        source = source.removesuffix("\n")  # Jinja drops that only at the very end.
    return _addition(before) + source + _addition(after)


def unwrap(source: str) -> str:
    return _ADDITION.sub("", source)


def as_its_own(source: str) -> str:
    """Without the marks, so that the additions stay."""
    return source.replace(_BEGIN, "").replace(_END, "")


def _addition(statements: list[str]) -> str:
    lines = "".join(f"{{% {statement} %}}\n" for statement in statements)
    return lines and _BEGIN + lines + _END
