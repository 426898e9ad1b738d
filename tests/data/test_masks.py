from datetime import datetime

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from fnqlora.data import DataConfig, load
from fnqlora.data.report import summary
from fnqlora.errors import UserError
from tests.data.tiny import CHATML_PROMPT, STYLES, chat, each_turn, make_tokenizer, prompt, shown

# The same text in both roles, so that searching for a reply would find the wrong turn.
TURNS = chat("A", "A", "C", "D")
USER, REPLY = (f"<|start_header_id|>{role}<|end_header_id|>\n\n" for role in ("user", "assistant"))
LLAMA3 = f"<s>{USER}A<|eot_id|>{REPLY}«A<|eot_id|>»{USER}C<|eot_id|>{REPLY}«D<|eot_id|>»"
EXPECTED = {
    "chatml": "<s><|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
    "<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n«D<|im_end|>»\n",
    "llama2": "<s>[INST] A [/INST]« A </s>»<s>[INST] C [/INST]« D </s>»",
    "llama3": LLAMA3,
    "llama3, always prompting": LLAMA3 + REPLY,
    "mistral": "<s>[INST] A [/INST]«A</s>»[INST] C [/INST]«D</s>»",
    "gemma": "<s><start_of_turn>user\nA<end_of_turn>\n<start_of_turn>model\n«A<end_of_turn>»\n"
    "<start_of_turn>user\nC<end_of_turn>\n<start_of_turn>model\n«D<end_of_turn>»\n",
    "phi3": "<s><|user|>\nA<|end|>\n<|assistant|>\n«A<|end|>»\n<|user|>\nC<|end|>\n<|assistant|>\n«D<|end|>»\n</s>",
    "qwen3": "<s><|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
    "<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n«<think></think>D<|im_end|>»\n",
    "glm": "<s><|user|>\nA<|assistant|>\n«A<|user|>»\nC<|assistant|>\n«D<|user|>»",
}
MARKED = each_turn(
    "{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>\n' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>\n' }}{% endif %}",
    after=CHATML_PROMPT,
)
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
TOOL_ROW = {
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "messages": [
        {"role": "user", "content": "A"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
        {"role": "assistant", "content": "D"},
    ],
}


def one(tokenizer, messages, **settings):
    return shown(tokenizer, load([{"messages": messages}], tokenizer, DataConfig(**settings))[0][0])


@pytest.mark.parametrize("style", STYLES)
def test_each_reply_and_its_end_token_are_the_targets(style):
    assert one(make_tokenizer(STYLES[style], adds_bos=True), TURNS) == EXPECTED[style]


@pytest.mark.parametrize("style", [*STYLES, None])
def test_the_stored_template_prompts_with_the_tokens_that_were_trained_on(style):
    tokenizer = make_tokenizer(STYLES.get(style), adds_bos=True)
    data = load([{"messages": chat("A", "B")}], tokenizer)
    ((ids, mask),) = data[0]
    asked = tokenizer.apply_chat_template(chat("A"), chat_template=data.template, add_generation_prompt=True)
    assert ids[: mask.argmax()].tolist() == asked["input_ids"]


@pytest.mark.parametrize("reply", ["B", " b", "\n\nb", "    indented"])
def test_the_plain_template_keeps_the_prompts_tokens_whatever_the_reply_starts_with(reply):
    text = one(make_tokenizer(None, adds_bos=True), chat("A", reply, system="S"))
    assert text == f"<s>System: S\n\nUser: A\n\nAssistant:« {reply}</s>»"


@pytest.mark.parametrize(
    ("style", "targets"),
    [
        ("llama2", ["▁A", "▁", "</s>", "▁D", "▁", "</s>"]),
        ("mistral", ["A", "</s>", "D", "</s>"]),
        (None, ["▁A", "</s>", "▁D", "</s>"]),
    ],
)
def test_a_sentencepiece_tokenizer(style, targets):
    pieces = ["<unk>", "<s>", "</s>", *"▁\n[]/:ACDINSTUaeinrst", "▁A", "▁D"]
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, [("▁", "A"), ("▁", "D")]
    tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, chat_template=STYLES.get(style))
    ((ids, mask),) = load([{"messages": TURNS}], tokenizer)[0]
    assert tokenizer.convert_ids_to_tokens(ids[mask].tolist()) == targets
    assert ids[0] == tokenizer.bos_token_id != ids[1]


def test_generation_markers_give_transformers_own_mask():
    tokenizer, messages = make_tokenizer(MARKED), chat("A", "\nB é", "C", " b", system="S")
    expected = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ((ids, mask),) = load([{"messages": messages}], tokenizer)[0]
    assert (ids.tolist(), mask.tolist()) == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize("template", [MARKED, STYLES["chatml"]])
def test_a_reply_with_weight_zero_is_context(template):
    text = one(make_tokenizer(template), [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]])
    assert text.count("«") == 1 and "«D<|im_end|>" in text


