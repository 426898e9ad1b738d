"""A spreadsheet's number formats (ECMA-376, 18.8.31), with English separators, and without colours or padding."""

import decimal
import functools
import operator
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

_TOKEN = re.compile(r'(?is)"[^"]*"|[\\_*].|\[[^\]]*\]|general|e[+-]|(?<=/)[1-9]\d*|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d*\.?\d+)\]")
_COLOUR = re.compile(r"(?i)\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARE |= {"=": operator.eq, "<>": operator.ne}
_DIGITS = ("0", "#", "?")  # Where a number has no digit, the first shows a zero.
_LONGEST = 255  # characters: Excel's own limit

Tokens = Sequence[str]


class UnknownFormat(Exception):
    """It asks for something that is not done here, such as Chinese numerals."""


def format_text(text: str, code: str) -> str:
    section = _sections(code)[-1]
    if "@" not in section:
        return text
    return "".join(text if token == "@" else _literal(token) for token in section)


def format_number(value: float, code: str) -> str:
    sections = [section for section in _sections(code)[:3] if "@" not in section] or [("General",)]
    section, signed = _section_for(value, sections)
    size = Decimal(_general(abs(value)))
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        text = _render(size, section).strip()
        is_negative = signed and value < 0 and text != _render(Decimal(0), section).strip()
    return "-" * is_negative + text


@functools.lru_cache(maxsize=256)
def _sections(code: str) -> tuple[Tokens, ...]:
    if len(code) > _LONGEST:
        raise UnknownFormat
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return tuple(map(tuple, sections))


def _section_for(value: float, sections: Sequence[Tokens]) -> tuple[Tokens, bool]:
    """Also whether a minus is to be added, which it is not in a section that only negative numbers reach."""
    written = [_condition(section) for section in sections]
    defaults: list[tuple[str, float] | None] = [(">" if len(sections) == 3 else ">=", 0), ("<", 0), None]
    if len(sections) == 1 or (len(sections) == 2 and written[0] not in (None, (">", 0), (">=", 0))):
        defaults = [None, None]
    for section, own, default in zip(sections, written, defaults, strict=False):
        if (condition := own or default) is None:
            return section, True
        comparison, bound = condition
        if _COMPARE[comparison](value, bound):
            return section, not (comparison in ("<", "<=", "=") and bound <= 0)
    return (("General",) if written[-1] else sections[-1]), True


def _condition(section: Tokens) -> tuple[str, float] | None:
    found = next(filter(None, map(_CONDITION.fullmatch, section)), None)
    return (found[1], float(found[2])) if found else None


def _general(value: float) -> str:
    """A spreadsheet keeps 15 digits."""
    return str(value) if isinstance(value, int) else np.format_float_positional(value, 15, fractional=False, trim="-")


def _render(size: Decimal, tokens: Tokens) -> str:
    if not any(token in _DIGITS for token in tokens):
        return "".join(f"{size:f}" if token.lower() == "general" else _literal(token) for token in tokens)
    for at, token in enumerate(tokens):
        if token.lower() in ("e+", "e-"):
            return _scientific(size, tokens[:at], token, tokens[at + 1 :])
        if token == "/" and at and tokens[at - 1] in _DIGITS and re.match(r"[\d#?]", "".join(tokens[at + 1 :])):
            return _fraction(size, tokens[:at], tokens[at + 1 :])
    return _fixed(size.scaleb(2 * tokens.count("%")), tokens)


def _fixed(size: Decimal, tokens: Tokens) -> str:
    """A comma between digits groups them, and one after them divides by a thousand."""
    whole, decimals = _around_point(tokens)
    kinds = "".join("0" if token in _DIGITS else token if token in (",", ".") else " " for token in tokens)
    thousands = sum(map(len, re.findall(r"(?<=0),+(?![,0])", kinds)))
    grouped = bool(re.search("0,+0", kinds[: len(whole)]))
    before, _, after = f"{size.scaleb(-3 * thousands):.{_places(decimals)}f}".partition(".")
    text = _whole_digits(before, whole, grouped)
    return f"{text}.{_decimal_digits(after, decimals)}" if "." in tokens else text


def _scientific(size: Decimal, mantissa: Tokens, mark: str, exponent: Tokens) -> str:
    """With several digits before the point, the exponent is a multiple of their count."""
    whole, decimals = _around_point(mantissa)
    step = max(_places(whole), 1)
    power = size.adjusted() // step * step if size else 0
    if Decimal(f"{size.scaleb(-power):.{_places(decimals)}f}") >= 10**step:
        power += step
    sign = "-" if power < 0 else mark[1].strip("-")
    return _fixed(size.scaleb(-power), mantissa) + mark[0] + sign + _whole_digits(str(abs(power)), exponent)


def _fraction(size: Decimal, above: Tokens, below: Tokens) -> str:
    start = len(above)  # of the numerator
    while start and above[start - 1] in _DIGITS:
        start -= 1
    has_whole = _places(above[:start]) > 0
    if below[0] in _DIGITS:
        numerator, denominator = Fraction(size).limit_denominator(10 ** _places(below) - 1).as_integer_ratio()
    else:
        denominator = int(below[0])
        numerator = int((size * denominator).to_integral_value())
    whole, numerator = divmod(numerator, denominator) if has_whole else (0, numerator)
    prefix = _whole_digits(str(whole), above[:start])
    suffix = "".join(_literal(token) for token in below[1:] if token not in _DIGITS)
    if has_whole and not numerator:
        return prefix.rstrip() + "0" * (not whole and "0" not in above[:start]) + suffix
    return f"{prefix}{numerator}/{denominator}{suffix}"


def _around_point(tokens: Tokens) -> tuple[Tokens, Tokens]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point + 1 :]


def _places(tokens: Tokens) -> int:
    return sum(token in _DIGITS for token in tokens)


def _whole_digits(digits: str, tokens: Tokens, grouped: bool = False) -> str:
    """The places are filled from the right, and the first takes all that remain."""
    if not _places(tokens):
        tokens = [*tokens, "#"]
    first = next(at for at, token in enumerate(tokens) if token in _DIGITS)
    remaining = list(digits.lstrip("0"))
    written = 0
    pieces = []
    for at, token in reversed(list(enumerate(tokens))):
        if token not in _DIGITS:
            pieces.append("" if token == "," and at > first else _literal(token))
            continue
        if not remaining and token == "0":
            remaining.append("0")
        for _ in range(len(remaining) if at == first else min(len(remaining), 1)):
            pieces.append(remaining.pop() + "," * (grouped and written > 0 and written % 3 == 0))
            written += 1
    return "".join(reversed(pieces))


def _decimal_digits(digits: str, tokens: Tokens) -> str:
    remaining = iter(digits.rstrip("0"))
    pieces = []
    for token in tokens:
        if token in _DIGITS:
            pieces.append(next(remaining, "0" if token == "0" else ""))
        elif token != ",":
            pieces.append(_literal(token))
    return "".join(pieces)


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, and then its locale
        return token[2:-1].partition("-")[0]
    if token[0] in "_*" or _COLOUR.fullmatch(token) or _CONDITION.fullmatch(token):
        return ""
    if token.startswith("["):
        raise UnknownFormat
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")
