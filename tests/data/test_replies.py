"""Parsing what a template rendered gives the message back, here and in transformers' `parse_response`."""

import functools
import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils.chat_parsing.content_parsers import CONTENT_PARSERS

from fnqlora.data.replies import Reply, ReplyParser, response_template
from fnqlora.data.template import BUILT_IN

TRL = Path(find_spec("trl").origin).parent / "chat_templates"
CONTROL = re.compile(r"<[|\uff5c][^\s<>'\"{}]+>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]")


def chatml(assistant, opens=""):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
        + ("{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n" + opens + "' }}{% endif %}")
    )


WRITTEN_HERE = {
    "plain": BUILT_IN["plain"].read_text(),
    "chatml": BUILT_IN["chatml"].read_text(),
    "a list of calls with ids": chatml(
        "{{ m.content }}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
        "{{ dict(c.function, id=c.id or 'abc') | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}"
    ),
    "numbered calls": chatml(
        "{% if m.reasoning_content %}Let me think: {{ m.reasoning_content }} My answer: {% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<|call|>functions.{{ c.function.name }}:{{ loop.index0 }}<|arguments|>"
        "{{ c.function.arguments | tojson }}<|done|>{% endfor %}"
    ),
    "arguments before the name": chatml(
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<call>{{ {'call': {'input': c.function.arguments, 'tool': c.function.name} } | tojson }}</call>{% endfor %}"
    ),
    "bare calls on lines": chatml(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson + '\n' }}{% endfor %}"
    ),
    "a thought": chatml("<think>{{ m.reasoning_content }}</think>{{ m.content }}"),
    "an opened thought": chatml("<think>{{ m.reasoning_content }}</think>{{ m.content }}", opens="<think>"),
    "no tags": "{% for m in messages %}### {{ m.role }}: {{ m.content }} ### end {% endfor %}"
    "{{ '### assistant:' if add_generation_prompt }}",
}

