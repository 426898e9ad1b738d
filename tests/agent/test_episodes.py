"""GRPO with tools and environments, and the commands that run them."""

import io
import json
import random
import sys
import threading

import pytest
import torch

import fnqlora as fq
from fnqlora.core.generation import engines
from fnqlora.data import replies
from fnqlora.data.steps import Division
from fnqlora.train.objectives import Policy
from tests import helpers
from tests.agent import caller
from tests.helpers import assert_close

ROWS = [{"prompt": [{"role": "user", "content": f"Sum {n}" + "!" * n}], "answer": "7"} for n in range(6)]
DESCENT = fq.optim.scale_by_learning_rate(1.0)
exec(caller.TOOLS, FUNCTIONS := {})
ADD, DOUBLE, HEARD = (FUNCTIONS[name] for name in ("add", "double", "heard"))
COUNTER = '''
import random

class Counter:
    def reset(self, **kwargs):
        self.total, self.goal = 0, kwargs.get("goal") or random.randint(1, 10**6)
        return f" Reach {self.goal}."

    @property
    def state(self):
        raise AssertionError

    def add(self, a: int, b: int) -> int:
        """Add both to the total.

        Args:
            a: One.
            b: The other.
        """
        self.total += a + b
        return self._shown()

    def _shown(self):
        return self.total

    async def get_reward(self):
        return self.total

class Silent:
    def reset(self, goal):
        pass

BOTH = {"counter": Counter, "silent": Silent}
'''
exec(COUNTER, ENVIRONMENTS := {})


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return caller.save(tmp_path_factory.mktemp("good"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return caller.save(tmp_path_factory.mktemp("mixed"), caller.GOOD + caller.BAD)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.py").write_text(caller.TOOLS)
    (tmp_path / "counter.py").write_text(COUNTER)
    helpers.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return tmp_path


def step(folder, *rewards, rows=ROWS[:3], **options):
    """The work of one step, and what a reward was given."""
    model, base = fq.load(folder, fq.LoraConfig(rank=2), device="cpu")
    dataset, seen = fq.data.load(rows, fq.load_tokenizer(folder), prompts=True), {}

    def watch(completions, **others):
        seen.update(others, completions=completions)
        return [len(ids) % 7 for ids in others["completion_ids"]]

    policy = Policy(model, base, helpers.trained_lora(model, base))
    objective = fq.grpo(watch, *rewards, **{"samples": 4, "max_new_tokens": 200} | options)
    objective = objective.for_run(model, [dataset], None)
    return policy, objective.work(policy, dataset, range(len(rows)), Division(3000, model.can_share_prefixes)), seen


def test_episodes_their_loss_and_its_gradient_are_trls(good, tmp_path):
    """TRL is given our replies, turn by turn. It calls the tools, and writes and masks their results."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    (model, base, lora, *_), work, seen = step(good, tools=[ADD, DOUBLE], max_turns=2)
    state = fq.init_state(lora, DESCENT, fq.key(0))
    state, metrics = fq.train_step(model, DESCENT, base, state, work.batches, loss_fn=work.loss_fn)
    assert {sum(turn["role"] == "assistant" for turn in turns) for turns in seen["completions"]} >= {2, 3}

    tokenizer, theirs, given = fq.load_tokenizer(good), helpers.in_peft(good, model, base, lora, tmp_path), {}
    tokenizer.response_template = replies.response_template(tokenizer)

    def watch(completions, completion_ids, **_):
        given.update(completions=completions, completion_ids=completion_ids)
        return [len(ids) % 7 for ids in completion_ids]

    def add(a: int, b: int) -> int:  # TRL would give an async tool's result after those of later plain ones.
        return a + b

    def double(a: int) -> int:
        return 2 * a

    add.__doc__, double.__doc__ = ADD.__doc__, DOUBLE.__doc__
    settings = {"per_device_train_batch_size": 12, "num_generations": 4, "max_tool_calling_iterations": 2}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.GRPOConfig(str(tmp_path / "trl"), max_completion_length=1000, **settings)
    rows = datasets.Dataset.from_list(ROWS[:3])
    trainer = trl.GRPOTrainer(theirs, watch, config, rows, processing_class=tokenizer, tools=[add, double])
    said = [replies_in(ids, tokenizer) for ids in seen["completion_ids"]]
    trainer._generate_single_turn = lambda *_, **__: ([each.pop(0) for each in said if each], None, None)
    trainer.current_gradient_accumulation_steps = 1
    theirs.train()
    loss = trainer.compute_loss(
        theirs, trainer._generate_and_score_completions([r for r in ROWS[:3] for _ in range(4)])
    )
    loss.backward()

    def calls(conversations):
        return [[turn.get("tool_calls") or turn["role"] == "tool" and turn for turn in each] for each in conversations]  # noqa: RUF021

    assert given["completion_ids"] == seen["completion_ids"]
    assert calls(given["completions"]) == calls(seen["completions"])
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_close(fq.tree.map(torch.sub, lora, state.lora), helpers.peft_gradients(theirs), 5e-3)  # It is small.
    assert work.metrics["tools/calls"] == pytest.approx(trainer._metrics["train"]["tools/call_frequency"][0])


def replies_in(ids, tokenizer):
    """Each follows a colon, which the model never samples, and ends in EOS."""
    colon, found = tokenizer.convert_tokens_to_ids(":"), [[]]
    for token in ids:
        found[-1] = [] if token == colon else [*found[-1], token]
        found += [[]] * (token == tokenizer.eos_token_id)
    return found[:-1]


def test_a_cache_is_kept_between_turns_and_gives_what_computing_anew_does(good, monkeypatch):
    computed, prompt_pass = [], engines.prompt_pass

    def counting(bound, cache, sequences):
        computed[-1] += sum(each.length - each.borrowed for each in sequences if each.follows)
        return prompt_pass(bound, cache, sequences)

    def run():
        computed.append(0)
        return step(good, tools=[ADD, DOUBLE], samples=24)[1:]

    monkeypatch.setattr(engines, "prompt_pass", counting)
    work, kept = run()
    monkeypatch.setattr(engines.Batched, "pause", engines.Batched.release)
    assert run()[1]["completion_ids"] == kept["completion_ids"]
    inserted = sum(map(len, kept["completion_ids"])) - work.metrics["target_tokens"]
    assert computed[0] == inserted + round(72 * work.metrics["turns"]) < computed[1]


@pytest.mark.parametrize("family", ["qwen3.5", "phi3"])
def test_other_families_sample_what_they_are_trained_on(family, tmp_path, monkeypatch):
    """One is recurrent, and one's RoPE follows the length. A token that a tool wrote would be far less likely."""
    folder = caller.save(tmp_path, family=family)
    monkeypatch.setattr("fnqlora.train.grpo.rollout.ReplyGroup.spread", 1.0)
    (model, base, lora, *_), work, _ = step(folder, tools=[ADD, DOUBLE], temperature=0.3, max_turns=2, samples=2)
    assert work.metrics["turns"] > 0
    assert all(fq.token_logprobs(model, base, lora, batch).min() > -6 for batch in work.batches)


def test_the_others_go_on_while_one_waits(good):
    """The first call returns only when another episode has come to a later turn."""
    later, first = threading.Event(), threading.Lock()

    class Waiting:
        def reset(self):
            self.calls = 0

        def add(self, a: int, b: int) -> bool:
            self.calls += 1
            if self.calls == 6:
                later.set()
            return later.wait(20) if first.acquire(blocking=False) else True

        add.__doc__ = ADD.__doc__

    _, work, seen = step(good, environment=Waiting, tools=[DOUBLE], samples=16)
    assert work.metrics["tools/failures"] == 0 and "False" not in json.dumps(seen["completions"]) and later.is_set()


def test_bad_calls_are_answered_and_counted_and_limits_hold(mixed):
    def double(a: int) -> str:
        return "long " * 10**6

    double.__doc__ = DOUBLE.__doc__
    _, work, seen = step(mixed, tools=[ADD, double], samples=8, max_turns=3, max_new_tokens=12, max_result_tokens=600)
    results = [turn["content"] for turns in seen["completions"] for turn in turns if turn["role"] == "tool"]
    assert {"3", "{'error': 'The call is malformed.'}"} <= set(results) and any("secret not" in x for x in results)
    assert (
        len(results) <= 24 * work.metrics["tools/calls"]
        and 0 < work.metrics["tools/failures"] < work.metrics["tools/calls"]
    )
    assert work.metrics["tools/cut_results"] > 0 and any(x.endswith(" [cut off]") for x in results)
    assert max(map(len, seen["completion_ids"])) <= 612 and work.metrics["target_tokens"] <= 24 * 12
    assert max(sum(turn["role"] == "assistant" for turn in turns) for turns in seen["completions"]) <= 4


def test_each_episode_has_its_own_environment(good):
    rows = [row | {"goal": 5, "environment": name} for row, name in zip(ROWS, ["counter", "silent"], strict=False)]
    before = random.getstate()
    _, work, seen = step(good, rows=rows, environment=ENVIRONMENTS["BOTH"])
    assert len(set(map(id, seen["environments"]))) == 8 and random.getstate() == before
    assert [turns[-1]["content"] for turns in seen["prompts"][::4]] == ["Sum 0 Reach 5.", "Sum 1!"]
    totals = [
        [0, *(int(x["content"]) for x in turns if x["content"].isdigit() and x["role"] == "tool")][-1]
        for turns in seen["completions"]
    ]
    assert totals[:4] == [each.total for each in seen["environments"][:4]] and any(totals)
    assert work.metrics["reward/Counter"] == sum(totals) / 4 and all(len(x) == 1 for x in seen["completions"][4:])


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({}, {"environment": dict}, "has no method reset"),
        ({}, {"environment": ENVIRONMENTS["Silent"]}, "takes 'goal', which is no column"),
        ({"environment": "other"}, {"environment": ENVIRONMENTS["BOTH"]}, "row 1: field 'environment' is 'other'"),
        ({}, {"environment": type("E", (), {"reset": lambda self: 1 / 0})}, "(?s)row 1: the environment E .*Zero"),
        ({}, {"environment": type("E", (), {"reset": lambda self: 3})}, "E.reset returned 3"),
        ({}, {"environment": type("E", (), {"reset": lambda self: "a" * 5000})}, "the model's context is 4,096"),
        ({"tools": [{"name": "other"}]}, {"tools": [ADD]}, "row 1: the row lists the tool 'other'"),
        ({}, {"tools": [ADD], "max_result_tokens": 5}, "has no room for a result"),
        ({}, {"max_turns": 2}, "has no effect without"),
    ],
)
def test_what_is_refused(row, options, message, good):
    with pytest.raises(fq.UserError, match=message):
        step(good, rows=[ROWS[0] | row], **options)


