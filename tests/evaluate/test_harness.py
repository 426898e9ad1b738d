"""`eval --tasks` equals lm-evaluation-harness with its own `hf` back end."""

import json

import pytest
import yaml

from tests import families, helpers

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{q}}\nA:",
        "doc_to_choice": "{{options}}",
        "doc_to_target": "{{right}}",
        "metric_list": [{"metric": name} for name in ("acc", "acc_norm", "brier_score")],
    },
    "word": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{long}}",
        "doc_to_target": " {{q}}",
        "metric_list": [{"metric": "perplexity"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{long}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "free": {
        "output_type": "generate_until",
        "doc_to_text": "{{q}}",
        "doc_to_target": "{{long}}",
        "generation_kwargs": {"until": list("aeiou"), "max_gen_toks": 12},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def tasks(tmp_path):
    letters = "".join(map(chr, range(33, 127)))
    rows = [
        {"q": f"What is {n}?", "options": ["one", "ten", "two more"], "right": n % 3, "long": letters[n:] * n}
        for n in range(1, 7)
    ]
    files = {
        "data_files": {"test": str(helpers.write_jsonl(tmp_path / "rows.jsonl", rows))},
        "cache_dir": str(tmp_path / "cache"),
    }
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | task))
    return [str(tmp_path / f"{name}.yaml") for name in TASKS]


def test_base_and_adapter_equal_the_hf_back_end(tasks, flags, cli, capsys, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    import fnqlora as fq
    from fnqlora.cli import main

    model, run = families.save("llama2", tmp_path / "model", max_position_embeddings=128), tmp_path / "run"
    fq.testing.tiny_tokenizer().save_pretrained(model)
    cli("train", *flags, "--model", model, "--quantize", "none", "--optim.lr", 0.03, "--out", run)
    main(["eval", str(run), "--tasks", *tasks, "--json"])
    found = json.loads(capsys.readouterr().out)
    for name, more in {"base": {}, "adapter": {"peft": str(run / "adapter")}}.items():
        theirs = HFLM(str(model), device="cpu", dtype="float32", **more)
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        expected = lm_eval.simple_evaluate(theirs, tasks=tasks, **options)["results"]
        for task, spec in TASKS.items():
            for metric in (each["metric"] for each in spec["metric_list"]):
                assert found[name][task][metric]["value"] == pytest.approx(expected[task][f"{metric},none"], rel=1e-4)
    assert found["base"]["free"] != found["adapter"]["free"]
    header, row = cli("eval", run, "--tasks", tasks[0], "--limit", 3, "--shots", 1).splitlines()[:2]
    assert header.split() == ["base", "adapter", "change"] and row.startswith("choice acc")


def test_what_is_no_task_is_refused(tiny, cli, tmp_path):
    assert "no file" in cli("eval", tiny, "--tasks", tmp_path / "a.yaml", fails=True)
    assert "no effect" in cli("eval", tiny, "--tasks", "a", "--exact-match", fails=True)
    assert "no effect" in cli("eval", tiny, "--limit", 3, fails=True)
