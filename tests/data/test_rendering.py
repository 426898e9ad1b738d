"""Reasoning, prefills, prompts that are written out already, and a template's keywords."""

import re
from pathlib import Path

import pytest
import trl

from fnqlora.data import DataConfig, load, prompts
from fnqlora.data.messages import Chat, turn
from fnqlora.errors import UserError
from tests.data.tiny import STYLES, chat, make_tokenizer, shown

QWEN3 = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
A, B = chat("A", "B")


def texts(tokenizer, row, config=None, **kind):
    return [
        shown(tokenizer, example) for item in load([row], tokenizer, config or DataConfig(), **kind) for example in item
    ]


def targets(tokenizer, row, config=None, **kind):
    return [
        re.findall("(?s)«(.*?)<", text.replace("<think>", "(").replace("</think>", ")"))
        for text in texts(tokenizer, row, config, **kind)
    ]


@pytest.mark.parametrize("template", [STYLES["chatml"], QWEN3], ids=["with no place for it", "qwen3"])
def test_reasoning_is_learned(template):
    tokenizer = make_tokenizer(template)
    for row in (
        {"messages": [A, B | {"reasoning_content": "R"}]},
        {"prompt": "A", "completion": "B", "reasoning_content": "R"},
    ):
        assert targets(tokenizer, row) == [["(\nR\n)\n\nB"]]
        assert "R" not in texts(tokenizer, row, DataConfig(ignore="reasoning_content"))[0]


@pytest.mark.parametrize("first", [B | {"reasoning_content": "R"}, B | {"content": "<think>\nR\n</think>\n\nB"}])
def test_a_reply_whose_reasoning_is_hidden_later_is_learned_where_it_is_the_last(first):
    tokenizer, last = make_tokenizer(QWEN3), B | {"content": "D", "reasoning_content": "S"}
    data = load([{"messages": [A, first, A, last]}], tokenizer)
    assert targets(tokenizer, {"messages": [A, first, A, last]}) == [["(\nR\n)\n\nB"], ["(\nS\n)\n\nD"]]
    for turns, (example,) in zip(([A, first], [A, first, A, last]), data, strict=True):
        assert tokenizer.decode(example.input_ids) == tokenizer.apply_chat_template(turns, tokenize=False)
    assert data.keys[0, 0] == data.keys[1, 0]  # so that they are held out together


def test_reasoning_outside_a_template_s_markers_is_refused():
    tokenizer = make_tokenizer(
        (Path(trl.__file__).parent / "chat_templates/qwen3_5_nothink_training.jinja").read_text()
    )
    with pytest.raises(UserError, match="reasoning of turn 2 part of the prompt"):
        load([{"messages": [A, B | {"reasoning_content": "Rain"}]}], tokenizer)


def test_a_template_that_never_shows_it_is_refused():
    tokenizer = make_tokenizer(STYLES["chatml"].replace("m.content", "m.content.split('</think>')[-1]"))
    with pytest.raises(UserError, match=r"leaves out the reasoning.*`template='chatml'`"):
        load([{"messages": [A, B | {"reasoning_content": "R"}]}], tokenizer)


@pytest.mark.parametrize("style", [*sorted(STYLES.keys() - {"qwen3", "llama3, always prompting"}), None])
def test_a_prompt_that_is_written_out_is_not_wrapped_again(style):
    tokenizer = make_tokenizer(STYLES.get(style), adds_bos=True)
    (expected,), (asked,) = texts(tokenizer, {"messages": [A, B]}), texts(tokenizer, {"prompt": "A"}, prompts=True)
    for prompt in asked, asked.removeprefix("<s>").strip():
        assert texts(tokenizer, {"prompt": prompt, "completion": "B"}) == [expected]
        assert texts(tokenizer, {"prompt": prompt, "chosen": "B", "rejected": "C"}, preference=True)[0] == expected
        assert texts(tokenizer, {"prompt": prompt}, prompts=True) == [asked]
        assert tokenizer.decode(prompts.Prompter(tokenizer, True, "S").of_chat(Chat([turn("user", prompt)]))) == asked


def test_a_written_prompt_may_have_more_turns_or_lack_the_header(tokenizer):
    turns = chat("A", "B", "C", system="S")
    whole = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    for prompt in whole, tokenizer.apply_chat_template(turns, tokenize=False):
        assert texts(tokenizer, {"prompt": prompt, "completion": "D<|im_end|>\n"}) == [whole + "«D<|im_end|>»\n"]
    assert texts(tokenizer, {"prompt": whole + "So:", "completion": "D"}) == [whole + "So:«D<|im_end|>»\n"]


