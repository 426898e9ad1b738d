"""Task metrics and callbacks in a run."""

import json
from unittest import mock

import pytest
import torch

import fnqlora as fq
from fnqlora.evaluate import answers
from fnqlora.io.load import loader
from tests import helpers
from tests.data.tiny import chat


@pytest.fixture
def fit(tiny, sums, tmp_path):
    model, base = fq.load(tiny, device="cpu")
    dataset = fq.data.load(sums, fq.load_tokenizer(tiny))
    usual = {"held_out": dataset.select([0, 1]), "optimizer": fq.optim.adamw(0.003), "max_steps": 6, "resume": True}
    return lambda out="run", **options: fq.fit(model, base, dataset, tmp_path / out, **usual | options)


def scripted(*values):
    def score(completions, trainer_state):
        return [values[trainer_state.global_step]] * len(completions)

    return score


def test_the_first_metric_chooses_the_step_that_the_run_means(fit, cli, tmp_path):
    run = tmp_path / "run"
    fit(metrics=[scripted(0, 0.2, 0.9, None, 0.5, 0.1, 0.3), "valid-json"], checkpoint_keep=1)
    rows = helpers.metrics(run, "eval_loss")
    assert [row["eval_score"] for row in rows] == [0, 0.2, 0.9, None, 0.5, 0.1, 0.3] and rows[0]["eval_valid-json"] == 0
    assert rows[-1]["eval_loss"] < rows[2]["eval_loss"]
    fit("two", max_steps=2)
    assert fq.tree.equal(helpers.adapter_file(run), helpers.adapter_file(tmp_path / "two"))
    assert "best held-out score was 0.9000, at step 2" in (run / "report.html").read_text()
    for step, flags in (2, []), (6, ["--step", "last"]):
        output = cli("eval", run, "--json", *flags)
        scores = json.loads(output[: output.rindex("}") + 1])["adapter"]
        assert scores["loss"] == pytest.approx(rows[step]["eval_loss"], rel=1e-5) and "valid-json" in scores


def test_an_unfinished_run_means_its_best_step_so_far(fit, cli, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(metrics=[scripted(0, 2, 1, 1)], callbacks=[lambda step: 1 / (3 - step.number)])
    assert "best step so far, 1 of 6" in cli("eval", tmp_path / "run")


def test_patience_goes_by_the_metric_and_the_loss_breaks_its_ties(fit, tmp_path):
    assert fit(metrics=[scripted(0, 0.5, 0.5, 0.5, 1)], patience=2).step == 3
    assert json.loads((tmp_path / "run" / "config.json").read_text())["adapter_step"] == 3


def test_resuming_keeps_the_best_unless_the_metric_has_changed(fit, tmp_path):
    def best(out):
        return json.loads((tmp_path / out / "config.json").read_text())["adapter_step"]

    for out, later in ("same", scripted(0, 9, 1, 3, 2)), ("other", scripted(0, 0, 0, 3, 2)):
        fit(out, metrics=[scripted(0, 9, 1, 3, 2)], max_steps=2)
        fit(out, metrics=[later], max_steps=4)
    assert (best("same"), best("other")) == (1, 3)


@pytest.mark.parametrize("as_messages", [False, True])
def test_a_function_gets_what_it_would_as_a_reward(as_messages, tiny, tmp_path):
    rows = [
        {"messages": chat(f"q{n}", f"a{n}")} if as_messages else {"question": f"q{n}", "answer": f"a{n}"}
        for n in range(3)
    ]
    rows, seen = [row | {"level": n} for n, row in enumerate(rows)], []
    (model, base), tokenizer = fq.load(tiny, device="cpu"), fq.load_tokenizer(tiny)

    def spy(prompts, completions, reference_replies, level, log_metric):
        seen.append((prompts[0], type(completions[0]), reference_replies[0], level[0]))
        log_metric("part", 0.25)
        return level

    fq.fit(
        model,
        base,
        fq.data.load(rows[:2], tokenizer),
        tmp_path / "a",
        held_out=fq.data.load(iter(rows[2:]), tokenizer),
        metrics=spy,
    )
    prompts = fq.data.load(rows[2:], tokenizer, prompts=True)
    fq.fit(model, base, prompts, tmp_path / "b", loss_fn=fq.grpo(spy, max_new_tokens=2))
    assert seen[0] == seen[-1] == (chat("q2") if as_messages else "q2", list if as_messages else str, "a2", 2)
    assert helpers.metrics(tmp_path / "a", "eval_spy")[0].items() >= {"eval_spy": 2, "eval_spy/part": 0.25}.items()


@pytest.mark.parametrize("loss", ["dpo", "grpo"])
def test_any_objective_can_have_metrics(loss, tiny, cli, tmp_path):
    extra = {"chosen": "1", "rejected": "2"} if loss == "dpo" else {}
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}"} | extra for n in range(6)])
    flags = ["--grpo.reward", "valid-json", "--grpo.max-new-tokens", 3] * (loss == "grpo")
    flags += ["--data.eval-fraction", 0.4, "--metric", "valid-json", "--out", tmp_path / "run"]
    cli("train", "--model", tiny, "--data.path", rows, "--loss", loss, *flags)
    logged = helpers.metrics(tmp_path / "run", "eval_valid-json")[0]["eval_valid-json"]
    assert json.loads(cli("eval", tmp_path / "run", "--json"))["base"]["valid-json"] == logged


