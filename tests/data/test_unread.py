"""No text of a row is lost, and no reply that is marked as bad is learned."""

import ast
import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnqlora.data import DataConfig, load, questions
from fnqlora.data.report import tallies
from fnqlora.errors import UserError
from fnqlora.train import inputs, objectives
from fnqlora.train.grpo import grpo
from tests.data.tiny import STYLES, chat, make_tokenizer, shown

QA = {"question": "When?", "answer": "At noon"}
A, B = chat("A", "B")


def texts(rows, tokenizer, **settings):
    kinds = {name: settings.pop(name) for name in ("preference", "prompts") if name in settings}
    data = load(rows, tokenizer, DataConfig(**settings), **kinds)
    return [shown(tokenizer, example) for item in data for example in item]


def asked(text):
    return re.findall(r"(?s)user\n(.*?)<\|im_end", text)[-1]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (QA, {}),
        ({"prompt": "When?", "completion": "B"}, {}),
        ({"instruction": "When?", "output": "B"}, {}),
        ({"messages": chat("When?", "B", system="S")}, {}),
        ({"prompt": "When?", "chosen": "B", "rejected": "C"}, {"preference": True}),
        ({"question": "When?"}, {"prompts": True}),
    ],
)
def test_a_context_goes_before_the_question_and_an_input_after_it(row, kind, tokenizer):
    row = row | {"Context": ["It sails at noon.", "It is a ferry."], "input": 7}
    expected = "It sails at noon.\n\nIt is a ferry.\n\nWhen?\n\n7"
    assert set(map(asked, texts([row], tokenizer, **kind))) == {expected}
    assert set(map(asked, texts([row], tokenizer, ignore=("context", "INPUT"), **kind))) == {"When?"}


def test_generate_reads_them_as_training_does(write):
    path = write("a.csv", "context,question,notes\nIt sails at noon.,When?,for the output alone\n")
    (question,) = questions.read(DataConfig(path=path))
    assert question.asked.turns[0].message["content"] == "It sails at noon.\n\nWhen?"


@pytest.mark.parametrize(
    "spare",
    [
        {"id": "a1-b2", "n": 3.5, "ok": True, "topic": "closed_qa", "level": "Level 5", "tags": ["sea", "time"]},
        {"made": "Tue, 3 March 2024 10:00 AM GMT", "source": "Stack Exchange", "url": "https://example.org/a b"},
        {"copy": " at  NOON", "log": chat("When?", "At noon"), "context": "", "input": "When?"},
        {"final_answer": "at noon", "tags": ["sea travel", "time"]},
        {"text": "### Question: When? ### Answer: At noon", "meta": {"lang": "en", "scores": [1, 2]}},
    ],
)
def test_ids_numbers_and_repeats_need_no_flag(spare, tokenizer):
    assert texts([QA | spare], tokenizer, shape="question-answer") == texts([QA], tokenizer)


@pytest.mark.parametrize(
    ("row", "settings", "lost"),
    [
        (QA | {"passage": "It sails daily.", "context": "A ferry"}, {}, "It sails daily."),
        (QA | {"notes": "这是一艘每天中午出发的渡轮"}, {}, "渡轮"),
        (QA | {"choices": ["0", 4, "At noon"]}, {}, "0\n4\nAt noon When?"),
        (QA | {"tokens": ["It", "sails"]}, {}, "It\nsails"),
        ({"instruction": "Punctuate.", "sentence": "where is it", "output": "Where is it?"}, {}, "where is it"),
        (QA | {"solution": "See the table."}, {}, "«See the table. At noon"),
        (QA | {"meta": {"about": {"ship": "the old ferry"}}}, {}, "the old ferry"),
        (QA | {"context": "A ferry"}, {"prompt": "Q: {question}", "completion": "{answer}"}, "A ferry"),
        ({"text": "It sails.", "title": "The ferry"}, {"shape": "text"}, "The ferry"),
        ({"prompt": "A", "chosen": "B", "rejected": "C", "why": "it rhymes"}, {"preference": True}, "it rhymes"),
    ],
)
def test_other_prose_is_refused_and_both_cures_work(row, settings, lost, tokenizer):
    with pytest.raises(UserError, match=r"row 1: field .* holds text") as refusal:
        texts([row], tokenizer, skip_bad_rows=True, **settings)
    calls = (ast.parse(f"f({cure})").body[0].value for cure in re.findall("`(.*?)`", str(refusal.value)))
    use, ignore = ({each.arg: ast.literal_eval(each.value) for each in call.keywords} for call in calls)
    assert lost in texts([row], tokenizer, **settings | use | {"shape": "auto"})[0]
    assert lost not in texts([row], tokenizer, **settings | ignore)[0]