VALUES = {
    "string": "Oslo",
    "integer": -3,
    "number": 2.5,
    "boolean": True,
    "null": None,
    "array": ["x", 1, False],
    "object": {"inner": {"depth": [2]}},
}
STRINGS = {"digits": "75001", "word": "true", "empty": "", "code": "  if (a[\"b\"] < 1) {\n    f('\\n', x=2)\n  }é\n"}
PROPERTIES = {f"the_{kind}": {"type": kind, "description": "Any"} for kind in VALUES}
PROPERTIES |= {key: {"type": "string", "description": "Any"} for key in STRINGS}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [{"type": "function", "function": {"name": "get_rain", "description": "Rain", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Will it rain?"}


def call(name="get_rain", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


RAIN = call(the_string="Oslo")
TYPED = call(**{f"the_{kind}": value for kind, value in VALUES.items()})
TEXT = 'It is <b>wet</b>, f(x) = {"a": [1]}.\n\n  Take a coat ☂'
REPLIES = {
    "content": Reply(TEXT, "", []),
    "reasoning": Reply(TEXT, "Clouds gather.\nSo it rains", []),
    "call": Reply("", "", [TYPED]),
    "strings": Reply("", "", [call(**STRINGS)]),
    "calls": Reply("", "", [RAIN, call("clock.now-2"), RAIN]),
    "both": Reply(TEXT, "", [RAIN]),
    "reasoned": Reply("", "Clouds gather", [RAIN]),
}
ALL = " ".join(REPLIES)
NO_REASONING = "content call strings calls both"

# The replies that each template can write, and the tokens at which its model stops.
FAMILIES = {
    "plain": (NO_REASONING, "</s>"),
    "chatml": (NO_REASONING, "<|im_end|>"),
    "a list of calls with ids": (NO_REASONING, "<|im_end|>"),
    "numbered calls": (ALL, "<|im_end|>"),
    "arguments before the name": (NO_REASONING, "<|im_end|>"),
    "bare calls on lines": ("content call strings calls", "<|im_end|>"),
    "an opened thought": ("content reasoning", "<|im_end|>"),
    "no tags": ("content", "</s>"),
    "cohere2": ("content", "<|END_OF_TURN_TOKEN|>"),
    "deepseekv3_training": (NO_REASONING, "<\uff5cend▁of▁sentence\uff5c>"),
    "deepseekv4_1_flash": (ALL, "<\uff5cend▁of▁sentence\uff5c>"),
    "gemma4_v5": (ALL, "<turn|> <|tool_response>"),
    "glm4_7": (ALL, "<|user|> <|observation|>"),
    "gptoss": ("content reasoning call strings reasoned", "<|return|> <|call|>"),
    "inkling": (ALL, "<|content_model_end_sampling|>"),
    "lfm2_2_5_v4": (ALL if "python-call-list" in CONTENT_PARSERS else "content reasoning", "<|im_end|>"),
    "llama3_2": ("content call strings", "<|eot_id|>"),
    "mistral_medium_3_5": (ALL, "</s>"),
    "muse_spark": (ALL, "<|eot|>"),
    "olmo3_instruct": (NO_REASONING, "</s>"),
    "qwen3": (ALL, "<|im_end|>"),
    "qwen3_5_think": (ALL, "<|im_end|>"),
}


def make_tokenizer(source):
    """Byte-level, with the template's control tokens."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*sorted(set(CONTROL.findall(source or ""))), "<ans>", "</ans>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


class Family:
    def __init__(self, name):
        self.tokenizer = make_tokenizer(WRITTEN_HERE.get(name) or (TRL / f"{name}.jinja").read_text())
        self.parser = ReplyParser(self.tokenizer)
        self.stops = FAMILIES.get(name, ("", "<|im_end|>"))[1].split()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, *history, tools=None, **keywords):
        return self.tokenizer.apply_chat_template(
            [QUESTION, *history], tools, add_generation_prompt=True, tokenize=False, **keywords
        )

    def written(self, reply, *history):
        """The prompt, what a model writes after it, and its stop token."""
        tools = TOOLS if reply.tool_calls or history else None
        message = reply.message | ({"thinking": reply.reasoning} if reply.reasoning else {})
        whole = self.tokenizer.apply_chat_template([QUESTION, *history, message], tools, tokenize=False)
        prompt = self.prompt(*history, tools=tools)
        if not whole.startswith(prompt):  # It opens a thought that the reply does not have.
            prompt = prompt.rpartition("<think>")[0]
        assert whole.startswith(prompt)
        text, stop, *_ = re.split(f"({'|'.join(map(re.escape, self.stops))})", whole[len(prompt) :] + self.stops[0])
        return prompt, text, stop

    def parse(self, text, prompt=None, tools=TOOLS, **options):
        prompt = self.prompt() if prompt is None else prompt
        return self.parser.parse(self.encode(prompt), self.encode(text), tools, **options)


family_of = functools.cache(Family)


def replies_of(name):
    return [REPLIES[case] for case in FAMILIES[name][0].split()]


def as_json(value):
    """Where 1 is neither true nor 1.0."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_parsing_what_was_rendered_gives_the_message_back(name):
    family = family_of(name)
    exported = json.loads(json.dumps(response_template(family.tokenizer)))
    for reply in replies_of(name):
        prompt, text, stop = family.written(reply)
        assert as_json(family.parse(text, prompt)) == as_json(reply)
        for ending in ("", stop):
            theirs = family.tokenizer.parse_response(text + ending, exported, prefix=prompt, tools=TOOLS)
            assert as_json({"content": ""} | theirs) == as_json(reply.message)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "call" in FAMILIES[name][0].split()])
def test_a_reply_after_a_tool_s_result_holds_nothing_of_the_call(name):
    family = family_of(name)
    history = [
        Reply("", "", [RAIN | {"id": "call00001"}]).message,
        {"role": "tool", "content": "Yes", "name": "get_rain", "tool_call_id": "call00001"},
    ]
    prompt, text, _ = family.written(REPLIES["content"], *history)
    assert family.parse(text, prompt) == REPLIES["content"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_streamed_reply_only_grows_and_shows_no_markup(name):
    family = family_of(name)
    exported = response_template(family.tokenizer)
    for reply in [each for each in replies_of(name) if each not in (REPLIES["call"], REPLIES["strings"])]:
        prompt, text, stop = family.written(reply)
        prompt_tokens = family.encode(prompt)
        tokens = family.encode(text)
        for count in range(len(tokens) + 1):
            so_far = family.parser.parse(prompt_tokens, tokens[:count], TOOLS, partial=True)
            assert reply.content.startswith(so_far.content)
            assert reply.reasoning.startswith(so_far.reasoning)
            assert reply.tool_calls[: len(so_far.tool_calls)] == so_far.tool_calls
        assert so_far[:2] == reply[:2]

        theirs = family.tokenizer.get_response_parser(exported, prefix=prompt)
        for character in text + stop:
            theirs.feed(character)
        assert {"content": ""} | theirs.finalize()[0] == reply.message


@pytest.mark.parametrize("name", FAMILIES)
def test_a_leading_think_block_is_reasoning_under_any_template(name):
    family = family_of(name)
    prompt, text, _ = family.written(Reply("yes", "", []))
    block = "<think>\nHm.\n</think>\n\n"
    assert family.parse(text.replace("yes", block + "yes"), prompt) == Reply("yes", "Hm.", [])
    assert family.parse(text.replace("yes", "So " + block + "yes"), prompt) == Reply(f"So {block}yes", "", [])


@pytest.mark.parametrize("name", [name for name in FAMILIES if "call" in FAMILIES[name][0].split()])
def test_a_call_that_is_cut_off_or_malformed_stays_text(name):
    family = family_of(name)
    prompt, text, _ = family.written(Reply("", "", [RAIN]))
    cut = text[: text.index("Oslo") + 3]
    malformed = re.sub(r"Oslo\s*\S", "Oslo", text)  # without the start of what ends the value
    for broken in (cut, malformed):
        reply = family.parse(broken, prompt)
        assert (reply.reasoning, reply.tool_calls) == ("", [])
        assert re.search("the_string.*Osl", reply.content, re.DOTALL)
        assert ("get_rain" in reply.content) == ("get_rain" in broken)
        assert reply.content in broken


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_that_a_model_writes_raises(name):
    family = family_of(name)
    chance = random.Random(0)
    pieces = [re.findall(r"<[^<>]*>|\w+|.", family.written(reply)[1], re.DOTALL) for reply in replies_of(name)]
    for _ in range(40):
        garbled = list(chance.choice(pieces))
        start = chance.randrange(len(garbled))
        garbled[start : start + chance.randrange(4)] = chance.choices(chance.choice(pieces), k=chance.randrange(3))
        for each in family.parse("".join(garbled)).tool_calls:
            assert isinstance(each["function"]["name"], str)
            assert isinstance(each["function"]["arguments"], dict)


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f"}',
        '{"name": 3, "arguments": {}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"x": NaN}}',
        '{"name": "f", "arguments": {"x": "\\ud800"}}',
        "[" * 2000 + "]" * 2000,
        "null",
        "",
    ],
    ids=range(8),
)
def test_json_that_is_no_call_stays_in_its_place_among_good_calls(body):
    good = f"<tool_call>{json.dumps(RAIN['function'])}</tool_call>"
    text = f"Before  <tool_call>{body}</tool_call>  after"
    assert family_of("chatml").parse(good + text + good) == Reply(text, "", [RAIN, RAIN])


def test_a_marker_within_a_json_string_is_text():
    reply = Reply("", "", [call(the_string="Write </tool_call> or <tool_call>")])
    prompt, text, _ = family_of("qwen3").written(reply)
    assert family_of("qwen3").parse(text, prompt) == reply


def test_json_is_a_call_only_in_the_form_of_one():
    for text in ('{"name": "Ada", "age": 36}', 'Write {"name": "f", "parameters": {}}'):
        assert family_of("llama3_2").parse(text) == Reply(text, "", [])


def test_bare_calls_that_run_together_stay_text():
    text = json.dumps(RAIN["function"]) * 2
    assert family_of("bare calls on lines").parse(text) == Reply(text, "", [])


def test_calls_are_read_as_pretrained_models_vary_them():
    text = '<|python_tag|>{"name": "get_rain", "parameters": {"the_string": "Oslo"}}'
    assert family_of("llama3_2").parse(text) == Reply("", "", [RAIN])
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    text = '<|channel|>commentary to=functions.get_rain <|constrain|>json<|message|>{"the_string":"Oslo"}'
    assert family_of("gptoss").parse(thought + text) == Reply("", "Hm.", [RAIN])


def test_a_template_may_add_words_about_markers_to_the_question():
    asks = '{{ m.content }} Think in <think> tags, and put {"a": 1} in <ans> tags. {{ m.content }}{% endif %}'
    tokenizer = make_tokenizer(WRITTEN_HERE["an opened thought"].replace("{{ m.content }}{% endif %}", asks))
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    reply = ReplyParser(tokenizer).parse(prompt, tokenizer.encode("Hm.</think><ans>4</ans>"))
    assert reply == Reply("<ans>4</ans>", "Hm.", [])


def test_unquoted_arguments_have_their_tool_s_types_or_else_those_that_they_spell():
    family = family_of("qwen3_coder_v2")  # It prints Python's forms.
    prompt, text, _ = family.written(Reply("", "", [TYPED, call(digits="75001", other="1_000")]))
    assert as_json(family.parse(text, prompt).tool_calls) == as_json([TYPED, call(digits="75001", other="1_000")])
    untyped = family.parse(text, prompt, tools=None)
    assert as_json(untyped.tool_calls) == as_json([TYPED, call(digits=75001, other="1_000")])


def test_python_s_none_and_any_key_are_read_in_gemma_s_objects():
    reply = Reply("", "", [call(**{"content-type": "None", "nested": {"a b": [None]}})])
    prompt, text, _ = family_of("gemma4").written(reply)
    assert family_of("gemma4").parse(text.removesuffix("<|tool_response>"), prompt) == reply


def test_the_prompt_says_where_a_reply_starts():
    qwen = family_of("qwen3")
    assert qwen.parse("<think>\n\n</think>\n\nyes") == Reply("yes", "", [])
    assert qwen.parse("yes", qwen.prompt(enable_thinking=False)) == Reply("yes", "", [])
    assert qwen.parse(" is 4.", qwen.prompt() + "The sum") == Reply("The sum is 4.", "", [])
    assert qwen.parse(" upon a time", "Once") == Reply("upon a time", "", [])
    assert qwen.parse("yes", qwen.prompt() + "Earlier<|im_end|>\n<|im_start|>user\n") == Reply("yes", "", [])
    assert family_of("an opened thought").parse("Hm.</think>yes") == Reply("yes", "Hm.", [])


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "laguna_v3", "deepseekv3_v5"])
def test_a_prompt_may_open_a_thought_that_the_template_does_not_write_by_default(name):
    family = family_of(name)
    prompt = family.prompt(enable_thinking=True, thinking=True)
    assert family.parse("Hm.</think>yes", prompt) == Reply("yes", "Hm.", [])


