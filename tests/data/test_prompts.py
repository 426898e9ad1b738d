"""Inference's prompts and stops, against what training saw."""

import json

import pytest

import fnqlora as fq
from fnqlora.data import DataConfig, load, prompts
from fnqlora.data.messages import Chat, turn
from fnqlora.errors import UserError
from tests.data.tiny import CHATML_PROMPT, STYLES, chat, each_turn, make_tokenizer, prompt, shown

MARKED = each_turn(
    "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + '<|im_end|>\n' }}{% endgeneration %}{% else %}{{ m.content + '<|im_end|>\n' }}{% endif %}",
    after=CHATML_PROMPT,
)
MORE = {
    "marked through the newline": MARKED,
    "marked in two parts": MARKED.replace("+ '<|im_end|>", "}}{% endgeneration %}{% generation %}{{ '<|im_end|>", 1),
    "a thought is opened": STYLES["chatml"].replace("assistant\n'", "assistant\n<think>'"),
    "no end token": each_turn("{{ m.role + ': ' + m.content + ' [END]\n' }}", after=prompt("assistant:")),
}
ENDS = {"llama2": "</s>", "mistral": "</s>", "gemma": "<end_of_turn>", "phi3": "<|end|>", "glm": "<|user|>"}
ENDS |= {"llama3": "<|eot_id|>", "llama3, always prompting": "<|eot_id|>", "no end token": ""}


@pytest.mark.parametrize("style", STYLES | MORE)
def test_the_prompt_is_what_stood_before_the_reply_and_only_its_end_stops(style):
    tokenizer = make_tokenizer((STYLES | MORE)[style], adds_bos=True)
    (example,) = load([{"messages": chat("A", "Yes\nand no")}], tokenizer)[0]
    assert (
        prompts.Prompter(tokenizer, as_trained=True).of_chat(Chat([turn("user", "A")]))
        == example.input_ids[: example.mask.argmax()].tolist()
    )
    assert tokenizer.decode(prompts.end_of_turn(tokenizer)) == ENDS.get(style, "<|im_end|>")


@pytest.mark.parametrize(
    ("template", "typed", "turn"),
    [
        ("Sort {{it}}: {Text}", "a {b}", "Sort {it}: a {b}"),
        ("Sort: {text}", "Sort: a", "Sort: a"),
        ("{text}", '{"text": "a"}', '{"text": "a"}'),
        ("{a} or {b}? {a}", '{"a": 1.50, "B": "y"}', "1.50 or y? 1.50"),
        ("{a} or {b}?", "x or y?", "x or y?"),
    ],
)
def test_a_typed_prompt_fills_the_template(template, typed, turn):
    assert prompts.user_turn(typed, template) == turn


def test_several_columns_need_an_object():
    with pytest.raises(UserError, match=r'"a": ".*", "b": '):
        prompts.user_turn("x", "{a} or {b}?")


def test_the_template_for_tools_is_used_as_transformers_uses_it():
    tokenizer = make_tokenizer(
        {"default": STYLES["chatml"] + "\n", "tool_use": "\n{{ tools|tojson }}" + MARKED + " \n"}
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    data = load([{"messages": chat("A", "B"), "tools": own} for own in (tools, None)], tokenizer)
    for own, (example,) in zip((tools, None), data, strict=True):
        expected = tokenizer.apply_chat_template(chat("A", "B"), tools=own, tokenize=False)
        assert tokenizer.decode(example.input_ids) == expected


def test_a_processor_s_template_is_the_model_s_even_if_it_wants_parts(tmp_path):
    source = each_turn(
        "[{{ m.role }}]{% for p in m.content %}{{ p.text }}{% endfor %}</s>", after=prompt("[assistant]")
    )
    make_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tokenizer = fq.load_tokenizer(tmp_path)
    data = load([{"messages": chat("A", "B")}], tokenizer, DataConfig())
    assert shown(tokenizer, data[0][0]) == "[user]A</s>[assistant]«B</s>»"
