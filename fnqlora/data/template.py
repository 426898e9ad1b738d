"""Chooses the chat template, and renders conversations with it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from fnqlora.data.exported_template import unwrap
from fnqlora.data.rows import IMAGE_MARK, BadRow, DataRow
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.errors import UserError

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.jinja"))}
FIXED_DATE = datetime(2025, 1, 1)
# The templates of models that also see take a turn's text only as a list of parts. llama.cpp has no `dict`.
_AS_PARTS = (
    "{% set parted = namespace(turns=[]) %}{% for turn in messages %}"
    "{% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}"
    "{% set parted.turns = parted.turns + "
    "[{'role': turn.role, 'content': parts} if turn | length == 2 else dict(turn, content=parts)] %}"
    "{% endfor %}{% set messages = parted.turns %}"
)
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
_NO_KEYWORDS = ("messages", "tools", "documents", "add_generation_prompt", "chat_template", "conversations")

Span = tuple[int, int]  # in characters


@dataclass(frozen=True)
class Template:
    name: str
    source: str
    vocabulary: Vocabulary
    keywords: Mapping[str, Any] = field(default_factory=dict)  # a row's own

    @property
    def cure(self) -> str:
        name = "chatml" if self.vocabulary.control.fullmatch("<|im_end|>") else "plain"
        return f"Pass `template={name!r}`, which renders every role and tool calls, or a file of your own."

    def render(self, messages: list[DataRow], tools: list[DataRow] | None = None, *, prompt: bool = False) -> str:
        return self._render(messages, tools, add_generation_prompt=prompt)[0][0]

    def render_marked(self, messages: list[DataRow], tools: list[DataRow] | None) -> tuple[str, list[Span]]:
        """The text, and the spans within the template's `{% generation %}` markers if it has any."""
        marked = "endgeneration" in self.source and re.search(r"\{%-?\s*generation\s*-?%\}", self.source)
        texts, spans = self._render(messages, tools, return_assistant_tokens_mask=bool(marked))
        return texts[0], spans[0] if marked else []

    @functools.cached_property
    def _takes_images(self) -> bool:
        text = {"type": "text", "text": "fnqa"}
        try:
            shown, plain = (self.render([{"role": "user", "content": x}]) for x in ([{"type": "image"}, text], [text]))
        except BadRow:
            return False
        return shown != plain and "fnqa" in shown and "'type'" not in shown

    def _with_parts(self, message: DataRow) -> DataRow:
        """A template that takes no image as a part gets the marks in the text."""
        rest = {name: value for name, value in message.items() if name != "images"}
        pieces = filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
        parts = [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]
        return rest | {"content": parts} if self._takes_images else rest

    def _render(self, messages: list[DataRow], tools: list[DataRow] | None, **options: bool) -> Any:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = [self._with_parts(message) if "images" in message else message for message in messages]
        named = self.vocabulary.named | dict(self.keywords)
        try:
            return render_jinja_template([messages], tools, chat_template=self.source, **options, **named)
        except TemplateSyntaxError as error:
            raise UserError(f"The template ({self.name}), line {error.lineno}: {error.message}") from None
        except Exception as error:  # A template is a program, and can raise anything.
            roles = ", ".join(message["role"] for message in messages[:8])
            fault = f"the template ({self.name}) refuses the turns {roles}: {str(error).rstrip('.')}."
            raise BadRow(f"{fault} {self.cure}") from None


