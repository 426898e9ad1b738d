"""A chat template that turns a bare question into the prompt that `fnqlora generate` builds for it.

It keeps to the Jinja that transformers and llama.cpp's own engine both have.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fnqlora.data import column_templates, exported_template, prompts, template
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import IMAGE_MARK, BadRow, fold
from fnqlora.data.template import literal

_QUESTION = {"role": "user", "content": "fnqmark"}
_LAST_TAG = re.compile(r"<\w+>\Z")
MODEL_OPENS_THE_TAG = "fnq_model_opens_the_tag"  # a variable of the template


class _Opening(NamedTuple):
    """Of a reply."""

    head: str
    tag: str  # such as <think>, if it ends in that without the white space that usually follows


def with_defaults(tokenizer: Any, notes: Mapping[str, Any]) -> str:
    """The tokenizer's plain template, inside statements that supply what the run's `notes` say every prompt had."""
    plain = template.find(None, tokenizer)
    if "chat" not in notes:  # A run's own is settled already.
        plain = template.settle(plain)
    before, after = [], []
    prompt = prompt_template(notes)
    if "images" in notes and (prompt or notes["images"].get("side")):
        before += _filling_beside_images(prompt or "{text}", notes["images"])
    elif prompt is not None:
        before += _filling(prompt, _takes_parts(plain))
    if system := notes.get("system"):
        before += _default_system(system)
    if tools := notes.get("tools"):
        before += ["if not tools", f"set tools = {literal(tools)}", "endif"]
    if (opening := _trained_opening(tokenizer, plain, notes)) is not None:
        before += ["set fnq_opens = add_generation_prompt and messages[-1].role == 'user'"]
        if (thinks := thinks_by_default(tokenizer, plain.source)) is not None:  # A caller may ask for the other.
            as_trained = f"enable_thinking is not defined or enable_thinking == {literal(thinks)}"
            before += [f"set fnq_opens = fnq_opens and ({as_trained})"]
        before += ["set add_generation_prompt = add_generation_prompt and not fnq_opens"]
        after += _writing("fnq_opens", opening.head)
        after += _writing(f"fnq_opens and not {MODEL_OPENS_THE_TAG}", opening.tag)
    return exported_template.wrap(plain.source, before, after)


def prompt_template(notes: Mapping[str, Any]) -> str | None:
    """The one that all the run's sources had, unless it is a bare column."""
    templates = prompts.templates_of(notes)
    if len(templates) > 1 or not templates[0] or column_templates.split(templates[0])[0] == ["", ""]:
        return None
    return templates[0]


def thinks_by_default(tokenizer: Any, source: str) -> bool | None:
    """The `enable_thinking` that a template assumes. None if that makes no difference to a prompt."""

    def prompt(**variables: bool) -> str:
        options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
        return tokenizer.apply_chat_template([_QUESTION], **options, **variables)

    alike = [value for value in (True, False) if prompt(enable_thinking=value) == prompt()]
    return alike[0] if len(alike) == 1 else None


def _default_system(system: str) -> list[str]:
    """A caller's own wins, and an empty one asks for none."""
    return [
        "set fnq = namespace(turns=[], has_system=false)",
        "for fnq_turn in messages",
        "set fnq_is_system = fnq_turn.role == 'system' or fnq_turn.role == 'developer'",
        "set fnq.has_system = fnq.has_system or fnq_is_system",
        "if not fnq_is_system or fnq_turn.content",
        "set fnq.turns = fnq.turns + [fnq_turn]",
        "endif",
        "endfor",
        f"set fnq_system = {literal({'role': 'system', 'content': system})}",
        "set messages = fnq.turns if fnq.has_system else [fnq_system] + fnq.turns",
    ]


def _filling(prompt: str, takes_parts: bool) -> list[str]:
    """Each user turn fills the prompt template: with its text, or if there are several columns with an object."""
    texts, names = column_templates.split(prompt)
    statements = [
        "set fnq = namespace(turns=[], text='', rest='', has_the_form=false)",
        "for fnq_turn in messages",
        "set fnq.text = fnq_turn.content if fnq_turn.role == 'user' else none",
    ]
    if len(column_templates.placeholders(prompt)) > 1:
        spelled = {fold(name): literal(name) for name in reversed(names)}
        values = [f"(fnq.text[{spelled[fold(name)]}] | string)" for name in names]
        statements += ["set fnq.has_the_form = fnq.text is not mapping"]
        for name in spelled.values():
            statements += [f"if fnq.text is mapping and {name} not in fnq.text"]
            statements += [f"set fnq_error = raise_exception('The user turn lacks the column ' + {name})", "endif"]
    else:
        values = ["fnq.text"] * len(names)
        if takes_parts:  # Servers then pass all text in that way.
            statements += ["if fnq.text and fnq.text is not string and fnq.text | length == 1"]
            statements += ["set fnq.text = fnq.text[0].text", "endif"]
        statements += ["set fnq.has_the_form = fnq.text is not string"]
        statements += _has_the_form(texts) if column_templates.PLACEHOLDER.sub("", prompt).strip() else []
    pieces = [literal(texts[0])]
    for value, text in zip(values, texts[1:], strict=True):
        pieces += [value, literal(text)]
    filled = "{ 'role': 'user', 'content': " + " + ".join(pieces) + " }"
    return [
        *statements,
        f"set fnq.turns = fnq.turns + [fnq_turn if fnq.has_the_form else {filled}]",
        "endfor",
        "set messages = fnq.turns",
    ]


