"""Counts the chat templates in TRL's package under which parsing a rendered reply gives the message back.

    python benchmarks/replies.py [PATTERN]

Each template runs on a byte-level tokenizer that has its control tokens. A reply is parsed by `ReplyParser`, without
its stop token, and by transformers' `parse_response` with the derived response template, with its stop token.
A message that the template refuses, or does not write all of, is counted apart.
"""

import json
import os
import sys
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path

from chat_templates import byte_tokenizer

from fnqlora.data import prompts, template
from fnqlora.data.replies import Reply, ReplyParser, response_template
from fnqlora.data.rows import BadRow

VALUES = {
    "string": "Oslo",
    "integer": -3,
    "number": 2.5,
    "boolean": True,
    "null": None,
    "array": ["x", 1, False, None],
    "object": {"inner": {"depth": [2]}, "flag": True},
}
STRINGS = {"digits": "75001", "word": "true", "empty": "", "code": "  if (a[\"b\"] < 1) {\n    f('\\n', x=2)\n  }é\n"}
PROPERTIES = {f"the_{kind}": {"type": kind, "description": "Any"} for kind in VALUES}
PROPERTIES |= {key: {"type": "string", "description": "Any"} for key in STRINGS}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it", "parameters": PARAMETERS}}
    for name in ("get_rain", "clock.now-2")
]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


RAIN = call("get_rain", the_string="Oslo")
TEXT = 'It is <b>wet</b>, f(x) = {"a": [1]}.\n\n  Take a coat'
CASES = {
    "content": Reply(TEXT, "", []),
    "reasoning": Reply(TEXT, "Clouds gather.\nSo it rains", []),
    "one call": Reply("", "", [RAIN]),
    "several calls": Reply("", "", [RAIN, call("clock.now-2"), call("get_rain", the_string="Bergen")]),
    "content and a call": Reply(TEXT, "", [RAIN]),
    "reasoning and a call": Reply("", "Clouds gather", [RAIN]),
    "every JSON type": Reply("", "", [call("get_rain", **{f"the_{kind}": value for kind, value in VALUES.items()})]),
    "awkward strings": Reply("", "", [call("get_rain", **STRINGS)]),
    "after a tool's result": Reply(TEXT, "", []),
}
QUESTION = {"role": "user", "content": "Ask one"}


def message(reply):
    calls = [each | {"id": f"call0000{index}"} for index, each in enumerate(reply.tool_calls)]
    thinking = {"thinking": reply.reasoning} if reply.reasoning else {}
    return reply.message | thinking | ({"tool_calls": calls} if calls else {})


def written(chat_template, case):
    """The prompt and what follows it, or None if the template does not write the whole reply."""
    reply = CASES[case]
    history = [QUESTION]
    if case == "after a tool's result":
        result = {"role": "tool", "content": "Result here", "name": "get_rain", "tool_call_id": "call00000"}
        history += [message(CASES["one call"]), result]
    tools = TOOLS if reply.tool_calls or len(history) > 1 else None
    try:
        prompt = chat_template.render(history, tools, prompt=True)
        whole = chat_template.render([*history, message(reply)], tools)
    except BadRow:
        return None
    prompt = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    if prompt.rfind("<") > prompt.rfind(">"):  # They part within a tag.
        prompt = prompt[: prompt.rfind("<")]
    text = whole.removeprefix(prompt)
    parts = [reply.content, reply.reasoning, *(each["function"]["name"] for each in reply.tool_calls)]
    is_whole = all(part in text for part in parts) and history[-1]["content"] in prompt
    return (prompt, text) if is_whole else None


def without_stop(tokenizer, tokens, stops):
    ends = [index for index, token in enumerate(tokens) if token in stops]
    return tokens[: ends[0]] if ends else tokens


def stop_tokens(tokenizer, chat_template):
    """Those that the models' generation configs list. Inkling's turn goes on after the token that ends its content."""
    others = ["<|call|>", "<|tool_response>", "<|observation|>", "<|content_model_end_sampling|>"]
    stops = {tokenizer.get_added_vocab().get(token) for token in others} | {tokenizer.eos_token_id}
    return (
        stops if "<|content_model_end_sampling|>" in chat_template.source else stops | {*prompts.end_of_turn(tokenizer)}
    )


def same(found, expected):
    """In JSON, where 1 is not true."""
    return json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


def by_transformers(tokenizer, prompt, text):
    try:
        found = tokenizer.parse_response(text, prefix=prompt, tools=TOOLS)
    except (ValueError, KeyError) as error:
        return repr(error)
    return Reply(found.get("content", ""), found.get("reasoning_content", ""), found.get("tool_calls", []))


def check(source):
    """For each case and parser, a verdict and what was parsed."""
    tokenizer = byte_tokenizer(source)
    tokenizer.chat_template = source
    chat_template = template.settle(template.find(None, tokenizer))
    parser = ReplyParser(tokenizer)
    tokenizer.response_template = response_template(tokenizer)
    stops = stop_tokens(tokenizer, chat_template)
    for case, reply in CASES.items():
        if not (texts := written(chat_template, case)):
            yield case, "ours", "not written", None
            continue
        prompt, tokens = tokenizer(list(texts), add_special_tokens=False)["input_ids"]
        tokens = without_stop(tokenizer, tokens, stops)
        ours = parser.parse(prompt, tokens, TOOLS)
        yield case, "ours", "right" if same(ours, reply) else "wrong", ours
        whole = tokenizer(texts[1], add_special_tokens=False)["input_ids"]
        theirs = by_transformers(tokenizer, texts[0], tokenizer.decode(whole[: len(tokens) + 1]))
        yield case, "transformers", "right" if same(theirs, reply) else "wrong", theirs


def main(pattern="*"):
    paths = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob(f"{pattern}.jinja"))
    counts = defaultdict(Counter)
    wrong = defaultdict(list)
    for path in paths:
        for case, parser, verdict, found in check(path.read_text()):
            counts[case, parser][verdict] += 1
            if verdict == "wrong":
                wrong[case, parser, repr(found)].append(path.stem)
    for (case, parser, found), names in wrong.items():
        print(f"{case}, {parser}: {' '.join(names)}\n    {found}")
    print(f"\n{len(paths)} templates")
    for (case, parser), verdicts in counts.items():
        print(f"{case}, {parser}: {dict(sorted(verdicts.items()))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
