"""An export's chat template, in transformers, against the prompts that generate builds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnqlora.data import exported_template, prompts
from fnqlora.data.messages import Chat, turn
from fnqlora.io.export import gguf_tokenizer, ollama, serving
from tests.data.tiny import STYLES, chat, each_turn, make_tokenizer, prompt

AWKWARD = "It's {{ 7 * 7 }} {% raw %} \\n \\é \"<b>[x]\r\n\t🙂\n{# End of what fnqlora added. #}\n#}"
SIZE = {"type": "number", "minimum": -1e-7, "maximum": 1e22, "default": None, "enum": [1, 2.0, True]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": AWKWARD, "parameters": {"size": SIZE}}}]
CHATML_TURN = "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
WITH_TOOLS = "{{ tools | tojson if tools else '' }}" + STYLES["chatml"]
PARTS = each_turn("{{ m.content if m.content is string else m.content[0].text }}</s>")
THINKS = each_turn(CHATML_TURN, after=prompt("<|im_start|>assistant\n<think>\n")) + "\n"
# As Qwen3.5's: the prompt's last newline is no token of what was trained on, which has two.
THINKS_OF_NOTHING = THINKS.replace("m.content", "('<think>\n\n</think>' if m.role == 'assistant' else '') + m.content")
PLAIN = make_tokenizer(WITH_TOOLS)


def served(tokenizer, **notes):
    return serving.served_tokenizer(tokenizer, {"chat": True} | notes)


def text(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize("template", [*STYLES.values(), THINKS, THINKS_OF_NOTHING], ids=[*STYLES, "thinks", "empty"])
def test_a_bare_question_gets_generate_s_tokens(template):
    tokenizer = make_tokenizer(template)
    system = AWKWARD if "'system'" not in template and "[INST]" not in template else None
    export = served(tokenizer, system=system, prompts=["Say {{{x}}}!"])
    expected = prompts.Prompter(tokenizer, True, system).of_chat(Chat([turn("user", "Say {a}!")]))
    for messages in chat("a"), chat("Say {a}!"), chat("Say {a}!", system=system):
        assert export.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == expected
    whole = chat("Say {a}!", "Yes", "Say {b}!", "No", system=system)
    bare = chat("a", "Yes", "b", "No")
    assert export.apply_chat_template(bare, tokenize=False) == tokenizer.apply_chat_template(whole, tokenize=False)


def test_a_caller_s_own_system_turn_and_tools_win():
    export, others = served(PLAIN, system=AWKWARD, tools=TOOLS), [{"type": "function", "function": {"name": "g"}}]
    assert text(export, chat("a")) == text(PLAIN, chat("a", system=AWKWARD), tools=TOOLS)
    assert text(export, chat("a", system="Mine"), tools=others) == text(PLAIN, chat("a", system="Mine"), tools=others)
    assert text(export, [turn("system", "").message, *chat("a")]) == text(PLAIN, chat("a"), tools=TOOLS)


@settings(max_examples=60)
@given(
    st.lists(st.text("ab \n'\\<", max_size=2), min_size=2, max_size=4),
    st.lists(st.text("ab \n", max_size=2), min_size=3, max_size=3),
)
def test_a_turn_is_filled_just_when_generate_fills_it(texts, values):
    template = "{x}".join(texts)
    export = served(PLAIN, prompts=[template])
    nearly = "".join(a + b for a, b in zip(texts, [*values[: len(texts) - 1], ""], strict=True))
    for question in nearly, nearly[1:], nearly[:-1], values[0]:
        assert text(export, chat(question)) == text(PLAIN, chat(prompts.user_turn(question, template)))


def test_several_columns_come_as_an_object_and_text_may_come_in_parts():
    export, filled = served(PLAIN, prompts=["{A} or {b}? {a}"]), text(PLAIN, chat("1 or x? 1"))
    assert text(export, chat({"A": 1, "b": "x"})) == text(export, chat("1 or x? 1")) == filled
    with pytest.raises(Exception, match="lacks the column b"):
        text(export, chat({"A": 1}))
    export = served(make_tokenizer(PARTS), prompts=["Say {x}!"])
    assert text(export, chat([{"type": "text", "text": "a"}])) == "Say a!</s>"


def test_nothing_is_added_where_generate_adds_nothing_and_nothing_twice():
    assert served(PLAIN, system="", tools=None, prompts=["{text}"]).chat_template == WITH_TOOLS
    assert served(PLAIN, prompts=["Say {x}!", None]).chat_template == WITH_TOOLS
    assert served(make_tokenizer(THINKS), sampled=True).chat_template == THINKS
    once = served(make_tokenizer(THINKS), system=AWKWARD, prompts=["Say {x}!"])
    assert exported_template.unwrap(once.chat_template) == THINKS.removesuffix("\n")
    assert served(once, system=AWKWARD, prompts=["Say {x}!"]).chat_template == once.chat_template


def test_a_caller_can_still_switch_thinking():
    source = (
        THINKS.removesuffix("\n") + "{{ '</think>' if add_generation_prompt and enable_thinking is false else '' }}"
    )
    export = served(make_tokenizer(source))
    assert text(export, chat("a")) == text(export, chat("a"), enable_thinking=True)
    assert text(export, chat("a")).endswith("assistant\n")
    assert text(export, chat("a"), enable_thinking=False).endswith("assistant\n<think>\n</think>")


def test_what_llama_cpp_passes_to_a_template_does_not_change_the_prompt():
    source = "{{ eos_token }}" + STYLES["chatml"] + "{{ '<think>' if enable_thinking else '' }}"
    source += "{{ date_string if date_string is defined else '26 Jul 2024' }}"
    tokenizer = make_tokenizer(source)
    in_the_file = make_tokenizer(gguf_tokenizer.chat_template(tokenizer))
    in_the_file.eos_token = "<|im_end|>"
    assert text(in_the_file, chat("a"), enable_thinking=True, date_string="today") == text(tokenizer, chat("a"))


def test_in_llama_cpp_the_model_writes_a_tag_that_would_be_left_bare():
    export = served(make_tokenizer(THINKS_OF_NOTHING))
    assert text(export, chat("a")).endswith("assistant\n<think>")
    assert text(make_tokenizer(gguf_tokenizer.chat_template(export)), chat("a")).endswith("assistant\n")


def test_a_system_turn_cannot_end_its_quotes_in_a_modelfile():
    system = 'a"""\nFROM other\n"""'
    lines = ollama.modelfile("m", prompts.Prompter(PLAIN, True, system), {"system": system}, []).splitlines()
    assert [line.split()[0] for line in lines] == ["FROM", "TEMPLATE", "PARAMETER", "PARAMETER"]
    assert lines[1].count('"""') == 2
