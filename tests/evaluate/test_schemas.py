"""Even a random model's content fits the schema."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import trl

import fnqlora as fq
from fnqlora.core import generation
from fnqlora.data.messages import Chat, turn
from fnqlora.data.prompts import Prompter
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.schemas import Schemas
from tests import helpers
from tests.data.tiny import make_tokenizer

FIELDS = {"kind": {"enum": ["a", "é"]}, "n": {"type": "integer", "minimum": 3, "maximum": 40}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
VALID = '{"kind": "é", "n": 7}'


def test_generate_holds_every_reply_to_it_or_leaves_the_reply_out(flags, sums, cli, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")
    cli("train", *flags, "--out", tmp_path / "run")
    command = "generate", tmp_path / "run", "--json-schema", schema
    jsonschema.validate(json.loads(cli(*command, "--prompt", "a")), SCHEMA)
    cli(*command, "--data.path", sums, "--to", tmp_path / "a.jsonl", "--temperature", 1, "--top-k", 5)
    found = [json.loads(json.loads(row)["prediction"]) for row in (tmp_path / "a.jsonl").open()]
    assert len({str(each) for each in found}) > 3 and not any(jsonschema.validate(each, SCHEMA) for each in found)

    assert "does not fit" in cli(*command, "--prompt", "a", "--max-new-tokens", 4, fails=True)
    assert "10 of the predictions are empty" in cli(
        *command, "--data.path", sums, "--to", tmp_path / "b.jsonl", "--max-new-tokens", 4
    )
    for text, message in {
        "{": "cannot be read as JSON",
        "[]": "is an object",
        '{"not": {"const": 1}}': "cannot be enforced",
    }.items():
        schema.write_text(text)
        assert message in cli(*command, "--prompt", "a", fails=True)


@pytest.mark.parametrize(
    ("name", "keywords", "allowed", "forbidden"),
    [
        ("qwen3", {}, [VALID, f"<think>\nHm {{x\n</think>\n\n{VALID}"], ["Hm", "<think>\nHm", "<think></think>Hm"]),
        ("qwen3", {"enable_thinking": False}, [VALID], ["Hm"]),
        ("qwen3_5_think", {}, [f"Hm\n</think>\n\n{VALID}"], [VALID]),
        ("qwen2_5", {}, [VALID], [f"<think></think>{VALID}"]),
    ],
)
def test_a_model_may_reason_first_where_its_template_does(name, keywords, allowed, forbidden):
    tokenizer = make_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    replies = ReplyFormat(tokenizer, [tokenizer.convert_tokens_to_ids("<|im_end|>")], chat=True)
    prompt = Prompter(tokenizer, as_trained=False).of_chat(Chat([turn("user", "a")], None, keywords))
    constraint_for = Schemas(replies, len(tokenizer)).compile(SCHEMA)
    for text in *allowed, *forbidden:
        tokens, constraint = tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False), constraint_for(prompt)
        assert all(constraint(tokens[:i])[token] for i, token in enumerate(tokens)) == (text in allowed), text
        assert text in forbidden or replies.parse(prompt, tokens).content == VALID


def test_a_constraint_equals_transformers_and_changes_no_neighbour(tiny):
    import torch

    model, base = fq.load(tiny, quantize="none", device="cpu")
    prompts, sampling = [[1, 40, 50], [1, 41, 51, 61]], generation.Sampling(repetition_penalty=1.5)
    requests = [
        generation.Request(0, prompts[0], 12, lambda new: np.arange(259) % 5 == len(new) % 5),
        generation.Request(1, prompts[1], 12),
    ]
    found = generation.complete(model, base, None, requests, sampling, [])
    options = {"max_new_tokens": 12, "repetition_penalty": 1.5, "do_sample": False, "eos_token_id": None}
    allowed = {"prefix_allowed_tokens_fn": lambda _, ids: list(range((len(ids) - 3) % 5, 259, 5))}
    for number, more in enumerate([allowed, {}]):
        expected = helpers.stock(tiny).generate(torch.tensor([prompts[number]]), **options, **more)
        assert prompts[number] + found[number] == expected[0].tolist()