def test_a_run_learns_resumes_ignores_the_layout_and_is_used_with_its_tools(mixed, files, cli, monkeypatch):
    tools = f"{files}/sums.py:add", f"{files}/sums.py:double"
    flags = [
        "--model",
        mixed,
        "--data.path",
        files / "rows.jsonl",
        "--device",
        "cpu",
        "--loss",
        "grpo",
        "--batch-size",
        3,
    ]
    flags += [
        "--grpo.tools",
        *tools,
        "--grpo.reward",
        f"{files}/sums.py:heard",
        "--grpo.max-turns",
        2,
        "--grpo.samples",
        4,
    ]
    flags += [
        "--optim.schedule",
        "constant",
        "--optim.lr",
        1e-2,
        "--data.eval-fraction",
        0.2,
        "--grpo.max-new-tokens",
        8,
    ]
    flags += ["--metric", "last-number", "--eval-every", 2]
    whole, resumed, sharded = (files / name for name in ("whole", "resumed", "sharded"))
    cli("train", *flags, "--max-steps", 4, "--out", whole)
    cli("train", *flags, "--max-steps", 2, "--out", resumed)
    assert "--grpo.max-turns was 2, now 3" in cli(
        "train", "--resume", "--out", resumed, "--grpo.max-turns", 3, fails=True
    )
    cli("train", "--resume", "--out", resumed, "--max-steps", 4)
    helpers.finish(
        helpers.start("train.py", *flags, "--placement.shard", 2, "--max-steps", 4, "--out", sharded, ranks=2)
    )

    for run in whole, resumed, sharded:
        cli("export", run, "--step", "last", "--to", run / "last" / "adapter")
    assert fq.tree.equal(helpers.adapter_file(resumed / "last"), helpers.adapter_file(whole / "last"))
    assert_close(helpers.adapter_file(sharded / "last"), helpers.adapter_file(whole / "last"), 1e-3)
    assert len({(run / "samples.jsonl").read_text() for run in (whole, resumed, sharded)}) == 1
    assert all(sum(row[name] for row in helpers.metrics(whole)) > 0 for name in ("turns", "tools/failures"))
    assert "Sampled episodes" in (page := (whole / "report.html").read_text()) and "[add] 3" in page

    assert f"pass --tools {' '.join(tools)}" in cli("eval", whole)
    scored = json.loads(cli("eval", whole, "--step", "last", "--tools", *tools, "--json"))
    assert scored["adapter"]["last-number"] == helpers.metrics(whole, "eval_loss")[-1]["eval_last-number"]
    assert "turns" in scored["base"] and "loss" not in scored["base"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("Sum\n" * 6))
    assert "\n[add] 3\n" in cli("chat", whole, "--tools", *tools, "--temperature", 1, "--max-new-tokens", 8)


