"""Writes the response template for a layout, in the format of transformers' `parse_response`.

Content is whatever no other field takes, so markup that belongs to no field is dropped as its `close_pattern`.
A streaming parser does not wait for optional markup at the end of a pattern, so each such piece has its own.
"""

import re
from typing import Any

from fnqlora.data.replies import markup
from fnqlora.data.replies.calls import Syntax
from fnqlora.data.replies.layout import CALL, END, START, THINK, Layout
from fnqlora.data.replies.markup import CONTENT, NAME, SPACE, Markup, either, pattern, preceded_by

_CONTROL = r"<\|\w+\|>"


def derive(layout: Layout) -> dict[str, Any]:
    stops = _stops(layout)
    fields = {"reasoning_content": _reasoning(layout, stops)}
    dropped = [r"\A\s+", stops, *_content_markup(layout)]
    if layout.syntax and layout.between(CALL, END):
        closing = _call_closing(layout)
        fields["tool_calls"] = _calls(layout, layout.syntax, closing)
        dropped += _markup_after_calls(layout, closing)
    fields["content"] = {"close_pattern": either(dropped) + r"\s*", "repeats": True, "join": "\n"}

    # A prompt that does not end within an assistant's turn holds no part of the reply.
    anchor = either(map(pattern, layout.anchors))
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": rf"\A(?:(?>.*{anchor})(?!.*{stops})|.*)",
        "fields": fields,
    }


def _stop_tags(layout: Layout) -> list[str]:
    """The tags that end a turn, each alone, since generation stops at any and leaves it out."""
    stops = [tag for ending in layout.endings for tag in markup.tags(ending)]
    if layout.syntax and not _call_closing(layout):
        stops += [tag for ending in layout.between(CALL, END) for tag in markup.tags(ending)]
    return [*stops, layout.template.vocabulary.named["eos_token"]]


def _stops(layout: Layout) -> str:
    return either(map(re.escape, _stop_tags(layout)))


def _start(layout: Layout) -> str:
    """The start of a reply, or the end of its thought."""
    return either([r"\A", *(pattern(thought.closing) for thought in (layout.thought, THINK) if thought)])


def _reasoning(layout: Layout, stops: str) -> dict[str, Any]:
    """A thought comes first: in the template's markers, or in the <think> block of a template that has none."""
    own = layout.thought
    skipped = [*layout.leads, own.opening + own.closing] if own else layout.leads
    start = rf"\A(?:{SPACE}{either(map(pattern, skipped))})?" if skipped else r"\A"
    if own == THINK:
        opening = "<think>"
        closing = "</think>"
    elif own:
        opening = either([pattern(own.opening), r"<think>\n"])
        closing = either([pattern(own.closing), rf"</think>(?<={start}{SPACE}<think>\n.*)"])
    else:
        opening = r"<think>\n"
        closing = "</think>"
    return {
        "open_pattern": preceded_by(start) + opening,
        "close_pattern": either([closing, rf"{stops}\s*\Z"]) + r"\s*",
    }


def _content_markup(layout: Layout) -> list[str]:
    patterns = [preceded_by(_start(layout)) + pattern(lead) for lead in layout.leads]
    for ending in layout.endings:
        if words := markup.before(ending, markup.tags(ending)):
            patterns.append(rf"{pattern(words)}(?=\s*(?:{_stops(layout)}|\Z))")
    return patterns


def _without_stop(layout: Layout, after_call: Markup) -> Markup:
    """What follows the last call, less the end of the turn. That is its last tag if it is not the content's."""
    if not any(layout.between(CONTENT, END)):
        return after_call
    stops = [tag for ending in layout.endings for tag in markup.tags(ending)]
    return markup.before(after_call, stops + markup.tags(after_call[-1:]))


def _call_closing(layout: Layout) -> Markup:
    """What follows every call."""
    last = [_without_stop(layout, gap) for gap in layout.between(CALL, END)]
    following = layout.between(CALL, CALL) + layout.between(CALL, CONTENT)
    return markup.common_start(*following, *(layout.between(CALL, END) if following else last))


