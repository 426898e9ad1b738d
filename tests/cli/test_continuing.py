"""Going on from a run: with `--lora.init-from`, and with `--resume`."""

import json
import shutil

import pytest
import safetensors.torch

from fnqlora.cli import main, parsing
from tests import helpers

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def first(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "t.jinja").write_text(TEMPLATE)
    (folder / "a.csv").write_text("text,kind,notes\n" + "".join(f"card {n},lost,not for you\n" for n in range(8)))
    data = f"--data.path {folder}/a.csv --data.template {folder}/t.jinja --data.ignore notes".split()
    data += ["--data.prompt", "Sort: {text}", "--data.completion", "{kind}"]
    run = (
        f"--model {tiny} --quantize int8 --max-steps 2 --checkpoint.every 1 --batch-size 4 --seed 5 --out {folder}/run"
    )
    main(["train", *data, *run.split()])
    (folder / "t.jinja").unlink()
    return folder / "run"


@pytest.fixture
def run(first, tmp_path):
    return shutil.copytree(first, tmp_path / "run")


def test_a_new_run_takes_the_model_and_the_templates_of_its_start(first, tiny, sums, cli, tmp_path):
    (more := tmp_path / "more.csv").write_text("text,kind\ncard 9,found\n")
    cli("train", "--lora.init-from", first, "--data.path", more, "--out", tmp_path / "second")
    settings = json.loads((tmp_path / "second" / "config.json").read_text())["settings"]
    assert (settings["model"], settings["quantize"], settings["seed"]) == (str(tiny), "int8", 5)
    for start in first, first / "adapter", tmp_path / "second":
        shown = cli("data", "--lora.init-from", start, "--data.path", more)
        assert "[user]Sort: card 9</s>[assistant][[found</s>]]" in shown

    told = "--data.template", "plain", "--data.completion", "{kind}!"
    assert "User: Sort: card 9\n\nAssistant:[[ found!" in cli(
        "data", "--lora.init-from", first, "--data.path", more, *told
    )
    assert "[user]What is 0 + 0?</s>" in cli("data", "--lora.init-from", first, "--data.path", sums)
    pairs = helpers.write_jsonl(tmp_path / "pairs.jsonl", [{"text": "card", "chosen": "a", "rejected": "b"}])
    assert "[user]Sort: card</s>" in cli("data", "--lora.init-from", first, "--data.path", pairs, "--loss", "dpo")
    assert parsing.parse("train", ["--lora.init-from", str(first), "--quantize", "nf4"]).quantize == "nf4"


def test_other_weights_are_refused_unless_the_user_insists(first, tiny, sums, cli, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    words = "train", "--lora.init-from", first, "--data.path", sums, "--max-steps", 1, "--model", other
    cli(*words, "--out", tmp_path / "moved")
    weights = safetensors.torch.load((other / "model.safetensors").read_bytes())
    safetensors.torch.save_file({name: 2 * x for name, x in weights.items()}, other / "model.safetensors")
    assert "--lora.allow-other-base" in cli(*words, "--out", tmp_path / "second", fails=True)
    assert not (tmp_path / "second").exists()
    cli(*words, "--out", tmp_path / "second", "--lora.allow-other-base")


def test_more_data_points_to_a_new_run_which_may_start_from_a_checkpoint(run, cli, tmp_path):
    (more := tmp_path / "more.csv").write_text("text,kind\ncard 9,found\n")
    words = "--data.path", more, "--data.template", run / "adapter" / "chat_template.jinja"
    assert f"--lora.init-from {run} and a new --out" in cli("train", "--resume", "--out", run, *words, fails=True)
    cli("train", "--lora.init-from", run, "--data.path", more, "--out", tmp_path / "whole")
    (run / "adapter" / "adapter_model.safetensors").write_text("of an earlier end")
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | {"finished": False}))
    cli("train", "--lora.init-from", run, "--data.path", more, "--out", tmp_path / "unfinished")
    helpers.assert_close(helpers.adapter_file(tmp_path / "unfinished"), helpers.adapter_file(tmp_path / "whole"), 0)


def test_every_flag_of_a_resumed_run_is_used_or_refused(run, cli):
    words = "train", "--resume", "--out", run, "--data.template", run / "adapter" / "chat_template.jinja"
    assert "finished, so --log-to would have no effect" in cli(*words, "--log-to", "tensorboard", fails=True)
    assert "from 2 to 4 steps" in cli(*words, "--epochs", 2)  # though it had --max-steps 2
    assert "from 4 to 5 steps" in cli(*words, "--max-steps", 5)


def test_references_are_whole_and_drops_are_in_the_json(first, cli, tmp_path):
    kinds = "lost", "found " * 10, "x" * 3000
    (rows := tmp_path / "a.csv").write_text("text,kind\n" + "".join(f"card,{kind}\n" for kind in kinds))
    words = "eval", first, "--data.path", rows, "--no-base", "--json"
    scores = json.loads(cli(*words))
    assert (scores["examples"], scores["dropped"]) == (2, {"over the model's context of 2,048 tokens": 1})

    scores = json.loads(cli(*words, "--data.max-length", 40, "--predictions", tmp_path / "said.jsonl"))
    assert scores["cut"] == {"over `max_length=40`": 2} and list(scores["dropped"].values()) == [1]
    said = map(json.loads, (tmp_path / "said.jsonl").read_text().splitlines())
    assert [row["reference"] for row in said] == [kind.strip() for kind in kinds[:2]]