def test_a_thought_that_is_cut_off_is_reasoning():
    assert family_of("qwen3").parse("<think>\nLet me") == Reply("", "Let me", [])
    assert family_of("an opened thought").parse("Let me") == Reply("", "Let me", [])
    assert family_of("gptoss").parse("<|channel|>analysis<|message|>Let me") == Reply("", "Let me", [])


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4_v5"])
def test_added_tokens_are_text_in_every_field(name):
    family = family_of(name)
    for reply in (Reply("<ans>4</ans>", "<ans>3</ans>?", []), Reply("", "", [call(the_string="<ans>")])):
        prompt, text, _ = family.written(reply)
        assert family.tokenizer.convert_tokens_to_ids("<ans>") in family.encode(text)
        assert family.parse(text, prompt) == reply


def test_a_tokenizer_without_a_template_has_the_plain_one():
    tokenizer = make_tokenizer(None)
    prompt, text, _ = family_of("plain").written(REPLIES["both"])
    assert ReplyParser(tokenizer).parse(*tokenizer([prompt, text])["input_ids"]) == REPLIES["both"]


@pytest.mark.parametrize("source", ["{{ raise_exception('No') }}", "{% if %}", "{{ messages[0].content }}"])
def test_a_template_that_writes_no_reply_has_no_response_template(source):
    tokenizer = make_tokenizer(source)
    assert response_template(tokenizer) is None
    assert ReplyParser(tokenizer).parse(*tokenizer(["Once", " upon"])["input_ids"]) == Reply("upon", "", [])


