"""KTO: its marks, its loss against TRL's, and its runs."""

import json

import pytest
import torch

import fnqlora as fq
from fnqlora.data.steps import Division
from fnqlora.train.objectives import Policy
from tests import helpers
from tests.helpers import assert_close

TOKENIZER = fq.testing.tiny_tokenizer()
DESCENT = fq.optim.scale_by_learning_rate(1.0)
ROWS = [
    {"prompt": f"Say {n}" + "!" * n, "completion": "yes" if n % 4 else f"no{n}", "label": n % 4 > 0} for n in range(12)
]
PLAIN = {"prompt": "a", "completion": "b"}
ASKED, SAID = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def load(rows, **config):
    return fq.data.load(rows, TOKENIZER, fq.data.DataConfig(**config), marked=True)


@pytest.mark.parametrize(("labels", "bad_weight"), [((1, 0, 1, 1, 1), 1.0), ((0, 0, 1, 0, 0), 1.5), ((1,) * 5, 1.0)])
def test_the_loss_and_its_gradient_are_trls(labels, bad_weight, tiny, tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    model, base = fq.load(tiny, device="cpu")
    dataset = load([row | {"label": label} for row, label in zip(ROWS, labels, strict=False)])
    state, train = fq.init_state(helpers.trained_lora(model, base), DESCENT, fq.key(0)), fq.optim.adamw(3e-3)
    warm = fq.init_state(state.lora, train, fq.key(0))
    for _ in range(3):  # so that the reference point is above 0
        warm, _ = fq.train_step(model, train, base, warm, next(fq.data.batches(dataset, 5)))
    state = state._replace(lora=warm.lora)
    work = fq.kto(0.2, bad_weight).work(Policy(model, base, state.lora), dataset, range(5), Division(60, True))
    after, metrics = fq.train_step(model, DESCENT, base, state, work.batches, loss_fn=work.loss_fn)
    assert len(work.batches) > 1 and metrics["kl"] > 0.1

    theirs = helpers.in_peft(tiny, model, base, state.lora, tmp_path)
    parts = [(x.input_ids[~x.mask].tolist(), x.input_ids[x.mask].tolist()) for (x,) in dataset]
    rows = [
        {"prompt_ids": prompt, "completion_ids": reply, "KL_completion_ids": parts[i - 1][1], "label": bool(labels[i])}
        for i, (prompt, reply) in enumerate(parts)
    ]
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = trl.KTOConfig(str(tmp_path / "trl"), beta=0.2, undesirable_weight=bad_weight, **settings)
    trainer = trl.KTOTrainer(
        theirs, args=config, train_dataset=datasets.Dataset.from_list(ROWS), processing_class=TOKENIZER
    )
    for name, leaf in theirs.named_parameters():  # TRL has copied the adapter as its reference, and ours is the base.
        leaf.data *= ".ref." not in name
    (loss := trainer.compute_loss(theirs, trainer.data_collator(rows))).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert metrics["kl"] == pytest.approx(trainer._metrics["eval"]["kl"][0], rel=1e-4)
    assert_close(fq.tree.map(torch.sub, state.lora, after.lora), helpers.peft_gradients(theirs), 1e-3)


def test_a_run_starts_at_a_half_learns_resumes_and_ignores_the_layout(tiny, tmp_path, cli):
    flags = ["--model", tiny, "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", ROWS), "--device", "cpu"]
    flags += ["--loss", "kto", "--batch-size", 4, "--optim.lr", 3e-3, "--optim.schedule", "constant"]
    flags += ["--lora.dropout", 0.1, "--data.eval-path", helpers.write_jsonl(tmp_path / "held.jsonl", ROWS[:3])]
    whole, resumed, sharded = (tmp_path / name for name in ("whole", "resumed", "sharded"))
    assert "7 marked good and 2 bad" in cli("train", *flags, "--max-steps", 6, "--out", whole)  # Step 3 has one row.
    cli("train", *flags, "--max-steps", 2, "--out", resumed)
    assert "--kto.beta was 0.1, now 0.2" in cli("train", "--resume", "--out", resumed, "--kto.beta", 0.2, fails=True)
    cli("train", "--resume", "--out", resumed, "--max-steps", 6)
    layout = "--placement.shard", 2, "--micro-tokens", 30
    helpers.finish(helpers.start("train.py", *flags, *layout, "--max-steps", 6, "--out", sharded, ranks=2))

    rows, (before, *_, after) = helpers.metrics(whole), helpers.metrics(whole, "eval_loss")
    assert rows[0]["loss"] == before["eval_loss"] == 0.5 > after["eval_loss"] and rows[-1]["kl"] > 0
    assert fq.tree.equal(helpers.adapter_file(resumed), helpers.adapter_file(whole))
    for name in "loss", "kl":
        assert [x[name] for x in helpers.metrics(sharded)] == pytest.approx([x[name] for x in rows], abs=1e-4)

    scored = json.loads(cli("eval", whole, "--json", "--exact-match"))
    assert (scored["examples"], scored["dropped"]) == (2, {"marked as bad": 1})
    assert scored["adapter"]["loss"] < scored["base"]["loss"] and "no0" not in (whole / "report.html").read_text()
    unmarked = helpers.write_jsonl(tmp_path / "plain.jsonl", [PLAIN])
    assert json.loads(cli("eval", whole, "--json", "--data.path", unmarked))["examples"] == 1


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"label": True}, {"label": False}),
        ({"Label": "TRUE"}, {"Label": " false"}),
        ({"label": 1}, {"label": 0}),
        ({"rating": "+1"}, {"rating": -1}),
        ({"kto_tag": "yes"}, {"kto_tag": "no"}),
        ({"Thumbs": "Up"}, {"Thumbs": "down"}),
        ({"feedback": "👍"}, {"feedback": "👎🏽"}),
        ({"feedback": {"value": "thumbs_up"}}, {"feedback": {"value": "thumbs-down"}}),
        ({"feedback": {"vote": "👍"}}, {"feedback": {"vote": "👎"}}),
        ({"thumbs_down": False}, {"thumbs_down": True}),
        ({"thumbs_up": 1, "thumbs_down": 0}, {"thumbs_up": 0, "thumbs_down": 1}),
        ({"label": "good", "rating": 4}, {"label": "bad", "rating": 2}),
    ],
)
def test_marks_as_people_write_them(good, bad):
    expected = load([PLAIN | {"label": True}, PLAIN | {"label": False}])
    assert expected.extras["label"].tolist() == [1, 0]
    assert load([PLAIN | good, PLAIN | bad]).fingerprint == expected.fingerprint
    assert (
        load([{"messages": [ASKED, SAID | good]}, {"messages": [ASKED, SAID | bad]}]).fingerprint
        == expected.fingerprint
    )
    table = load([{"q": "a", "r": "b"} | mark for mark in (good, bad)], prompt="{q}", completion="{r}")
    assert table.fingerprint == expected.fingerprint