@pytest.mark.parametrize(
    "more", [{"prompt": "<s>[INST] A [/INST]"}, {"system": "S"}, {"prompt": "<s>[INST] A [/INST] So:"}], ids=str
)
def test_one_that_cannot_stand_as_it_is_is_refused(more, tokenizer):
    row = {"prompt": "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n", "completion": "B"}
    with pytest.raises(UserError, match=r"row 1: the prompt (is written out|has been through)"):
        load([row | more], tokenizer)


@pytest.mark.parametrize("template", [STYLES["chatml"], STYLES["llama3"], QWEN3], ids=["chatml", "llama3", "qwen3"])
def test_a_prefill_is_continued(template):
    tokenizer, prompt = make_tokenizer(template), chat("A", "Step 1:")
    start = tokenizer.apply_chat_template(prompt, continue_final_message=True, tokenize=False)
    data = load([{"prompt": prompt, "answer": "42"}], tokenizer, prompts=True)
    assert (tokenizer.decode(data[0][0].input_ids), data.row(0).reference) == (start, "42")
    assert texts(tokenizer, {"prompt": prompt, "completion": "42"})[0].startswith(f"{start}«42<")
    pair = texts(tokenizer, {"prompt": prompt, "chosen": "42", "rejected": "41"}, preference=True)
    assert pair[1].startswith(f"{start}«41<")
    assert load([{"messages": prompt}], tokenizer, prompts=True).row(0).reference == "Step 1:"


def test_a_prefill_may_open_a_thought_or_look_like_the_template_s_tag():
    tokenizer = make_tokenizer(QWEN3)
    assert texts(tokenizer, {"prompt": chat("A", "<think>\nSo")}, prompts=True)[0].endswith("assistant\n<think>\nSo")
    assert "</think>\n\n<«b>42" in texts(tokenizer, {"prompt": chat("A", "<"), "completion": "b>42"})[0]


def test_a_written_prompt_has_no_place_for_an_input(tokenizer):
    row = {"prompt": "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n", "completion": "B", "input": "in Fife"}
    with pytest.raises(UserError, match="'input' holds text that nothing reads"):
        load([row], tokenizer)


def test_new_keywords_replace_those_of_the_run_before():
    tokenizer = make_tokenizer("{{ tone }}" + STYLES["chatml"])
    for tone in "A", "B", "A":
        data = load([{"messages": [A, B]}], tokenizer, DataConfig(template_kwargs={"tone": tone}))
        tokenizer.chat_template = data.template
        assert shown(tokenizer, data[0][0]).startswith(f"{tone}<|im_start|>")


def test_keywords_reach_the_template_and_stay_in_it():
    tokenizer, off = make_tokenizer(QWEN3), {"enable_thinking": False}
    expected = tokenizer.apply_chat_template([A], add_generation_prompt=True, tokenize=False, **off)
    data = load([{"prompt": "A"}], tokenizer, DataConfig(template_kwargs=off), prompts=True)
    assert texts(tokenizer, {"prompt": "A", "chat_template_kwargs": off}, prompts=True) == [expected]
    assert tokenizer.decode(data[0][0].input_ids) == expected
    assert targets(tokenizer, {"messages": [A, B]}, DataConfig(template_kwargs=off)) == [["B"]]

    saved = {"chat_template": data.template, "add_generation_prompt": True, "tokenize": False}
    assert tokenizer.apply_chat_template([A], **saved) == expected
    assert "<think>" not in tokenizer.apply_chat_template([A], enable_thinking=True, **saved)
    for keywords, message in ('{"enable_thought": 1}', "no keyword"), ("{a: 1}", "JSON object"), ('{"a": NaN}', "JSON"):
        with pytest.raises(UserError, match=message):
            load([{"messages": [A, B]}], tokenizer, DataConfig(template_kwargs=keywords))


def test_a_reply_that_goes_on_after_its_end_token_is_refused(tokenizer):
    with pytest.raises(UserError, match="row 1: turn 2 goes on after '</s>'"):
        load([{"prompt": "A", "completion": "Write <s>this</s> to strike it out."}], tokenizer)
    assert len(load([{"prompt": "A", "completion": "B<|im_end|>\n</s>"}], tokenizer)) == 1
