"""A Modelfile, with which Ollama prompts and stops a model as in training."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fnqlora.data import column_templates
from fnqlora.data.messages import Chat, turn
from fnqlora.data.prompts import Prompter
from fnqlora.data.rows import BadRow
from fnqlora.io.export import chat_template

_MARK = "fnqmark"


def modelfile(model: str, prompter: Prompter | None, notes: Mapping[str, Any], stops: Sequence[str]) -> str:
    """Without a `prompter` the model continues plain text. It is greedy, as `fnqlora generate` is."""
    template = "{{ .Prompt }}" if prompter is None else _template(prompter, chat_template.prompt_template(notes))
    lines = [f"FROM ./{model}", *([f'TEMPLATE """{template}"""'] if template else [])]
    if prompter and (system := notes.get("system")) and _fits_in_triple_quotes(system):
        lines += [f'SYSTEM """{system}"""']  # For several families, Ollama ignores the TEMPLATE.
    quotable = (stop for stop in stops if stop.isprintable() and '"' not in stop)
    lines += [f'PARAMETER stop "{stop}"' for stop in quotable]
    return "\n".join([*lines, "PARAMETER temperature 0", "PARAMETER repeat_penalty 1", ""])


def _fits_in_triple_quotes(text: str) -> bool:
    """A Modelfile has no escapes, and Ollama drops what is not printable. Both templates have the text anyway."""
    return '"""' not in text and text.replace("\n", "").isprintable()


def _template(prompter: Prompter, prompt: str | None) -> str | None:
    """Ollama's templates are Go's. This one joins the turns with the text that ours puts between them."""

    def around(*roles: str) -> list[str] | None:
        try:
            text = prompter.text_of_chat(Chat([turn(role, _MARK) for role in roles]))
        except BadRow:
            return None
        if prompter.vocabulary.bos_id is not None:  # Ollama adds it.
            text = text.removeprefix(prompter.vocabulary.named["bos_token"])
        pieces = [_text(piece) for piece in text.split(_MARK)]
        return pieces if len(pieces) == len(roles) + 1 else None

    if not (pieces := around("user", "assistant", "user")):
        return None
    opening, before_a_reply, after_a_reply, before_the_last = pieces
    if with_system := around("system", "user"):
        opening = _if(".System", "{{ .System }}".join(with_system[:2]), opening)
    after_a_user = _if("eq (len (slice $.Messages $i)) 1", before_the_last, before_a_reply)
    user = '{{ if eq .Role "user" }}' + _user_turn(prompt) + after_a_user
    reply = '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_a_reply + "{{ end }}"
    return opening + "{{ range $i, $_ := .Messages }}" + user + reply + "{{ end }}"


def _user_turn(prompt: str | None) -> str:
    """A prompt template of one column is filled, unless the turn already starts and ends as it does."""
    if prompt is None or len(column_templates.placeholders(prompt)) > 1:
        return "{{ .Content }}"
    texts = column_templates.split(prompt)[0]
    filled = "{{ .Content }}".join(map(_text, texts))
    if not "".join(texts).strip():
        return filled
    head, tail = (len(text.encode()) for text in (texts[0], texts[-1]))
    is_longer = f"gt (len .Content) {len(''.join(texts).encode())}"
    starts = f"eq (slice .Content 0 {head}) {_quoted(texts[0])}"
    ends = f"eq (slice .Content (len (slice .Content {tail}))) {_quoted(texts[-1])}"
    return _if(f"and ({is_longer}) ({starts}) ({ends})", "{{ .Content }}", filled)


def _text(text: str) -> str:
    return text and "{{ " + _quoted(text) + " }}"


def _quoted(text: str) -> str:
    """As a string of Go's, in printable characters."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False))


def _if(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"