def test_a_mark_is_for_the_last_reply_and_a_row_without_one_is_dropped():
    rows = [
        {"messages": [ASKED, SAID, ASKED, SAID | {"content": "c"}], "label": label}
        for label in (None, "", "N/A", False)
    ]
    rows += [rows[0] | {"thumbs_up": up, "thumbs_down": down} for up, down in [(0, 0), (None, False), ("0", "")]]
    with pytest.warns(UserWarning, match="Dropped 6 rows: no mark"):
        ((example,),) = load(rows)
    assert TOKENIZER.decode(example.input_ids[example.mask]) == " c</s>"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([PLAIN], "Mark each reply in a column such as 'label'"),
        ([PLAIN | {"rating": 1}, PLAIN | {"rating": 4}], "row 2: field 'rating' is 4, which is neither good nor bad"),
        ([PLAIN | {"vote": value} for value in (1, -1, 0)], "row 3: .* both -1 and 0"),
        ([{"text": "a", "label": True}], "more than one way"),
    ],
)
def test_marks_that_are_refused_even_where_bad_rows_are_skipped(rows, message):
    with pytest.raises(fq.UserError, match=message):
        load(rows, skip_bad_rows=True)


def test_marks_that_are_refused():
    with pytest.raises(fq.UserError, match="'label' is True and 'thumbs_down' is True"):
        load([PLAIN | {"label": True, "thumbs_down": True}])
    with pytest.raises(fq.UserError, match="marks a turn before the last"):
        load([{"messages": [ASKED, SAID | {"thumbs_down": True}, ASKED, SAID], "label": True}])


def test_other_losses_point_here_and_never_learn_a_bad_reply(tiny, tmp_path, cli):
    labelled = helpers.write_jsonl(tmp_path / "a.jsonl", ROWS)
    assert "--loss kto" in cli("data", "--model", tiny, "--data.path", labelled, fails=True)
    thumbs = helpers.write_jsonl(tmp_path / "b.jsonl", [PLAIN | {"thumbs_down": value} for value in (False, True)])
    assert "--loss kto" in cli("data", "--model", tiny, "--data.path", thumbs)
    assert "Example 2 bad" in cli("data", "--model", tiny, "--data.path", thumbs, "--loss", "kto")
    with pytest.raises(fq.UserError, match=r"fq\.kto\(\)"):
        fq.fit(*fq.testing.tiny_model(), load(ROWS), tmp_path / "run")
    with pytest.raises(fq.UserError, match="marked=True"):
        fq.fit(*fq.testing.tiny_model(), fq.data.load([PLAIN], TOKENIZER), tmp_path / "run", loss_fn=fq.kto())
