"""A classifier: labels, confidences, figures by class and the report."""

import csv
import json

import pytest
import torch
from scipy import stats
from sklearn import metrics

import fnqlora as fq
from fnqlora.cli import main
from fnqlora.evaluate import answers
from fnqlora.evaluate.labels import Labels
from fnqlora.evaluate.policy import Policy
from tests import families, helpers
from tests.data.tiny import STYLES, make_tokenizer

LABELS = ["card", "card lost", "<b>fee</b>"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    """It has half learned its labels, so that it makes mistakes."""
    folder = tmp_path_factory.mktemp("classifier")
    rows = "".join(f"<i>{n} {'abc'[n % 3] * 3},{LABELS[(n + (n % 7 == 0)) % 3]}\n" for n in range(90))
    (folder / "rows.csv").write_text(f"text,category\n{rows}")
    flags = ["--data.path", folder / "rows.csv", "--data.prompt", "{text}", "--data.completion", "{category}"]
    flags += ["--data.eval-fraction", 0.3, "--lora.targets", "all-linear", "lm_head", "--optim.lr", 0.01]
    main(
        [
            "train",
            *map(str, [*flags, "--model", tiny, "--max-steps", 40, "--metric", "exact-match", "--out", folder / "run"]),
        ]
    )
    return folder / "run"


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("style", ["chatml", "llama2", "llama3", "mistral", "gemma", "qwen3", None])
def test_a_label_is_scored_on_the_tokens_that_training_has(style, tmp_path):
    tokenizer = make_tokenizer(STYLES.get(style))
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model, base = fq.load(families.save("llama2", tmp_path, **ids), device="cpu")
    labels = ["b", "B", "c", "b c"]
    dataset = fq.data.load([{"question": "Which?", "answer": label} for label in labels], tokenizer)
    examples = [item[0] for item in dataset]
    expected = fq.example_logprobs(model, base, None, fq.pack(*zip(*examples, strict=True))).softmax(0)
    found = []
    choices = Labels(labels, answers.ReplyFormat.of_data(model, dataset))
    choices.choose(Policy(model, base, None), [(answers.split(examples[0])[0], ())], found.append)
    assert (found[0].text, found[0].confidence) == (
        labels[expected.argmax()],
        pytest.approx(float(expected.max()), abs=1e-4),
    )


def test_generate_and_eval_agree_with_peft_and_with_scikit_learn(run, tiny, cli, tmp_path):
    found = json.loads(cli("eval", run, "--choices", "auto", "--json", "--predictions", tmp_path / "a.csv"))
    rows, by_class = read(tmp_path / "a.csv"), found["classification"]
    expected, given = ([row[name] for row in rows] for name in ("reference", "prediction"))
    right = sum(row["correct"] == "true" for row in rows)
    assert set(given) <= set(LABELS) and 0 < right < len(rows) == by_class["rows"]
    assert by_class["accuracy"] == found["adapter"]["exact_match"] == pytest.approx(right / len(rows))
    assert by_class["interval"] == list(stats.binomtest(right, len(rows)).proportion_ci(method="wilson"))
    reference = metrics.classification_report(expected, given, output_dict=True, zero_division=0)
    assert [list(row.values())[1:] for row in by_class["classes"]] == [
        list(reference[x].values()) for x in sorted(LABELS)
    ]
    assert by_class["matrix"]["rows"] == metrics.confusion_matrix(expected, given).tolist()
    for point in by_class["coverage"]:
        kept = [row["correct"] == "true" for row in rows if float(row["confidence"]) >= point["confidence"] - 6e-7]
        assert (point["coverage"], point["accuracy"]) == pytest.approx((len(kept) / len(rows), sum(kept) / len(kept)))
    surest = max((row for row in rows if row["correct"] == "false"), key=lambda row: float(row["confidence"]))
    assert by_class["worst"][0]["prompt"] == surest["text"]

    cli(
        "generate", run / "adapter", "--data.path", tmp_path / "a.csv", "--choices", *LABELS, "--to", tmp_path / "b.csv"
    )
    again = read(tmp_path / "b.csv")
    assert [row["prediction"] for row in again] == given
    model, base = fq.load(tiny, device="cpu")
    model, lora = fq.load_adapter(run, model)
    dataset = fq.data.load([{"question": rows[0]["text"], "answer": x} for x in LABELS], fq.load_tokenizer(tiny))
    sequences, masks = ([getattr(item[0], name).tolist() for item in dataset] for name in ("input_ids", "mask"))
    with torch.no_grad():
        best = (
            helpers.stock_logprobs(helpers.in_peft(tiny, model, base, lora, tmp_path), sequences, masks)
            .softmax(0)
            .max()
        )
    assert [float(each[0]["confidence"]) for each in (rows, again)] == pytest.approx([float(best)] * 2, abs=1e-4)
    assert (
        cli("generate", run, "--prompt", rows[0]["text"], "--choices", "auto") == f"{given[0]}\nconfidence {best:.3f}\n"
    )


@pytest.mark.parametrize("step", ["best", 0])
def test_invalid_outputs_are_those_of_free_generation(step, run, cli, tmp_path):
    which = [run, "--step", step] if step else [json.loads((run / "config.json").read_text())["settings"]["model"]]
    data = (
        "--data.path",
        run.parent / "rows.csv",
        "--data.prompt",
        "{text}",
        "--data.completion",
        "{category}",
        "--json",
    )
    free = json.loads(cli("eval", *which, *data, "--predictions", tmp_path / "a.csv"))["classification"]
    held = json.loads(cli("eval", *which, *data, "--choices", *LABELS))["classification"]
    invalid = sum(row["prediction"] not in LABELS for row in read(tmp_path / "a.csv"))
    assert free["invalid"] == held["invalid"] == invalid and (step or invalid == 90)
    assert free["accuracy"] == held["free_accuracy"] and not free["coverage"]


def test_the_report_and_eval_show_the_same_classifier_and_text_stays_text(run, cli):
    page, output = (run / "report.html").read_text(), cli("eval", run, "--choices", "auto")
    accuracy = output.partition("Accuracy ")[2].partition(",")[0]
    assert f"accuracy of {accuracy}" in page and "&lt;b&gt;fee" in page and "&lt;i&gt;" in page
    assert "<b>" not in page and "<i>" not in page and str(run.parent) not in page.partition("<h2>Settings")[0]
    for part in "precision", "commonest confusions", "confusion matrix", "coverage", "invalid outputs", "95% interval":
        assert part in page.lower() and part in output.lower()
    best = max(row["eval_exact-match"] for row in helpers.metrics(run, "eval_loss"))
    assert json.loads(cli("eval", run, "--json"))["adapter"]["exact-match"] == pytest.approx(best)


def test_replies_that_do_not_repeat_stay_out_of_the_adapter_and_an_older_run_finds_them(flags, cli, tmp_path):
    cli("train", *flags, "--out", run := tmp_path / "run")
    assert not any(b"738!!" in file.read_bytes() for file in (run / "adapter").iterdir())
    ask = "--prompt", "a", "--choices", "auto"
    assert "List them" in cli("generate", (run / "adapter").rename(tmp_path / "alone"), *ask, fails=True)
    expected, record = cli("generate", run, *ask), json.loads((run / "config.json").read_text())
    assert len(record.pop("labels")) == 10
    (run / "config.json").write_text(json.dumps(record))
    assert cli("generate", run, *ask) == expected


def test_choices_that_cannot_work_are_refused(run, cli):
    for flags, message in {
        ("a,b",): "one label",
        ("a", " "): "empty label",
        ("a", "b</s>c"): "cannot be a reply",
        ("a", "a</s>"): "same tokens",
        ("auto", "--temperature", 1): "no effect",
    }.items():
        assert message in cli("generate", run, "--prompt", "x", "--choices", *flags, fails=True)


def test_a_label_column_of_another_name_is_not_taken_for_plain_text(run, cli, tmp_path):
    (tmp_path / "a.csv").write_text("text,intent\nhello,card\n")
    assert "'category' is missing" in cli("eval", run, "--data.path", tmp_path / "a.csv", fails=True)