def test_alpaca_s_text_is_a_repeat_and_squad_s_answer_is_advised(tokenizer):
    row = {"instruction": "Add.", "input": "1 and 2", "output": "3"}
    whole = {"text": "Below is a task. ### Instruction: Add. ### Input: 1 and 2 ### Response: 3"}
    assert texts([row | whole], tokenizer, shape="alpaca") == texts([row], tokenizer)
    row = {"id": "5a", "title": "Ferry", "context": "At noon.", "question": "When?", "answers": {"text": ["noon"]}}
    with pytest.raises(UserError, match=re.escape("'{context} {question}', completion='{answers.text[0]}'")):
        texts([row], tokenizer)


def test_ignore_names_what_is_there(tokenizer):
    rows = [{"messages": [A, B | {"aside": "not for you"}]}]
    for name in "aside", "messages.aside", "messages[].aside":
        assert texts(rows, tokenizer, ignore=name) == texts([{"messages": [A, B]}], tokenizer)
    with pytest.raises(UserError, match="'contxt', which no row has"):
        texts([QA | {"context": "A ferry"}], tokenizer, ignore="contxt")
    with pytest.raises(UserError, match="Keep one"):
        texts([QA], tokenizer, prompt="{question}", completion="{answer}", ignore="Answer")


@pytest.mark.parametrize(
    "picture", [{"file": "scans/Page 1.JPG"}, {"x": ["http://a.b/c.png?v=2"]}, {"photo": {"a": 1}}]
)
def test_a_column_that_names_an_image_is_refused_everywhere(picture, tokenizer):
    for kind in {}, {"prompt": "{question}", "completion": "{answer}"}, {"prompts": True}:
        with pytest.raises(UserError, match=r"an image that would not be seen.*`ignore="):
            texts([QA | picture], tokenizer, **kind)
        assert texts([QA | picture], tokenizer, ignore=tuple(picture), **kind) == texts([QA], tokenizer, **kind)


def test_templates_reach_inside_a_field(tokenizer, write):
    row = {"a.b": "Whole", "Doc": {"Title": "Ferry"}, "answers": {"text": ["noon", "noon"], "start": [4]}}
    table = write("a.csv", 'Made today\n\ndoc,answers,a.b\n"{""title"": ""Ferry""}","{""text"": [""noon""]}",Whole\n')
    expected = texts([{"question": "Ferry Whole", "answer": "noon"}], tokenizer)
    assert texts([row], tokenizer, prompt="{doc.title} {a.b}", completion="{answers.text[-1]}") == expected
    assert texts(table, tokenizer, prompt="{doc[title]} {a.b}", completion="{answers.text.0}") == expected
    faults = {
        "{answers.text}": "{answers.text[0]}",
        "{answers.text[2]}": "has 2 items",
        "{doc.name}": "doc has 'title'",
    }
    for completion, message in faults.items():
        with pytest.raises(UserError, match=re.escape(message)):
            texts([row], tokenizer, prompt="{a.b}", completion=completion)


def test_a_template_s_own_words_make_no_example_of_empty_cells(tokenizer, write):
    path = write("a.csv", "id,text,kind\n1,Where?,lost\n2,Why?,\nTotal,,2\n")
    data = load(path, tokenizer, DataConfig(prompt="Sort: {text}", completion='{"kind": "{kind}"}'))
    assert len(data) == 1 and set(data.stats.dropped) == {"an empty user turn", "an empty assistant turn"}