def test_what_cannot_be_scored_is_refused_before_training(flags, cli, tmp_path):
    (tmp_path / "m.py").write_text("def loss(completions): ...\ndef needy(completions, level): ...\n")
    held = "--data.eval-fraction", 0.3, "--out", tmp_path / "run"
    assert "--data.eval-fraction" in cli("train", *flags, "--metric", "exact-match", fails=True)
    for metric, message in {
        "accuracy": "exact-match",
        "json-fields": "needs a JSON object",
        f"{tmp_path}/m.py:loss": "Rename",
        f"{tmp_path}/m.py:needy": "'level', which is no column",
    }.items():
        assert message in cli("train", *flags, *held, "--metric", metric, fails=True)
    (text := tmp_path / "a.txt").write_text("word " * 100)
    plain = "--data.path", text, "--data.max-length", 50, "--metric", "valid-json"
    assert "Plain text" in cli("train", *flags, *held, *plain, fails=True) and not (tmp_path / "run").exists()


def test_eval_runs_no_file_that_only_the_run_names(flags, cli, tmp_path):
    (file := tmp_path / "m.py").write_text("def size(completions):\n    return [0.5] * len(completions)\n")
    cli("train", *flags, "--data.eval-fraction", 0.3, "--metric", f"{file}:size", "--out", tmp_path / "run")
    assert "0.5000" in cli("eval", tmp_path / "run", "--metric", f"{file}:size")
    file.write_text("raise SystemExit('ran')")
    assert "Pass --metric" in cli("eval", tmp_path / "run")


@pytest.mark.parametrize(("steps", "held_out", "evaluations"), [(30, 2, 11), (5, 2, 6), (30, 400, 2)])
def test_a_run_evaluates_ten_times_unless_that_is_slow(steps, held_out, evaluations, fit, tiny, tmp_path):
    rows = [{"question": f"{n} " * 20, "answer": "no"} for n in range(held_out)]
    fit(max_steps=steps, held_out=fq.data.load(rows, fq.load_tokenizer(tiny)))
    assert len(helpers.metrics(tmp_path / "run", "eval_loss")) == evaluations


def test_a_callback_logs_evaluates_and_stops(fit, tiny, sums, capsys, tmp_path):
    other, events = fq.data.load(sums, fq.load_tokenizer(tiny)).select([0, 1]), []

    class Watcher(fq.Observer):
        def on_start(self, state):
            events.append("start")

        def on_step(self, step):
            events.append(bool(step.held_out))
            step.log(twice=torch.tensor(2) * step.number, other=step.evaluate(other)["eval_loss"])
            if step.number == 1:
                events.append(step.evaluate())

        def on_end(self, state, error):
            events.append((int(state.step), error))

    assert fit(callbacks=[Watcher(), lambda step: step.number == 3], eval_every=2).step == 3
    run = tmp_path / "run"
    evaluated, logged = helpers.metrics(run, "eval_loss"), helpers.metrics(run, "twice")
    assert events == ["start", False, {"eval_loss": evaluated[1]["eval_loss"]}, True, False, (3, None)]
    assert [(row["twice"], row["other"]) for row in logged] == [(2 * x["step"], x["eval_loss"]) for x in evaluated[1:]]
    assert "as a callback asked" in capsys.readouterr().out and "twice" in (run / "report.html").read_text()
    fit("three", max_steps=3)
    assert fq.tree.equal(helpers.adapter_file(run), helpers.adapter_file(tmp_path / "three"))
    assert fq.tree.equal(fit(), fit("whole"))


def test_a_faulty_callback_is_refused_or_loses_no_step(fit, tmp_path):
    import transformers

    for callback, message in (transformers.TrainerCallback(), "fq.Observer"), (fq.Observer, "an instance"):
        with pytest.raises(fq.UserError, match=message):
            fit(callbacks=[callback])
    with pytest.raises(fq.UserError, match="'loss', which is a name of the run's own"):
        fit(callbacks=[lambda step: step.number == 2 and step.log(loss=1)])
    assert (tmp_path / "run" / "checkpoints" / "2").is_dir()