def test_a_prefill_keeps_its_space_under_sentencepiece():
    pieces = ["<unk>", "▁", "▁a", "▁sum", *"Assistant:"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert ReplyParser(tokenizer).parse(*tokenizer(["Assistant: a", "sum"])["input_ids"]).content == "a sum"


def test_a_tokenizer_s_own_response_template_is_kept_only_if_it_fits():
    own = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open_pattern": r"\A\s*<think>", "close": "</think>"},
            "tool_calls": {
                "open_pattern": r"<native (?P<name>\w+)>",
                "close": "</native>",
                "repeats": True,
                "content": "json",
                "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {"close": "<|im_end|>"},
        },
    }
    tokenizer = make_tokenizer(WRITTEN_HERE["a thought"])
    tokenizer.response_template = own
    assert response_template(tokenizer) == own
    tokens = tokenizer.encode("<think>Hm.</think><native f>{}</native><native g>{</native>")
    assert ReplyParser(tokenizer).parse([], tokens) == Reply("<native g>{</native>", "Hm.", [call("f")])

    only_whole_thoughts = {"open_pattern": r"\A\s*<think>(?=.*</think>)", "close": "</think>"}
    tokenizer.response_template = own | {"fields": own["fields"] | {"thinking": only_whole_thoughts}}
    assert ReplyParser(tokenizer).parse([], tokenizer.encode("<think>Hm")) == Reply("", "Hm", [])

    tokenizer.response_template = own
    tokenizer.chat_template = WRITTEN_HERE["chatml"]
    assert response_template(tokenizer) == response_template(family_of("chatml").tokenizer)
    tokenizer.response_template = {"version": 99}
    assert response_template(tokenizer) == response_template(family_of("chatml").tokenizer)


def test_a_saved_tokenizer_returns_tool_calls(tmp_path):
    tokenizer = make_tokenizer(WRITTEN_HERE["chatml"])
    tokenizer.response_template = response_template(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    prompt, text, stop = family_of("chatml").written(REPLIES["both"])
    prompt_tokens, tokens = tokenizer([prompt, text + stop])["input_ids"]
    message = AutoTokenizer.from_pretrained(tmp_path).parse_response(tokens, prefix=prompt_tokens)
    assert message == {"role": "assistant", "content": TEXT, "tool_calls": [RAIN]}