def test_a_system_column_holds_under_templates(tokenizer):
    config = {"prompt": "{question}", "completion": "{answer}"}
    assert texts([QA | {"system": "Be brief."}], tokenizer, **config) == texts(
        [QA | {"system": "Be brief."}], tokenizer
    )
    assert texts([QA | {"system": "billing", "tools": "saw"}], tokenizer, **config) == texts([QA], tokenizer)


def test_openai_s_pairs(tokenizer):
    request = {"messages": chat("A", system="S"), "tools": [{"name": "f"}], "parallel_tool_calls": True}
    row = {"input": request, "preferred_output": [B], "non_preferred_output": [B | {"content": "C"}]}
    same = {"system": "S", "prompt": "A", "chosen": "B", "rejected": "C", "tools": [{"name": "f"}]}
    found, expected = (texts([each], tokenizer, preference=None, template="chatml") for each in (row, same))
    assert found == expected and len(found) == 2
    with pytest.raises(UserError, match="preference data"):
        texts([row], tokenizer)


TEMPLATES = {"prompt": "{question}", "completion": "{answer}"}


@pytest.mark.parametrize("settings", [{}, TEMPLATES, {"train_on_all": True}], ids=str)
@pytest.mark.parametrize(
    "mark",
    [{"thumbs_down": True}, {"Thumbs Down": "TRUE"}, {"rating": "Thumbs-Down"}, {"feedback": {"vote": "👎"}}],
    ids=str,
)
def test_a_row_that_is_marked_bad_is_dropped_and_counted(mark, settings, tokenizer):
    rows = [QA | {"thumbs_down": False, "rating": "thumbs_up"}, QA | {"answer": "A chair"} | mark]
    data = load(rows, tokenizer, DataConfig(**settings))
    assert data.fingerprint == load([QA], tokenizer, DataConfig(**settings)).fingerprint
    assert re.fullmatch(r"Dropped 1 row: .* marks the reply as bad \(first at row 2\)", tallies(data.stats)[0])


def test_a_turn_that_is_marked_bad_is_context(tokenizer):
    (text,) = texts([{"messages": [A, B | {"content": "X", "rating": "thumbs_down"}, A, B]}], tokenizer)
    assert re.findall("«(.)", text) == ["B"]
    pair = {"prompt": "A", "chosen": [B], "rejected": [B | {"content": "X", "thumbs_down": True}]}
    assert re.findall("«(.)", "".join(texts([pair], tokenizer, preference=True))) == ["B", "X"]


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "FALSE"}, {"label": 0}, {"meta": {"correct": False}}])
def test_a_mark_that_may_be_a_class_is_refused_under_templates(mark, tokenizer):
    with pytest.raises(UserError, match=r"marks a bad reply.*`ignore="):
        texts([QA | mark], tokenizer, **TEMPLATES)


@pytest.mark.parametrize(
    "mark",
    [{"rating": -1}, {"thumbs": 0}, {"feedback": {"value": "down"}}, {"isCorrect": False}, {"liked": "no"}],
    ids=str,
)
def test_other_spellings_of_a_verdict_are_refused(mark, tokenizer):
    with pytest.raises(UserError, match="marks a bad reply"):
        texts([QA | mark], tokenizer)


def test_a_truth_value_may_be_the_completion_and_a_number_its_class(tokenizer):
    row = {"text": "A", "label": False, "thumbs_down": True}
    assert "«false true<" in texts([row], tokenizer, prompt="{text}", completion="{label} {thumbs_down}")[0]
    assert (
        "«no<" in texts([{"text": "A", "label": 0, "name": "no"}], tokenizer, prompt="{text}", completion="{name}")[0]
    )


def test_only_a_loss_of_the_user_s_may_have_bad_replies_among_its_extras(tokenizer, write):
    data = load(write("a.csv", "question,answer,label\nA,B,true\nA,C,false\n"), tokenizer, DataConfig(extras="label"))
    assert data.extras["label"].tolist() == [1, 0]
    inputs.check_fields(objectives.of(lambda *arguments: None), data)
    with pytest.raises(UserError, match=r"line 3: .*bad reply.*loss of your own"):
        inputs.check_fields(objectives.sft(), data)


