"""Wherever a reply goes, it is content, reasoning and calls, and not the template's markup."""

import json
from pathlib import Path

import pytest
import trl

import fnqlora as fq
from fnqlora.cli import main
from fnqlora.core import generation
from fnqlora.data.steps import Division
from fnqlora.evaluate.policy import Policy
from tests import families, helpers
from tests.data.tiny import STYLES, chat, make_tokenizer

QWEN3 = (Path(trl.__file__).parent / "chat_templates" / "qwen3.jinja").read_text()
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
THOUGHT, CALLED = "<think>\nHm.\n</think>\n\n", '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("replies"), make_tokenizer(QWEN3)
    model = families.save("llama2", folder / "model", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(model)
    rows = helpers.write_jsonl(
        folder / "rows.jsonl", [{"question": "A", "answer": "<ans>yes"}, {"question": "B", "answer": "x" * 300}]
    )
    main(f"train --model {model} --data.path {rows} --add-tokens <ans> --device cpu --out {folder}/run".split())
    return folder / "run"


@pytest.fixture
def says(monkeypatch):
    """Makes every model give this reply, a token at a time. Returns the requests."""

    def set_reply(tokenizer, text):
        tokens, seen = tokenizer.encode(text + "<|im_end|>", add_special_tokens=False), []

        def decode(model, base, lora, requests, sampling, stop, emit, reserve=None):
            for request in requests:
                seen.append(request)
                for count in range(1, len(tokens) + 1):
                    emit(request[0], tokens[:count], count == len(tokens))

        monkeypatch.setattr(generation, "decode", decode)
        return seen

    return set_reply


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("thought", "more"), [("<think>\n\n</think>\n\n", {}), (THOUGHT, {"reasoning": "Hm."})])
def test_a_label_is_the_content(thought, more, run, says, cli, capsys, tmp_path):
    requests = says(fq.load_tokenizer(run / "adapter"), f"{thought}<ans>yes")
    main(["generate", str(run), "--prompt", "A"])
    assert capsys.readouterr() == ("<ans>yes\n", "Hm.\n\n" * bool(more))
    assert requests[0][2] > 600  # There is room for a reply as long as those of training.

    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [row := {"question": "A", "answer": "<ans>yes"}])
    cli("generate", run, "--data.path", rows, "--to", tmp_path / "b.jsonl")
    cli("eval", run, "--data.path", rows, "--predictions", tmp_path / "c.jsonl", "--no-base")
    assert read(tmp_path / "b.jsonl") == [row | {"prediction": "<ans>yes"} | more]
    assert read(tmp_path / "c.jsonl") == [read(tmp_path / "b.jsonl")[0] | {"reference": "<ans>yes", "correct": True}]


def test_calls_are_values_in_predictions_and_in_an_export(run, says, cli, tmp_path):
    says(fq.load_tokenizer(run / "adapter"), THOUGHT + CALLED.replace(": ", ":"))
    assert cli("generate", run, "--prompt", "A").startswith('{"name": "f", "arguments": {"x": 1}}\n')
    other = {"function": {"name": "f", "arguments": {"x": 2}}}
    rows = [{"messages": [*chat("A"), {"role": "assistant", "tool_calls": [call]}]} for call in (CALL, other)]
    words = "--data.path", helpers.write_jsonl(tmp_path / "a.jsonl", rows), "--no-base"
    cli("eval", run, *words, "--predictions", tmp_path / "b.jsonl")
    found = [(row["prediction"], row["tool_calls"], row["correct"]) for row in read(tmp_path / "b.jsonl")]
    assert found == [("", [CALL], True), ("", [CALL], False)]


@pytest.mark.parametrize("format", ["peft", "merged"])
def test_an_export_parses_its_own_replies(format, run, cli, tmp_path):
    cli("export", run, "--format", format, "--to", tmp_path)
    tokenizer = fq.load_tokenizer(tmp_path)
    prompt = tokenizer.apply_chat_template(chat("A"), add_generation_prompt=True, tokenize=False)
    message = tokenizer.parse_response(f"{THOUGHT}So.\n{CALLED}<|im_end|>", prefix=prompt)
    assert (message["content"], message["reasoning_content"], message["tool_calls"]) == ("So.", "Hm.", [CALL])


@pytest.mark.parametrize(
    ("template", "prompt", "text", "completion"),
    [
        (QWEN3, "A", "<think>\n\n</think>\n\n<ans>yes", "<ans>yes"),
        (
            QWEN3,
            chat("A"),
            f"{THOUGHT}<ans>yes\n{CALLED}",
            {"content": "<ans>yes", "reasoning_content": "Hm.", "tool_calls": [CALL]},
        ),
        (QWEN3, chat("A", "<ans>"), "yes", {"content": "yes"}),
        (STYLES["chatml"], chat("A"), f"{THOUGHT}<ans>yes", {"content": f"{THOUGHT}<ans>yes"}),
        (STYLES["chatml"], "A", " <ans><s>yes", " <ans>yes"),
    ],
    ids=["empty thought", "call", "prefill", "tags of the user's own", "special tokens"],
)
def test_rewards_get_the_parsed_reply(template, prompt, text, completion, says):
    tokenizer, seen = make_tokenizer(template), []
    tokenizer.add_tokens(["<ans>"], special_tokens=True)
    model, base = fq.testing.tiny_model()
    says(tokenizer, text)
    objective = fq.grpo("exact-match", lambda completions: seen.extend(completions) or [0, 0], samples=2)
    prompts = fq.data.load([{"prompt": prompt, "answer": "<ans>yes"}], tokenizer, prompts=True)
    reward = objective.work(Policy(model, base, None), prompts, [0], Division(99)).metrics["reward"]
    assert reward == (CALLED not in text)  # The reference makes no call.
    assert seen[0] == (completion if isinstance(prompt, str) else [{"role": "assistant"} | completion])


def test_tool_calls_are_judged_in_every_reply_of_a_conversation(run, says, cli, tmp_path):
    says(fq.load_tokenizer(run / "adapter"), THOUGHT + CALLED)
    other = {"function": {"name": "f", "arguments": {"x": 2}}}
    rest = [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "Seven."}]
    rows = [{"messages": [*chat("A"), {"role": "assistant", "tool_calls": [call]}, *rest]} for call in (CALL, other)]
    flags = "--data.path", helpers.write_jsonl(tmp_path / "a.jsonl", rows), "--metric", "tool-calls", "--json"
    found = json.loads(cli("eval", run, *flags))["adapter"]
    assert [found[f"tool-calls{part}"] for part in ("", "/decision", "/name", "/arguments")] == [0.25, 0.5, 1, 0.5]