ON_RANKS = """
import os, sys, torch, fnqlora as fq

def run(folder, out, **placement):
    model, base = fq.load(folder, device="cpu", **placement)
    rows = [{"question": f"Is {n} odd?", "answer": ["no", "yes", "never"][n % 3]} for n in range(15)]
    dataset = fq.data.load(rows, fq.load_tokenizer(folder))
    size = lambda completions: [len(text) for text in completions]
    stop = lambda step: step.number == 3 and os.environ.get("RANK", "1") == "1"
    adafactor, muon = fq.optim.from_torch(torch.optim.Adafactor), fq.optim.from_torch(torch.optim.Muon, lr=0.02)
    options = {"optimizer": adafactor, "metrics": [size], "callbacks": [stop]}
    fq.fit(model, base, dataset, out, held_out=dataset.select(range(3)), max_steps=9, eval_every=2, **options)
    for steps in 1, 2:
        fq.fit(model, base, dataset, f"{out}-muon", optimizer=muon, max_steps=steps, resume=True)

if __name__ == "__main__":
    run(*sys.argv[1:], placement=fq.Placement(adapters="shard"))
"""


def test_sharded_ranks_give_one_process_s_metrics_optimizer_and_report(tiny, tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(helpers.ROOT)!r})\n{ON_RANKS}")
    ranks = helpers.start(tmp_path / "script.py", tiny, tmp_path / "ranks", ranks=2)
    exec(ON_RANKS, namespace := {"__name__": "alone"})
    namespace["run"](tiny, tmp_path / "alone")
    assert "Warning" not in helpers.finish(ranks)
    found, expected = (helpers.metrics(tmp_path / name, "eval_loss") for name in ("ranks", "alone"))
    assert found == [pytest.approx(row, rel=1e-4) for row in expected] and found[-1]["step"] == 3
    helpers.assert_close(helpers.adapter_file(tmp_path / "ranks"), helpers.adapter_file(tmp_path / "alone"), 1e-4)
    with_muon = (helpers.adapter_file(tmp_path / f"{name}-muon") for name in ("ranks", "alone"))
    helpers.assert_close(*with_muon, 0.05)  # It orthogonalises in bfloat16.
    pages = [(tmp_path / name / "report.html").read_text() for name in ("ranks", "alone")]
    of_ranks, alone = (page.partition("<h2>Classification")[2].partition("<h3>Accuracy")[0] for page in pages)
    assert of_ranks == alone != ""


def test_eval_leaves_the_run_s_metrics_out_where_they_cannot_apply(flags, cli, tmp_path):
    cli("train", *flags, "--data.eval-fraction", 0.3, "--metric", "last-number", "--out", run := tmp_path / "run")
    (tmp_path / "a.txt").write_text("Some prose.")
    helpers.write_jsonl(tmp_path / "b.jsonl", [{"messages": chat("a", "1")}])
    helpers.write_jsonl(tmp_path / "c.jsonl", [{"question": "a", "answer": "no number"}])
    helpers.write_jsonl(tmp_path / "d.jsonl", [{"question": "a", "answer": "1"}])
    outputs = [cli("eval", run, "--data.path", file) for file in sorted(tmp_path.glob("?.*"))]
    assert ["last-number" in each.partition("Warning")[0] for each in outputs] == [False, False, False, True]
    assert "metrics are left out" in outputs[2]


def test_exact_match_on_a_grpo_run_has_room_for_the_reference(tiny, cli, tmp_path, monkeypatch):
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"q{n}", "answer": "1234567"} for n in range(6)])
    flags = ["--loss", "grpo", "--grpo.reward", "last-number", "--grpo.max-new-tokens", 2, "--metric", "last-number"]
    cli("train", "--model", tiny, "--data.path", rows, *flags, "--data.eval-fraction", 0.4, "--out", tmp_path / "run")
    monkeypatch.setattr(answers, "answer", spy := mock.Mock(wraps=answers.answer))
    for asked in [], ["--exact-match"]:
        cli("eval", tmp_path / "run", "--no-base", *asked)
    as_trained, to_match = (call.args[3] for call in spy.call_args_list)
    assert as_trained == 2 and to_match > len("1234567")


def test_a_bad_row_or_schema_is_refused_before_the_weights_are_opened(flags, cli, tmp_path, monkeypatch):
    cli("train", *flags, "--out", run := tmp_path / "run")
    monkeypatch.setattr(loader, "open_weights", mock.Mock(side_effect=AssertionError))
    rows = helpers.write_jsonl(tmp_path / "a.jsonl", [{"question": "a"}, {"question": {"b": 1}}])
    assert "line 2" in cli("generate", run, "--data.path", rows, "--to", tmp_path / "b.jsonl", fails=True)
    assert "as JSON" in cli("generate", run, "--prompt", "a", "--json-schema", rows, fails=True)