def test_a_prompt_s_other_prose_needs_a_reward_that_reads_it(tokenizer):
    data = load([QA | {"rubric": "Name the hour."}], tokenizer, prompts=True)
    for reward in lambda completions, rubric: [0], lambda **kwargs: [len(x) for x in kwargs["rubric"]]:
        inputs.check_fields(grpo("exact-match", reward), data)
    for reward in "exact-match", lambda completions, **kwargs: [0]:
        with pytest.raises(UserError, match=r"'rubric' holds text.*`prompt='\{rubric\} \{question\}'`.*`ignore="):
            inputs.check_fields(grpo(reward), data)
    with pytest.raises(UserError, match="marks the reference as bad"):
        inputs.check_fields(grpo("exact-match"), load([QA | {"thumbs_down": True}], tokenizer, prompts=True))


def turns(*roles, **last):
    found = [{"role": role, "content": ...} for role in roles]
    return [*found[:-1], found[-1] | last]


CALL = {"tool_calls": [{"function": {"name": "f", "arguments": {"text": ...}}}]}
THOUGHT = turns("user", "assistant", reasoning_content=...)
# Each ... is a field of prose.
LAYOUTS = [
    ({"question": ..., "answer": ...}, {}),
    ({"instruction": ..., "input": ..., "output": ..., "history": [[..., ...]]}, {}),
    ({"prompt": turns("user", "assistant"), "completion": ...}, {}),
    ({"messages": [*turns("system"), *THOUGHT, *THOUGHT]}, {}),
    ({"messages": [*turns("user", "assistant", **CALL), *turns("tool", "assistant")]}, {"template": "chatml"}),
    ({"conversations": [{"from": "human", "value": ...}, {"from": "gpt", "value": ...}]}, {}),
    ({"text": ...}, {"shape": "text"}),
    ({"a": {"b": ..., "c": ...}, "d": [..., ...]}, {"prompt": "{a.b}", "completion": "{d[0]}"}),
    ({"a": ..., "d": ...}, {"prompt": "{a}", "completion": "{d}"}),
    ({"prompt": ..., "chosen": ..., "rejected": THOUGHT[1:]}, {"preference": True}),
    (
        {"input": {"messages": turns("user")}, "preferred_output": ..., "non_preferred_output": ...},
        {"preference": True},
    ),
    ({"prompt": turns("user", "assistant")}, {"prompts": True}),
]
NAMES = [
    "context",
    "input",
    "reasoning_content",
    "system",
    "system_prompt",
    "thinking",
    "source",
    "title",
    "label",
    "meta",
    "id",
    "history",
    "tools",
    "x",
]
TOKENIZERS = [make_tokenizer(STYLES.get(style)) for style in ("chatml", "qwen3", "llama3", None)]


def holes(value, path=()):
    if value is ...:
        return [path]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [hole for key, item in items for hole in holes(item, (*path, key))]


@settings(max_examples=300)
@given(
    st.sampled_from(LAYOUTS),
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from([..., ..., [...], {"note": ...}]), max_size=2),
    st.sampled_from(TOKENIZERS),
    st.data(),
)
def test_changing_any_prose_changes_the_tokens_or_is_refused(layout, more, tokenizer, data):
    shape, config = copy.deepcopy(more) | ast.literal_eval(repr(layout[0]).replace("Ellipsis", "...")), layout[1]
    changed = data.draw(st.sampled_from(holes(shape)))

    def tokens(word):
        row = ast.literal_eval(repr(shape).replace("Ellipsis", "..."))
        for number, (*path, last) in enumerate(holes(shape)):
            parent = row
            for key in path:
                parent = parent[key]
            parent[last] = f"Field f{number} says {word if (*path, last) == changed else 'so'} today."
        if config.get("prompts"):
            inputs.check_fields(grpo("valid-json"), load([row], tokenizer, prompts=True))
        return texts([row], tokenizer, **config)

    try:
        assert tokens("yes") != tokens("no")
    except UserError as error:
        assert "row 1" in str(error)
