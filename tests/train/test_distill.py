"""Distillation: its loss against the formula on transformers with PEFT, its teachers, and its runs."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fnqlora as fq
from fnqlora.core import divergence
from fnqlora.io.load import loader
from tests import families, helpers
from tests.helpers import assert_close

TOKENIZER = fq.testing.tiny_tokenizer()
DESCENT = fq.optim.scale_by_learning_rate(1.0)
SEQUENCES, MASKS = helpers.examples((13, 5, 20, 7))
ROWS = [{"prompt": f"Say {n}" + "!" * n, "completion": f"It is {n}." if n % 3 else None} for n in range(9)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return families.save("gemma2", tmp_path_factory.mktemp("teacher"), vocab_size=264)  # It is padded, and caps logits.


@pytest.fixture
def flags(tiny, teacher, tmp_path):
    run = ["--model", tiny, "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", ROWS), "--device", "cpu"]
    run += ["--loss", "distill", "--distill.teacher", teacher, "--distill.max-new-tokens", 5, "--batch-size", 3]
    return [*run, "--optim.lr", 1e-2, "--optim.schedule", "constant"]


@pytest.mark.parametrize("reverse", [True, False])
@pytest.mark.parametrize("targets", [("all-linear",), ("q_proj", "lm_head")])
def test_the_loss_and_its_gradient(reverse, targets, tiny, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr(divergence, "rows_at_once", lambda *_: (4, 3))
    model, base = fq.load(tiny, fq.LoraConfig(targets=targets), device="cpu")
    lora, its = helpers.trained_lora(model, base), fq.load(teacher, device="cpu")
    reference = helpers.in_peft(tiny, model, base, lora, tmp_path)
    predicting = torch.tensor([bool(flag) for mask in MASKS for flag in [*mask[1:], 0]])
    own, wanted = (
        helpers.stock_logits(each, SEQUENCES)[predicting, :259].log_softmax(1)
        for each in (reference, helpers.stock(teacher, its[1]))
    )
    pair = (wanted, own) if reverse else (own, wanted)
    (expected := torch.nn.functional.kl_div(*pair, reduction="batchmean", log_target=True)).backward()

    batches = [fq.pack(SEQUENCES[i : i + 2], MASKS[i : i + 2]) for i in (0, 2)]
    loss_fn = divergence.distill_loss(divergence.Weights(*its, None), reverse)
    state, metrics = fq.train_step(
        model, DESCENT, base, fq.init_state(lora, DESCENT, fq.key(0)), batches, loss_fn=loss_fn
    )
    assert helpers.relative(metrics["loss"], expected) < 1e-5
    assert metrics["agreement"] == pytest.approx((own.argmax(1) == wanted.argmax(1)).float().mean())
    assert_close(fq.tree.map(torch.sub, lora, state.lora), helpers.peft_gradients(reference), 1e-3)


def test_in_float16_the_gradient_is_near_that_of_float32(tiny, teacher):
    def gradient(dtype):
        model, base = fq.load(tiny, device="cpu", dtype=dtype)
        loss_fn = divergence.distill_loss(divergence.Weights(*fq.load(teacher, device="cpu", dtype=dtype), None), True)
        total = fq.value_and_grad(lambda lora: loss_fn(model, base, lora, fq.pack(SEQUENCES, MASKS), None)[0] * 1e-6)
        return helpers.joined(total(helpers.trained_lora(model, base))[1])

    assert helpers.relative(gradient("float16"), gradient("float32")) < 0.02


def test_no_tensor_has_every_targets_logits(tiny, teacher):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            shape = getattr(result, "shape", ())
            rows.extend(shape[:1] if len(shape) == 2 and shape[1] in (259, 264) else ())
            return result

    (model, base), rows = fq.load(tiny, device="cpu"), []
    loss_fn = divergence.distill_loss(divergence.Weights(*fq.load(teacher, device="cpu"), None), True)
    state = fq.init_state(helpers.trained_lora(model, base), DESCENT, fq.key(0))
    with Watching():
        fq.train_step(model, DESCENT, base, state, [fq.pack(helpers.examples([50] * 20)[0])], loss_fn=loss_fn)
    assert max(rows) == 256


def test_a_run_on_replies_and_prompts_learns_resumes_and_ignores_the_layout(flags, tiny, tmp_path, cli):
    flags += ["--data.eval-path", helpers.write_jsonl(tmp_path / "held.jsonl", ROWS[:2]), "--lora.dropout", 0.1]
    whole, resumed, sharded = (tmp_path / name for name in ("whole", "resumed", "sharded"))
    assert "2 with only a prompt" in cli("train", *flags, "--max-steps", 6, "--out", whole)
    cli("train", *flags, "--max-steps", 2, "--out", resumed)
    other = cli("train", "--resume", "--out", resumed, "--distill.teacher", tiny, fails=True)
    assert "the contents of --distill.teacher differ" in other
    cli("train", "--resume", "--out", resumed, "--max-steps", 6)
    layout = "--placement.shard", 2, "--micro-tokens", 30
    helpers.finish(helpers.start("train.py", *flags, *layout, "--max-steps", 6, "--out", sharded, ranks=2))

    before, *_, after = helpers.metrics(whole, "eval_loss")
    assert after["eval_loss"] < 0.9 * before["eval_loss"]
    assert fq.tree.equal(helpers.adapter_file(resumed), helpers.adapter_file(whole))
    assert_close(helpers.adapter_file(sharded), helpers.adapter_file(whole), 1e-3)
    assert len({(run / "samples.jsonl").read_text() for run in (whole, resumed, sharded)}) == 1
    assert json.loads(cli("eval", whole, "--json"))["examples"] == 1


@pytest.mark.parametrize(
    ("row", "config", "has_a_reply"),
    [
        ({"question": "a", "answer": "b"}, {}, True),
        ({"question": "a", "answer": " "}, {}, False),
        ({"question": "a", "answer": "b"}, {"ignore": "answer"}, False),
        ({"instruction": "a"}, {}, False),
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, {}, True),
        ({"messages": [{"role": "assistant", "content": "b"}, {"role": "user", "content": "a"}]}, {}, False),
        ({"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, {}, False),
        ({"text": "a b c"}, {}, True),
        ({"x": "a", "y": "b"}, {"prompt": "{x}", "completion": "{y}"}, True),
        ({"x": "a", "y": ""}, {"prompt": "{x}", "completion": "{y}"}, False),
        ({"x": "a"}, {"prompt": "{x}"}, False),
    ],
)
def test_a_row_is_an_example_if_it_has_a_reply_and_else_a_prompt(row, config, has_a_reply):
    either, expected = (
        fq.data.load([row], TOKENIZER, fq.data.DataConfig(**config), prompts=each) for each in (None, not has_a_reply)
    )
    assert either.fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("row", "config"),
    [
        ({"prompt": "a", "assistant": "b"}, {}),
        ({"prompt": "a", "reply": "b c"}, {}),
        ({"x": "a", "answer": 4}, {"prompt": "{x}"}),
    ],
)
def test_what_may_be_a_reply_is_not_passed_over(row, config):
    with pytest.raises(fq.UserError, match=rf"may be the reply.*completion='{{{list(row)[1]}}}'"):
        fq.data.load([row], TOKENIZER, fq.data.DataConfig(**config), prompts=None)


def test_every_row_can_be_sampled_for(flags, sums, tmp_path, cli):
    flags += ["--data.path", sums, "--distill.sample-all", "--max-steps", 1]
    assert "10 prompts" in cli("train", *flags, "--out", tmp_path / "a")
    assert helpers.metrics(tmp_path / "a")[0]["reply_length"] <= 5


def test_a_run_over_the_same_base_shares_its_weights_and_the_plan_counts_any_other(
    flags, tiny, sums, tmp_path, cli, monkeypatch
):
    cli("train", "--model", tiny, "--data.path", sums, "--lora.rank", 2, "--optim.lr", 1e-2, "--out", tmp_path / "a")
    own, shared = (json.loads(cli("plan", *flags, *x, "--json")) for x in ((), ("--distill.teacher", tmp_path / "a")))
    assert shared["memory_bytes"]["teacher"] == shared["memory_bytes"]["adapters"] / 4
    assert own["memory_bytes"]["teacher"] == fq.tree.nbytes(fq.load(flags[flags.index("--distill.teacher") + 1])[1])

    placed, place = [], loader.place
    monkeypatch.setattr(loader, "place", lambda *arguments: placed.append(1) or place(*arguments))
    same = "--distill.teacher", tmp_path / "a", "--max-steps", 1
    cli("train", *flags, *same, "--out", tmp_path / "b")
    cli("train", *flags, *same, "--lora.init-from", tmp_path / "a", "--out", tmp_path / "c")
    assert (
        len(placed) == 2
        and helpers.metrics(tmp_path / "b")[0]["loss"] > 1e-4 > helpers.metrics(tmp_path / "c")[0]["loss"]
    )


def test_from_python_the_teacher_may_be_in_memory(tmp_path):
    model, base = fq.testing.tiny_model()
    rows, lora = fq.data.load(ROWS[1:3], TOKENIZER), helpers.trained_lora(model, base)
    fq.fit(model, base, rows, tmp_path, loss_fn=fq.distill((model, base, lora), kl="forward"), max_steps=8)
    assert helpers.metrics(tmp_path)[-1]["loss"] < helpers.metrics(tmp_path)[0]["loss"]
    with pytest.raises(fq.UserError, match=r"the contents of `distill\.teacher` differ"):
        fq.fit(model, base, rows, tmp_path, loss_fn=fq.distill((model, base), kl="forward"), max_steps=9, resume=True)


def test_another_vocabulary_is_refused_before_any_weight_is_needed(flags, tmp_path, cli):
    other = families.save("llama2", tmp_path / "other", vocab_size=259)
    (other / "model.safetensors").unlink()
    text = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(
        text.replace('"a":', '"?a":').replace('"b":', '"a":').replace('"?a":', '"b":')
    )
    output = cli("train", *flags, "--distill.teacher", other, "--out", tmp_path / "run", fails=True)
    assert "another vocabulary" in output and "is 'a', and the teacher's is 'b'" in output
    for size, tokens, message in (300, 300, "token 259 is missing"), (96, 259, "the teacher's is missing"):
        families.config_of("llama2", vocab_size=size).save_pretrained(other)
        fq.testing.tiny_tokenizer(tokens).save_pretrained(other)
        assert message in cli("train", *flags, "--distill.teacher", other, "--out", tmp_path / "run", fails=True)
    output = cli("train", *flags, "--distill.teacher", "llama2-7b", "--out", tmp_path / "run", fails=True)
    assert "another vocabulary: 32,000 entries" in output
    assert "needs a teacher" in cli("train", *flags[:6], "--loss", "distill", "--out", tmp_path / "run", fails=True)


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_comes_closer_to_its_larger_sibling(sums, cli, tmp_path):
    flags = "--loss", "distill", "--distill.teacher", "HuggingFaceTB/SmolLM2-360M-Instruct", "--data.path", sums
    cli("train", *flags, "--data.eval-fraction", 0.2, "--batch-size", 2, "--optim.lr", 1e-3, "--out", tmp_path)
    before, *_, after = helpers.metrics(tmp_path, "eval_loss")
    assert after["eval_loss"] < 0.9 * before["eval_loss"]
