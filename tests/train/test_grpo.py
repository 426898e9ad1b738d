"""GRPO: its loss against TRL's, its rewards, and its runs."""

import dataclasses
import json
import math

import pytest
import torch

import fnqlora as fq
from fnqlora.core import forward
from fnqlora.data.replies import Reply
from fnqlora.data.steps import Division
from fnqlora.evaluate import built_in
from fnqlora.planner import activations
from fnqlora.train.objectives import Policy
from tests import families, helpers
from tests.cli.reference import expected_output
from tests.helpers import assert_close

TOKENIZER = fq.testing.tiny_tokenizer()
ROWS = [{"prompt": f"Say {n}" + "!" * n, "answer": str(n), "Level": n % 2} for n in range(6)]
DESCENT = fq.optim.scale_by_learning_rate(1.0)
REWARDS = """
def low(completion_ids, **kwargs):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]

def failing(completions, answer, trainer_state, **kwargs):
    return [1 / (trainer_state.global_step < 2 or own != "3") for own in answer]
"""


def prompts(rows=ROWS, **config):
    return fq.data.load(rows, TOKENIZER, fq.data.DataConfig(**config), prompts=True)


def low(completion_ids, **_):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]


def fit(out, *rewards, rows=ROWS, steps=1, **options):
    objective = fq.grpo(*rewards, samples=3, max_new_tokens=4)
    return fq.fit(
        *fq.testing.tiny_model(), prompts(rows), out, loss_fn=objective, batch_size=6, max_steps=steps, **options
    )


@pytest.fixture
def grpo_flags(tiny, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    run = ["--model", tiny, "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", ROWS), "--device", "cpu"]
    run += ["--loss", "grpo", "--grpo.samples", 4, "--grpo.max-new-tokens", 6, "--batch-size", 3, "--optim.lr", 1e-2]
    return [*run, "--optim.schedule", "constant", "--grpo.reward", f"{tmp_path / 'rewards.py'}:low"]