def find(choice: str | None, tokenizer: Any) -> Template:
    """The template that `choice` names, else the model's own, else the plain one."""
    vocabulary, templates = Vocabulary(tokenizer), tokenizer.chat_template or {}
    templates = templates if isinstance(templates, dict) else {"default": templates}
    templates = {name: unwrap(source) for name, source in templates.items()}
    if choice is None and templates.keys() & {"default", "tool_use"}:
        source = templates.get("default") or BUILT_IN["plain"].read_text()
        if "tool_use" in templates:  # As in transformers, but in one source, so that it can be saved as one.
            with_tools, without = (text.removesuffix("\n") for text in (templates["tool_use"], source))
            source = "{% if tools +%}" + with_tools + "{%+ else +%}" + without + "{%+ endif %}"
        return Template("the model's own", source, vocabulary)
    name = "plain" if choice is None else choice
    if name in templates:
        return Template(f"the model's {name}", templates[name], vocabulary)
    if name == "chatml" and not vocabulary.control.fullmatch("<|im_end|>"):
        raise UserError("This tokenizer has no <|im_end|> token for ChatML. Pass `template='plain'`.")
    try:
        source = BUILT_IN.get(name, Path(name).expanduser()).read_text("utf-8-sig")
    except (OSError, UnicodeError):
        names = ", ".join([*BUILT_IN, *templates])
        raise UserError(f"`template` {name!r} is not a UTF-8 Jinja file, nor one of {names}.") from None
    return Template(name, unwrap(source), vocabulary)


def check_keywords(template: Template, keywords: Mapping[str, Any]) -> str | None:
    """The fault, if one of them cannot act."""
    for name in keywords:
        if name in _NO_KEYWORDS or not name.isidentifier() or not re.search(rf"\b{name}\b", template.source):
            return f"has {name!r}, which is no keyword of the template ({template.name})."
    return None


def with_defaults(template: Template, keywords: Mapping[str, Any]) -> Template:
    """In the source itself, so that all who use it see the same, unless they pass other values."""
    if fault := check_keywords(template, keywords):
        raise UserError(f"`template_kwargs` {fault} Leave it out.")
    source = template.source
    for name, value in keywords.items():
        start = f"{{% if {name} is not defined %}}{{% set {name} = "
        earlier = re.escape(start) + r"[^\n]* %\}\{% endif %\}\n"  # from the run that this one starts from
        source = f"{start}{literal(value)} %}}{{% endif %}}\n" + re.sub(earlier, "", source, count=1)
    return replace(template, source=source)


def literal(value: Any) -> str:
    """A JSON value as a Jinja expression on one line, in which text stays text."""
    if isinstance(value, str):
        # Servers choose a parser by the tags that a template's source holds, so none may stand there in one piece.
        pieces = re.split(r"(?<=[<\[])(?=.)", value)
        quoted = " + ".join(f"'{piece.translate(_ESCAPES)}'" for piece in pieces)
        return quoted if len(pieces) == 1 else f"({quoted})"
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[ " + ", ".join(map(literal, value)) + " ]"
    if isinstance(value, float):
        digits = format(Decimal(repr(value)), "f")  # llama.cpp reads no exponent.
        return digits if "." in digits else f"{digits}.0"
    return str(value).lower()


def settle(template: Template) -> Template:
    """Fixes the date, and supplies parts and a missing BOS, in the source itself, so that generation sees the same."""
    if "strftime_now" in template.source and "macro strftime_now" not in template.source:
        codes = [f"%{code}" for code in [*"aAbBdFHIjmMpSTyY", "-d", "-m"]]
        values = [FIXED_DATE.strftime(code.replace("-", "")).lstrip("0" * ("-" in code)) for code in codes]
        filters = "".join(f"|replace('{code}','{value}')" for code, value in zip(codes, values, strict=True))
        macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
        template = replace(template, source=macro + template.source)
    if not _writes_text(template) and _writes_text(wrapped := replace(template, source=_AS_PARTS + template.source)):
        template = wrapped
    text = template.render([{"role": "user", "content": "a"}], prompt=True)
    vocabulary = template.vocabulary
    if vocabulary.bos_id is not None and vocabulary.named["bos_token"] not in text:
        template = replace(template, source="{{ bos_token }}" + template.source)
    return template


def settled(tokenizer: Any) -> Template:
    """The tokenizer's own template, as training and generation use it."""
    return settle(find(None, tokenizer))


def _writes_text(template: Template) -> bool:
    try:
        text = template.render([{"role": "user", "content": "fnqa"}, {"role": "assistant", "content": "fnqb"}])
    except BadRow:
        return False
    return "fnqa" in text and "fnqb" in text
