"""Renders replies whose parts are placeholders, to see what a chat template writes around them."""

from typing import Any

from fnqlora.data.replies.markup import CALL_ID, CONTENT, NAME, QUESTION, REASONING, RESULT
from fnqlora.data.rows import DataRow
from fnqlora.data.template import Template

ARGUMENTS = {"fnqkeya": "fnqvaluea", "fnqkeyb": "fnqvalueb"}
THINKING_ON = {"enable_thinking": True, "thinking": True}
THINKING_OFF = {"enable_thinking": False, "thinking": False}

_PROPERTIES = {key: {"type": "string", "description": "A value."} for key in ARGUMENTS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}]
_USER = {"role": "user", "content": QUESTION}
NEXT_USER = {"role": "user", "content": RESULT}
TOOL_RESULT = {"role": "tool", "content": RESULT, "name": NAME, "tool_call_id": CALL_ID}


def reply(*, content: bool = False, reasoning: bool = False, calls: int = 0, arguments: DataRow = ARGUMENTS) -> DataRow:
    message: DataRow = {"role": "assistant", "content": CONTENT if content else ""}
    if reasoning:
        message |= {"reasoning_content": REASONING, "thinking": REASONING}
    if calls:
        call = {"id": CALL_ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}
        message["tool_calls"] = [call] * calls
    return message


REPLIES = [
    reply(content=True),
    reply(content=True, reasoning=True),
    reply(calls=1),
    reply(calls=2),
    reply(calls=1, content=True),
    reply(calls=1, reasoning=True),
    reply(calls=1, content=True, reasoning=True),
]


def render(template: Template, *turns: DataRow, prompt: bool = False, **keywords: Any) -> str:
    """All that follows the text of a question, with `turns` after it. Empty if the template refuses them."""
    from transformers.utils.chat_template_utils import render_jinja_template

    tools = TOOLS if any("tool_calls" in turn for turn in turns) else None
    keywords = template.vocabulary.named | keywords
    try:
        texts, _ = render_jinja_template(
            [[_USER, *turns]], tools, chat_template=template.source, add_generation_prompt=prompt, **keywords
        )
    except Exception:  # A template is a program, and can raise anything.
        return ""
    return texts[0].rpartition(QUESTION)[2] if QUESTION in texts[0] else ""