@pytest.mark.parametrize(
    ("family", "beta", "temperature"), [("llama2", 0.0, 1.0), ("llama2", 0.3, 1.0), ("gemma2", 0.3, 0.6)]
)
def test_the_loss_and_its_gradient_are_trls(family, beta, temperature, tmp_path):
    """TRL is given our samples in place of its own. Some stop early, one group is equal, and some have no verdict."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    folder, seen = families.save(family, tmp_path / "model"), {}
    model, base = fq.load(folder, fq.LoraConfig(rank=2), device="cpu")
    model = dataclasses.replace(model, stop=tuple(range(2, 259, 6)))
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS[:3]]
    dataset, start = prompts(rows), helpers.trained_lora(model, base, 1)
    lora = helpers.trained_lora(model, base) if beta else start

    def first(completion_ids, answer, **_):
        seen.setdefault("replies", dict(zip(answer[::4], zip(*[iter(completion_ids)] * 4, strict=True), strict=True)))
        return [
            0.1 if own == "1" else None if ids[0] % 5 == 0 else ids[0] / 100
            for ids, own in zip(completion_ids, answer, strict=True)
        ]

    def second(completion_ids, answer, **_):
        return [len(ids) / 2 if own == "2" else None for ids, own in zip(completion_ids, answer, strict=True)]

    objective = fq.grpo(first, second, samples=4, max_new_tokens=8, beta=beta, temperature=temperature)
    work = objective.work(Policy(model, base, lora, start), dataset, range(3), Division(40, share_prefixes=True))
    state, metrics = fq.train_step(
        model, DESCENT, base, fq.init_state(lora, DESCENT, fq.key(0)), work.batches, loss_fn=work.loss_fn
    )
    replies = [list(reply) for row in rows for reply in seen["replies"][row["answer"]]]
    assert len(set(map(len, replies))) > 2 and len(work.batches) > 1
    assert sum(len(batch.groups) for batch in work.batches) == (12 if beta else 8)

    tokenizer = fq.testing.tiny_tokenizer()
    tokenizer.chat_template = dataset.template
    theirs = helpers.in_peft(folder, model, base, start, tmp_path)
    settings = {"per_device_train_batch_size": 12, "num_generations": 4, "beta": beta, "temperature": temperature}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = trl.GRPOTrainer(
        theirs, [first, second], trl.GRPOConfig(str(tmp_path / "trl"), **settings), datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )  # fmt: skip
    for name, leaf in fq.tree.named(lora).items():  # TRL has copied the start as its reference.
        helpers.peft_leaves(theirs)[name].data.copy_(leaf)
    trainer._generate_single_turn = lambda *_, **__: (replies, None, None)
    trainer.current_gradient_accumulation_steps = 1
    theirs.train()
    loss = trainer.compute_loss(theirs, trainer._generate_and_score_completions([r for r in rows for _ in range(4)]))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(fq.tree.map(torch.sub, lora, state.lora), helpers.peft_gradients(theirs), 1e-3)
    assert work.metrics["reward"] == pytest.approx(trainer._metrics["train"]["reward"][0], rel=1e-5)


def test_a_prompt_is_computed_once_for_its_replies():
    model, base = fq.testing.tiny_model()
    dataset, policy = prompts(ROWS[5:]), Policy(model, base, helpers.trained_lora(model, base))
    work = fq.grpo(low, max_new_tokens=4).work(policy, dataset, [0], Division(4096, share_prefixes=True))
    assert len(work.batches[0].tokens) <= dataset.longest + work.metrics["target_tokens"]


def test_equal_rewards_cost_no_training_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(forward, "_hidden", None)
    monkeypatch.setattr(activations, "trace", lambda *_: activations.Saved((1, 1), 0, 0))
    fit(tmp_path, lambda completions, **_: [0.1] * len(completions), steps=2)
    assert [(r["loss"], r["grad_norm"], r["equal_groups"], "skipped" in r) for r in helpers.metrics(tmp_path)] == [
        (0, 0, 1, False)
    ] * 2
    assert "equal rewards" in capsys.readouterr().err


def test_the_reward_rises_is_logged_and_replies_are_in_the_report(grpo_flags, tiny, tmp_path, cli):
    run, held_out = tmp_path / "run", ("--data.eval-fraction", 0.3, "--eval-every", 15)
    output = cli("train", *grpo_flags, "valid-json", *held_out, "--max-steps", 30, "--out", run)
    rows, (before, *_, after) = helpers.metrics(run), helpers.metrics(run, "eval_loss")
    assert after["eval_reward"] == -after["eval_loss"] > before["eval_reward"] + 0.2
    assert "step 30/30  reward" in output and "best held-out reward" in output
    assert all(row["reward"] == pytest.approx(row["reward/low"] + row["reward/valid_json"]) for row in rows)
    assert rows[0]["reward_std"] > 0 and rows[0]["reply_length"] > 5 and rows[0]["cut_off"] > 0.5
    assert "Sampled replies" in (run / "report.html").read_text()
    assert "rows.jsonl, line" in cli("eval", run, "--predictions", tmp_path / "scored.jsonl")
    scored = list(map(json.loads, (tmp_path / "scored.jsonl").read_text().splitlines()))
    assert scored and all(row.items() > ROWS[int(row["reference"])].items() for row in scored)
    answer = cli("generate", run, "--prompt", "Say 1", "--max-new-tokens", 8)
    assert answer == expected_output(tiny, run / "adapter", "Say 1", 8)


def test_resuming_gives_the_same_bits_and_two_ranks_the_same_result(grpo_flags, tmp_path, cli):
    grpo_flags += ["--grpo.beta", 0.1, "--lora.dropout", 0.1, "--data.eval-fraction", 0.1]
    whole, resumed, sharded = (tmp_path / name for name in ("whole", "resumed", "sharded"))
    cli("train", *grpo_flags, "--max-steps", 4, "--out", whole)
    cli("train", *grpo_flags, "--max-steps", 2, "--out", resumed)
    assert "--grpo.samples was 4, now 5" in cli("train", "--resume", "--out", resumed, "--grpo.samples", 5, fails=True)
    cli("train", "--resume", "--out", resumed, "--max-steps", 4)
    assert fq.tree.equal(helpers.adapter_file(resumed), helpers.adapter_file(whole))

    layout = "--placement.shard", 2, "--placement.adapters", "shard"
    helpers.finish(helpers.start("train.py", *grpo_flags, *layout, "--max-steps", 4, "--out", sharded, ranks=2))
    assert_close(helpers.adapter_file(sharded), helpers.adapter_file(whole), 1e-3)
    assert len({(run / "samples.jsonl").read_text() for run in (whole, resumed, sharded)}) == 1


def test_a_failing_reward_stops_every_rank_and_leaves_the_checkpoint(grpo_flags, tmp_path, cli):
    flags = *grpo_flags, f"{tmp_path / 'rewards.py'}:failing", "--max-steps", 6, "--checkpoint.every", 1
    alone = cli("train", *flags, "--out", tmp_path / "one", fails=True)
    both = helpers.finish(helpers.start("train.py", *flags, "--out", tmp_path / "two", ranks=2), fails=True)
    for output in alone, both:
        assert output.count("rows.jsonl, line 4: the reward failing failed") == 1 and "ZeroDivisionError" in output
    cli("export", tmp_path / "one", "--step", 2, "--to", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (
            lambda answer, **_: [math.nan if own == "4" else 0 for own in answer],
            "row 5: the reward <lambda> returned nan",
        ),
        (lambda answer, **_: [0 for own in answer if own != "2"], "row 3: .* returned 0 values for 3"),
        (lambda answer, **_: ["good"] * len(answer), "returned 'good'"),
        (lambda **_: 1.0, "returned 1.0 for 3 completions"),
        (lambda solution, **_: [], "takes 'solution', which is no column"),
        ("accuracy", "exact-match, last-number, valid-json"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(reward, message, tmp_path):
    with pytest.raises(fq.UserError, match=message):
        fit(tmp_path, reward)


@pytest.mark.parametrize("chat", [False, True])
def test_rewards_are_called_as_trl_calls_them(chat, tmp_path):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS] if chat else ROWS
    calls = []

    async def watching(prompts, completions, completion_ids, **kwargs):
        calls.append((prompts, completions, completion_ids, kwargs))
        kwargs["log_metric"]("mine", 3)
        kwargs["log_extra"]("note", kwargs["answer"])
        return torch.arange(len(prompts)).float()

    fit(tmp_path, watching, lambda completions: [None] * len(completions), rows=[rows[0] | {"rare": [1.5]}, *rows[1:]])
    ((asked, completions, ids, columns),) = calls
    texts = [TOKENIZER.decode(own, skip_special_tokens=True) for own in ids]
    assert completions == ([[{"role": "assistant", "content": text}] for text in texts] if chat else texts)
    assert asked == [rows[int(n)]["prompt"] for n in columns["answer"]] and len(asked) == 18
    assert columns["Level"] == [int(n) % 2 for n in columns["answer"]] and columns["rare"].count([1.5]) == 3
    assert (
        helpers.metrics(tmp_path)[0]["logged/mine"] == 3 and "logged/note" in (tmp_path / "samples.jsonl").read_text()
    )


@pytest.mark.parametrize(
    ("row", "config", "reference"),
    [
        ({"prompt": "Hi"}, {}, None),
        ({"question": "Hi", "answer": 4}, {}, "4"),
        ({"instruction": "Hi", "output": "4"}, {}, "4"),
        ({"prompt": [{"role": "user", "content": "Hi"}], "question": "other", "solution": "4"}, {}, "4"),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "4"}]}, {}, "4"),
        ({"text": "Hi", "label": 4}, {"prompt": "{text}", "completion": "{label}"}, "4"),
        ({"text": "Hi", "answer": {"any": "thing"}}, {"prompt": "{text}"}, None),
    ],
)
def test_any_shape_gives_the_templates_generation_prompt(row, config, reference):
    dataset = prompts([row], **config)
    turns = [{"role": "user", "content": "Hi"}]
    expected = TOKENIZER.apply_chat_template(turns, chat_template=dataset.template, add_generation_prompt=True)
    assert dataset[0][0].input_ids.tolist() == expected["input_ids"]
    assert (dataset.row(0).reference, dataset.row(0).columns) == (reference, row)


def test_what_is_refused(grpo_flags, tmp_path, cli):
    assert "needs a reward" in cli("train", *grpo_flags[:-2], "--out", tmp_path / "run", fails=True)
    assert "at least 2" in cli("train", *grpo_flags, "--grpo.samples", 1, fails=True)
    with pytest.raises(fq.UserError, match=r"row 2: the reward last_number needs a number"):
        fit(tmp_path / "run", "last-number", rows=[ROWS[0], ROWS[1] | {"answer": "none"}])
    with pytest.raises(fq.UserError, match="needs a reference"):
        fit(tmp_path / "run", "exact_match", rows=[{"prompt": "Hi"}])
    with pytest.raises(fq.UserError, match=r"prompt='\{text\}'"):
        prompts([{"id": 1, "text": "Hi"}])
    with pytest.raises(fq.UserError, match="holds only prompts"):
        fq.fit(*fq.testing.tiny_model(), prompts(), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("so 1,234.50.", "1234.5"),
        ("3 - 5 = -2", "-2"),
        ("pages 3-5", "5"),
        ("1,2,3", "3"),
        ("-$4", "-4"),
        ("a .5", "0.5"),
        ("0.0000001", "1e-07"),
    ],
)
def test_the_last_number(text, number):
    assert built_in.last_number(said(text, text + " or 77", "none"), [f"2 + 2\n#### {number}"] * 3) == [1, 0, 0]


def said(*texts):
    return [Reply(text, "", []) for text in texts]


def test_the_other_built_in_rewards():
    completions = [" a\n", [{"role": "assistant", "content": "A"}], "a"]
    assert built_in.exact_match(completions, said("a", "A", "Prefill: a"), said("a", "a", "a")) == [1, 0, 1]
    assert built_in.valid_json(said('{"a": [1]}', "9" * 5000, "{a: 1}", "NaN", "", "[" * 10**5)) == [1, 1, 0, 0, 0, 0]
