"""Reads a reply's text by a response template.

transformers' parser raises at a malformed call, and takes one that is cut off for whole. So it is given an outline of
the template, which only divides the text. Each call is then read alone, and stays text if that fails.
"""

from typing import Any, NamedTuple

from fnqlora.data.replies.arguments import read_calls
from fnqlora.data.replies.calls import JSON_STRING
from fnqlora.data.rows import DataRow

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class Reply(NamedTuple):
    """What a model said, without the chat template's markup."""

    content: str
    reasoning: str
    tool_calls: list[DataRow]  # each {"type": "function", "function": {"name": ..., "arguments": {...}}}

    @property
    def message(self) -> DataRow:
        """The assistant's message, as transformers and TRL have it."""
        message: DataRow = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class Reader:
    def __init__(self, response_template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self.response_template = response_template
        whole = load_response_template(response_template)
        self._calls = whole.fields.get("tool_calls")
        self._anchor = whole.start_anchor_re
        fields = {
            name: {key: field[key] for key in _DELIMITERS if key in field} | {"transform": "{content}"}
            for name, field in response_template["fields"].items()
        }
        if self._calls:
            fields["tool_calls"] = _whole_call(self._calls)
        self._outline = load_response_template({"start_anchor_pattern": r"\A", "fields": fields})

    def prefill(self, prompt: str) -> str:
        """The part of the reply that its prompt holds."""
        ends = [found.end() for found in self._anchor.finditer(prompt)]
        return prompt[ends[-1] :] if ends else ""

    def start_of_a_call(self, text: str) -> int:
        """Or -1, as `str.find` gives."""
        found = self._calls and self._calls.open_re.search(text)
        return found.start() if found else -1

    def read(self, text: str, tools: list[DataRow] | None = None, *, partial: bool = False) -> Reply:
        from transformers.utils.chat_parsing import ResponseParser

        parser = ResponseParser(self._outline, prefix="")
        events = parser.feed(text)
        if not partial:
            events += parser.finalize()[1]

        passages = [""]  # of content, with markup between them
        thoughts = [""]
        calls: list[DataRow] = []
        after_text = False
        for event in events:
            kind, field = event["type"], event["field"]
            if field == "tool_calls":
                if kind != "region_close":
                    continue
                found = event["value"]
                read = read_calls(found["body"], self._calls, found, tools)
                calls += read or []
                passages[-1] += "" if read else found["whole"]
                after_text = not read
            elif field in _REASONING_FIELDS:
                if kind == "region_open":
                    thoughts.append("")
                thoughts[-1] += event.get("text", "")
            else:
                if kind == "region_open" and not after_text:
                    passages.append("")
                passages[-1] += event.get("text", "")
                after_text = False
        return Reply(_joined(passages), _joined(thoughts), calls)


def _joined(passages: list[str]) -> str:
    return "\n".join(passage.strip() for passage in passages if passage.strip())


def _whole_call(field: Any) -> dict[str, Any]:
    """A field that takes a call with its delimiters in one match, and gives that with its named groups."""
    opening = field.open_re.pattern
    closing = field.close_re.pattern if field.close_re else r"\Z"
    is_json = field.content == "json" and not field.content_args.get("string_delims")
    step = f"(?>{JSON_STRING}|.)" if is_json else "."  # A delimiter within a string is none.
    whole = f"(?P<whole>(?:{opening})(?P<body>{step}*?)(?:{closing}))"
    groups = ["whole", "body", *field.open_re.groupindex, *(field.close_re.groupindex if field.close_re else ())]
    # A group that took no part in a match would be missing from it.
    empty = "".join(f"(?({name})|(?P<{name}>))" for name in groups[2:])
    return {"open_pattern": whole + empty, "close_pattern": "", "transform": {name: f"{{{name}}}" for name in groups}}