def _filling_beside_images(prompt: str, placing: Mapping[str, Any]) -> list[str]:
    """`Trained.filled`, for turns that come as parts. A prompt of several columns is left to the caller to fill."""
    if len(column_templates.placeholders(prompt)) > 1:
        prompt = "{text}"
    texts, bare = (column_templates.split(each)[0] for each in (prompt, prompt.replace(IMAGE_MARK, "")))
    if len(texts) == 1:
        is_as_given = [f"set fnq.has_the_form = fnq.text | trim not in ['', {literal(bare[0].strip())}]"]
    else:
        is_as_given = ["set fnq.has_the_form = false", *(_has_the_form(bare) if "".join(bare).strip() else [])]
    arranging = []
    if side := placing.get("side"):
        gap, room = literal(placing.get("gap") or ""), "[''] * (fnq_images | length)"
        words = f"({gap} + fnq_words if fnq_words else '')" if side == "first" else f"(fnq_words and fnq_words + {gap})"
        arranging = [
            "if fnq_images",
            "set fnq_words = (fnq.text if fnq.has_the_form else fnq_pieces | join) | trim",
            f"set fnq_pieces = {room} + [{words}]" if side == "first" else f"set fnq_pieces = [{words}] + {room}",
            "set fnq.has_the_form = false",
            "endif",
        ]
    return [
        "set fnq = namespace(turns=[], text='', rest='', has_the_form=false, parts=[])",
        "for fnq_turn in messages",
        "set fnq_parts = [{ 'type': 'text', 'text': fnq_turn.content }] if fnq_turn.content is string "
        "else fnq_turn.content or []",
        "set fnq.text = fnq_parts | selectattr('type', 'equalto', 'text') | map(attribute='text') | join",
        "set fnq_images = fnq_parts | rejectattr('type', 'equalto', 'text') | list",
        *is_as_given,
        f"set fnq_pieces = ({' + fnq.text + '.join(map(literal, texts))}).split({literal(IMAGE_MARK)})",
        "if fnq_pieces | length != fnq_images | length + 1",
        "set fnq_pieces = [''] * (fnq_images | length) + [fnq_pieces | join]",
        "endif",
        *arranging,
        "set fnq.parts = []",
        "for fnq_piece in fnq_pieces",
        "set fnq.parts = fnq.parts + ([{ 'type': 'text', 'text': fnq_piece }] if fnq_piece else [])",
        "set fnq.parts = fnq.parts + fnq_images[loop.index0:loop.index]",
        "endfor",
        "set fnq_filled = { 'role': 'user', 'content': fnq.parts if fnq_images else fnq_pieces | join }",
        "set fnq.turns = fnq.turns + [fnq_turn if fnq.has_the_form or fnq_turn.role != 'user' else fnq_filled]",
        "endfor",
        "set messages = fnq.turns",
    ]


def _has_the_form(texts: list[str]) -> list[str]:
    """`prompts.has_the_form`, without regular expressions. Each placeholder stands for at least one character."""
    first, *middle, last = map(literal, texts)
    statements = [
        f"if fnq.text is string and fnq.text.startswith({first})",
        # On a copy, or llama.cpp would conclude from the slice that the template takes lists.
        f"set fnq.rest = ('' + fnq.text)[({first} | length):]",
    ]
    for text in middle:
        statements += ["set fnq.rest = fnq.rest[1:]"]
        if text != "''":
            statements += [f"set fnq.rest = fnq.rest.split({text}, 1)[1] if {text} in fnq.rest else ''"]
    return [*statements, f"set fnq.has_the_form = fnq.rest != '' and fnq.rest[1:].endswith({last})", "endif"]


def _takes_parts(plain: template.Template) -> bool:
    in_parts = _QUESTION | {"content": [{"type": "text", "text": _QUESTION["content"]}]}
    try:
        return plain.render([in_parts]) == plain.render([_QUESTION])
    except BadRow:
        return False


def _trained_opening(tokenizer: Any, plain: template.Template, notes: Mapping[str, Any]) -> _Opening | None:
    """What stood before a reply in training, if that is not the generation prompt, which may open a <think>."""
    if "chat" not in notes or notes.get("sampled"):
        return None
    prompter, chat = prompts.Prompter(tokenizer, as_trained=True), Chat([turn("user", _QUESTION["content"])])
    trained = prompter.of_chat(chat)
    closed, prompted = plain.render([_QUESTION]), plain.render([_QUESTION], prompt=True)
    for text in prompted, prompter.text_of_chat(chat):
        ends = range(len(text), len(closed) - 1, -1) if text.startswith(closed) else ()
        for end in ends:
            if plain.vocabulary.encode([text[:end]])[0].ids == trained:
                return None if text[:end] == prompted else _split_opening(text[len(closed) : end], prompted)
    return None


def _split_opening(opening: str, prompted: str) -> _Opening:
    tag = _LAST_TAG.search(opening)
    if tag and prompted.rstrip().endswith(opening):
        return _Opening(opening[: tag.start()], tag[0])
    return _Opening(opening, "")


def _writing(condition: str, text: str) -> list[str]:
    return [f"if {condition} %}}{{{{ {literal(text)} }}}}{{% endif"] if text else []