def test_an_environment_may_set_its_own_tasks(good, files, cli):
    flags = ["--model", good, "--loss", "grpo", "--grpo.environment", "counter.py:Counter", "--grpo.samples", 2]
    flags += ["--batch-size", 2, "--grpo.max-new-tokens", 6, "--optim.schedule", "constant"]
    assert "what the environment's reset returns" in cli("train", *flags, "--max-steps", 2, "--out", "whole")
    cli("train", *flags, "--max-steps", 1, "--out", "resumed")
    cli("train", "--resume", "--out", "resumed", "--max-steps", 2)
    assert fq.tree.equal(helpers.adapter_file(files / "resumed"), helpers.adapter_file(files / "whole"))
    samples = list(map(json.loads, (files / "whole" / "samples.jsonl").read_text().splitlines()))
    assert len({row["prompt"] for row in samples}) == 4 and all(row["prompt"].startswith(" Reach") for row in samples)
    assert "Counter" in json.loads(cli("eval", "whole", "--environment", "counter.py:Counter", "--json"))["adapter"]
    cli("eval", "whole", "--environment", "counter.py:Counter", "--predictions", "played.jsonl")
    assert json.loads((files / "played.jsonl").read_text().splitlines()[0]).keys() >= {"prediction", "episode"}

    (files / "goals.csv").write_text("goal,story\n" + "".join(f"{n},Once upon a time\n" for n in range(40, 50)))
    flags += ["--data.path", "goals.csv", "--data.eval-fraction", 0.3, "--max-steps", 1]
    assert "Removed" not in cli("train", *flags, "--out", "rows")
    assert " Reach 4" in (files / "rows" / "samples.jsonl").read_text()


