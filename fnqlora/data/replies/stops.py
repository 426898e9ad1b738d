"""Texts at which a reply ends."""

from collections.abc import Callable, Sequence


def before(text: str, stops: Sequence[str], partial: bool = False) -> str:
    """Up to the first stop. With `partial`, more is to come, and what may become a stop or a character is held back."""
    if found := [place for stop in stops if (place := text.find(stop)) >= 0]:
        return text[: min(found)]
    if not partial:
        return text
    text = text.rstrip("\ufffd")
    begun = (count for stop in stops for count in range(1, len(stop)) if text.endswith(stop[:count]))
    return text[: len(text) - max(begun, default=0)]


def reached(stops: Sequence[str], decode: Callable[[list[int]], str]) -> Callable[[list[int]], bool] | None:
    """Whether a reply's newest token completes one. `decode` keeps a space at the start."""
    if not stops:
        return None
    window = max(len(stop.encode()) for stop in stops) + 4  # tokens, each of a byte at least

    def ends(tokens: list[int]) -> bool:
        text = decode(tokens[-window:])
        return any(stop in text for stop in stops)

    return ends
