"""What inference needs from training: a prompt's tokens, and the token that ends a reply."""

import contextlib
import re
from bisect import bisect_right
from operator import itemgetter
from typing import Any

from fnqlora.data import shapes, template
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import JSON, BadRow, as_row
from fnqlora.data.spans import SpanFinder
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.errors import UserError

_REPLY = "Hello"


def has_the_form(text: str, prompt_template: str) -> bool:
    """Whether `text` could have come from the template, which has some text of its own."""
    pieces, position = [], 0
    for match in shapes.PLACEHOLDER.finditer(prompt_template):
        pieces += [re.escape(prompt_template[position : match.start()]), ".+?" if match[1] else re.escape(match[0][0])]
        position = match.end()
    has_words = bool(shapes.PLACEHOLDER.sub("", prompt_template).strip())
    return has_words and bool(re.fullmatch("".join(pieces) + re.escape(prompt_template[position:]), text, re.DOTALL))


def user_turn(text: str, prompt_template: str) -> str:
    """`text` is the template's one column, a JSON object of its several columns, or the filled template."""
    columns = shapes.placeholders(prompt_template)
    if len(columns) == 1:
        filled = has_the_form(text, prompt_template)
        return text if filled else shapes.fill(prompt_template, as_row({columns[0]: text}))
    with contextlib.suppress(ValueError, BadRow, RecursionError):
        return shapes.fill(prompt_template, as_row(JSON.decode(text)))
    if has_the_form(text, prompt_template):
        return text
    example = ", ".join(f'"{column}": "..."' for column in columns)
    raise UserError(f"The run's prompts were {prompt_template!r}. Pass their columns as the prompt: '{{{example}}}'.")


def of_text(tokenizer: Any, text: str) -> list[int]:
    vocabulary = Vocabulary(tokenizer)
    ids, bos = vocabulary.encode([text])[0].ids, vocabulary.bos_id
    return ids if bos is None or ids[:1] == [bos] else [bos, *ids]


def of_chat(tokenizer: Any, system: str | None, user: str, as_trained: bool, tools: Any = None) -> list[int]:
    """With `as_trained`, the tokens that stood before a reply in training, which a generation prompt may not be."""
    turns = [*([turn("system", system)] if system else []), turn("user", user)]
    try:
        chosen = _template(tokenizer)
        whole = SpanFinder(chosen)(Chat([*turns, turn("assistant", _REPLY)], tools))
        prompted = chosen.render([each.message for each in turns], tools, prompt=True)
    except BadRow as fault:
        cure = " Leave the system turn out." if system else ""
        raise UserError(f"The prompt cannot be built: {str(fault).partition(' Pass `')[0]}{cure}") from None
    trained, asked = chosen.vocabulary.encode([whole.text, prompted])
    if not as_trained:
        return asked.ids
    first_target = bisect_right(trained.offsets, whole.spans[0][0], key=itemgetter(1))
    same = [a == b for a, b in zip(trained.ids, asked.ids, strict=False)]
    return trained.ids[: max(first_target, [*same, False].index(False))]


def end_of_turn(tokenizer: Any) -> list[int]:
    """The first control token after a reply, or else the first added one. Ordinary text is never a stop."""
    try:
        chosen = _template(tokenizer)
        text = SpanFinder(chosen)(Chat([turn("user", "a"), turn("assistant", _REPLY)])).text
    except (BadRow, UserError):
        return []
    vocabulary = chosen.vocabulary
    added = {id_ for id_, token in vocabulary.backend.get_added_tokens_decoder().items() if token.content.strip()}
    after = vocabulary.encode([text.rpartition(_REPLY)[2]])[0].ids
    return ([id_ for id_ in after if id_ in vocabulary.control_ids] or [id_ for id_ in after if id_ in added])[:1]


def _template(tokenizer: Any) -> template.Template:
    return template.settle(template.find(None, tokenizer, Vocabulary(tokenizer)))