def test_rows_with_one_prompt_are_different_tasks(good, tmp_path):
    tokenizer, rows = fq.load_tokenizer(good), [{"prompt": "Play.", "goal": goal} for goal in range(1, 6)]
    train, held_out = (fq.data.load(part, tokenizer, prompts=True) for part in (rows[:4], rows[3:]))
    objective = fq.grpo(environment=ENVIRONMENTS["Counter"], samples=2, max_new_tokens=2)
    state = fq.fit(*fq.load(good, device="cpu"), train, tmp_path, loss_fn=objective, held_out=held_out, batch_size=1)
    assert state.step == 3


def test_a_number_in_a_broken_call_is_no_answer_and_failing_tools_are_told_of(tmp_path):
    folder = caller.save(tmp_path, [caller.call("secret"), "<tool_call>8"])
    rows = [row | {"answer": "8"} for row in ROWS[:3]]
    with pytest.warns(UserWarning, match="Every call of the first step failed"):
        _, work, seen = step(folder, "last-number", rows=rows, tools=[ADD], max_turns=1)
    assert any(turns[-1]["content"].endswith("8") for turns in seen["completions"])
    assert work.metrics["reward/last_number"] == 0


def test_without_threads_tools_run_where_the_run_does(good):
    def add(a: int, b: int) -> bool:
        return threading.current_thread() is threading.main_thread()

    add.__doc__ = ADD.__doc__
    for setting, expected in ("auto", "False"), ("off", "True"):
        _, _, seen = step(good, tools=[add], max_turns=1, tool_threads=setting)
        assert {x["content"] for turns in seen["completions"] for x in turns if x.get("name") == "add"} == {expected}


def test_a_template_without_tools_is_refused_before_the_run(good, files, cli):
    (files / "bare.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}")
    flags = "--model", good, "--data.path", "rows.jsonl", "--loss", "grpo", "--grpo.reward", "last-number"
    output = cli(
        "train", *flags, "--grpo.tools", "sums.py:add", "--data.template", "bare.jinja", "--out", "a", fails=True
    )
    assert "--data.template plain" in output
    assert "without --grpo.tools" in cli("train", *flags, "--grpo.max-turns", 3, fails=True)