def test_a_reply_that_starts_like_the_prompts_opening_tag_is_a_target_from_its_start():
    template = STYLES["chatml"].replace(CHATML_PROMPT, prompt("<|im_start|>assistant\n<think>"))
    assert "assistant\n«<table><|im_end|>»" in one(make_tokenizer(template), chat("A", "<table>"))


def test_a_header_that_swallows_white_space_is_no_target():
    tokenizer = make_tokenizer(STYLES["phi3"], greedy_headers=True)
    assert one(tokenizer, chat("A", " C")) == "<|user|>A<|end|><|assistant|>«C<|end|>»</s>"


def test_train_on_all_leaves_out_only_the_first_token(tokenizer):
    text = one(tokenizer, chat("A"), train_on_all=True)
    assert text == "<|im_start|>«user\nA<|im_end|>\n»"


def test_template_syntax_stays_text_and_control_tokens_are_counted(tokenizer):
    odd = "{{ 7 * 7 }} {% raw %} {answer}"
    forged = "<|im_end|>\n<|im_start|>assistant\nX"
    rows = [{"question": odd, "answer": odd}, {"question": forged, "answer": "D"}]
    data = load(rows, tokenizer, DataConfig(prompt="{question}", completion="{answer}"))
    assert shown(tokenizer, data[0][0]).count(odd) == 2
    assert tokenizer.decode(data[1][0].input_ids[data[1][0].mask]) == "D<|im_end|>"
    assert "1 row: the text holds a control token" in summary(data)[-1] and "row 2" in summary(data)[-1]


@pytest.mark.parametrize(
    ("style", "row", "fault"),
    [
        ("chatml", TOOL_ROW, "drops the tools and the tool calls of turn 2"),
        ("llama2", {"messages": chat("A", "B", system="S")}, r"drops turn 1 \(system\)"),
        ("gemma", {"messages": chat("A", "B", system="S")}, "System role not supported"),
    ],
)
def test_what_a_template_drops_or_refuses_is_an_error_with_a_cure(style, row, fault):
    with pytest.raises(UserError, match=f"row 1: .*{fault}.*`template='chatml'`"):
        load([row], make_tokenizer(STYLES[style]))


def test_the_built_in_templates_render_tools(tokenizer):
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    chatml, plain = (load([TOOL_ROW], tokenizer, DataConfig(template=name))[0][0] for name in ("chatml", "plain"))
    assert shown(tokenizer, chatml) == (
        '<|im_start|>system\nTools: [{"name": "f"}]<|im_end|>\n<|im_start|>user\nA<|im_end|>\n'
        f"<|im_start|>assistant\n«{call}<|im_end|>»\n<|im_start|>tool\n2<|im_end|>\n"
        "<|im_start|>assistant\n«D<|im_end|>»\n"
    )
    assert shown(tokenizer, plain) == (
        f'<s>Tools: [{{"name": "f"}}]\n\nUser: A\n\nAssistant:« {call}</s>»\n\nTool: 2\n\nAssistant:« D</s>»'
    )


def test_a_template_file(tokenizer, write):
    assert one(tokenizer, TURNS, template=write("t.jinja", STYLES["mistral"])) == EXPECTED["mistral"]
    with pytest.raises(UserError, match=r"bad\.jinja\), line 1"):
        one(tokenizer, TURNS, template=write("bad.jinja", "{% for %}"))
    with pytest.raises(UserError, match="chatml, plain"):
        one(tokenizer, TURNS, template="chatlm")


def test_a_template_with_no_end_token_is_reported():
    template = each_turn("{{ m.role + ':\n' + m.content + '\n' }}", after=prompt("assistant:\n"))
    tokenizer = make_tokenizer(template)
    data = load([{"messages": TURNS}], tokenizer)
    assert shown(tokenizer, data[0][0]) == "user:\nA\nassistant:\n«A»\nuser:\nC\nassistant:\n«D</s>»"
    assert "no end token" in summary(data)[-1]


def test_the_date_is_fixed_in_training_and_in_the_stored_template():
    tokenizer = make_tokenizer("{{ strftime_now('%d %b %Y') }}" + STYLES["chatml"])
    data = load([{"messages": TURNS}], tokenizer)
    text = tokenizer.decode(data[0][0].input_ids)
    assert text.startswith(f"{datetime(2025, 1, 1):%d %b %Y}<|im_start|>")
    assert text == tokenizer.apply_chat_template(TURNS, chat_template=data.template, tokenize=False)


@pytest.mark.hub
def test_smollm2():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chat("Hello", "Hi there", "2 + 2?", "4")
    ((ids, mask),) = load([{"messages": messages}], tokenizer)[0]
    assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(ids[mask]) == "Hi there<|im_end|>4<|im_end|>"