def _markup_after_calls(layout: Layout, closing: Markup) -> list[str]:
    """What ends the calls as a group, or their turn."""
    if not closing:
        return []
    gaps = [*layout.between(CALL, END), *layout.between(CALL, CONTENT)]
    stop_tags = _stop_tags(layout)
    if not any(layout.between(CONTENT, END)):
        gaps.append(layout.before_result[: len(closing) + 1])
    patterns = []
    for gap in gaps:
        if rest := markup.before(gap[len(closing) :], stop_tags):
            patterns.append(preceded_by(pattern(closing)) + pattern(rest))
    return patterns


def _calls(layout: Layout, syntax: Syntax, closing: Markup) -> dict[str, Any]:
    following = [gap[len(closing) :] for gap in layout.between(CALL, CALL)]
    if markup.tags(closing):
        close = after_a_call = pattern(closing)
    else:
        close, after_a_call = _without_closing_tag(layout, syntax, closing, following)
    openings = [_opening(syntax, gap, after_a_call) for gap in following]
    for gap in _first_openings(layout):
        openings += [_opening(syntax, gap, _start(layout)), _native_opening(layout, syntax, gap)]
    # A call that is cut off is not opened, and so stays in the content.
    return {"open_pattern": rf"{either(openings)}(?=.*?{close})", "close_pattern": close + r"\s*", **syntax.field}


def _without_closing_tag(layout: Layout, syntax: Syntax, closing: Markup, following: list[Markup]) -> tuple[str, str]:
    """A bracket closes a call only where no more of it can follow. Also gives what stands before a later call."""
    bracket = pattern(closing) or f"(?<={re.escape(syntax.body[-1])})"
    # Bare JSON needs space before it, or a call could open and close in one place for ever.
    next_call = either(pattern(gap) or rf"(?<=\s){syntax.start}" for gap in following)
    group_end = either(pattern(_without_stop(layout, gap)[len(closing) :]) for gap in layout.between(CALL, END))
    close = rf"{bracket}(?=\s*(?:{next_call}|{group_end}|{_stops(layout)}|{_CONTROL}|\Z))"

    first_call = either(pattern(gap) or _start(layout) + SPACE + syntax.start for gap in _first_openings(layout))
    return close, rf"{first_call}(?:(?!{group_end}).)*{bracket}"


def _first_openings(layout: Layout) -> list[Markup]:
    """What stands before a reply's first call, less what would stand there before content too."""
    openings = layout.between(CONTENT, CALL)
    for gap in layout.between(START, CALL):
        lead = next((lead for lead in layout.leads if gap[: len(lead)] == lead), ())
        openings.append(gap[len(lead) :])
    return openings


def _native_opening(layout: Layout, syntax: Syntax, gap: Markup) -> str:
    """Models vary the opening of a call that starts with no tag, so that the template shows only one of its forms."""
    start = preceded_by(_start(layout))
    if not gap:  # Llama may put a control token before the JSON.
        return rf"{start}{_CONTROL}(?=\s*{syntax.start})"
    address = markup.before(gap, [NAME])
    if syntax.has_name or not address or markup.tags(address) or not markup.tags(gap[-1:]):
        return ""
    # gpt-oss may put the tool's name anywhere among the fields of a message's header.
    last = pattern(gap[-1:])
    field = rf"(?:(?!{last})(?:{markup.TAG.pattern}|\w++|\s)){{0,16}}?"
    return rf"{start}{field}{pattern(address)}(?P<name>[\w.-]++){field}{last}"


def _opening(syntax: Syntax, gap: Markup, context: str) -> str:
    """A call that starts with no tag could be prose, and so counts only after `context`."""
    text = pattern(gap) if syntax.has_name else markup.pattern_with_name(gap)
    if markup.tags(markup.before(gap, [NAME])) or gap[:1] == ("<",):
        return text
    return preceded_by(context) + text + (rf"(?=\s*{syntax.start})" if syntax.start else "")
