"""What becomes of a field that no shape reads: it is noted, unless it changes what should be learned."""

import re
from typing import Any

from fnqlora.data.rows import BadRow, Fields, as_switch, is_list

LEARN = re.compile(
    r"(is_|do_|should_|use_|compute_|calculate_)?(train(ing|able)?|learn|(step_)?loss)(_on|_flag|_mask)?"
)
SKIP = re.compile(r"(is_)?(masked|ignored?|skip(ped)?|excluded?)(_from)?(_loss|_training)?")
WEIGHT = re.compile(r"((loss|sample|example|train)_)?weight|loss_scale")
_VERDICT = re.compile(r"label|kto_tag|thumbs_up|(is_)?(correct|desirable)")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_(url|path|file)s?)?|pixel_values")
_OF_A_CONVERSATION = ("tool_calls", "function_call", "tools", "functions", "chat_template_kwargs")
_BY_TOKEN = re.compile(r"labels|(loss|completion|assistant)_masks?|train(ing)?_details?")
_NO_MEDIA = "cannot be learned from, as images, video and sound are not supported. Take such rows out"
_INDEX = re.compile(r"\[\d+\]")


def names(row: Fields, chosen_by_user: bool) -> list[str]:
    """For the notes. With `chosen_by_user`, templates or a shape name the columns, and the others may mean anything."""
    found = []
    for fields, name, value in row.unread():
        fault = _always(name, value) or (None if chosen_by_user else _beside_a_conversation(name, value))
        if fault:
            raise BadRow(f"field {fields.name(name)!r} {fault}, or rename the field if it means something else.")
        found.append(_INDEX.sub("[]", fields.name(name)))
    return list(dict.fromkeys(found))


def _always(name: str, value: Any) -> str | None:
    if _MEDIA.fullmatch(name) and not isinstance(value, str | int | float):
        return _NO_MEDIA
    if (LEARN.fullmatch(name) and as_switch(value) is False) or (SKIP.fullmatch(name) and as_switch(value)):
        return f"is {value!r}, so this is not to be learned. Take such rows out"
    return None


def _beside_a_conversation(name: str, value: Any) -> str | None:
    if _MEDIA.fullmatch(name) and isinstance(value, str):
        return _NO_MEDIA
    if _VERDICT.fullmatch(name) and (as_switch(value) is False or str(value) == "-1"):
        return f"is {value!r}, which marks a bad reply that would be learned. Take such rows out"
    if name == "mask" and as_switch(value) is not None:
        return "could mean to learn this or not to. Write it as 'train'"
    if WEIGHT.fullmatch(name) and not as_switch(value) and re.fullmatch(r"[\d.e-]+|False", str(value)):
        return f"is {value!r}, but all examples weigh the same. Name it in `extras`, for a loss of your own"
    if name in _OF_A_CONVERSATION or (_BY_TOKEN.fullmatch(name) and is_list(value) and not isinstance(value[0], str)):
        return "would change the example, and cannot be read here. Take it out"
    return None
