"""The load-balancing loss of a trained router, against transformers'."""

import dataclasses

import pytest
import torch

import fnqlora as fq
from tests import families, helpers
from tests.helpers import assert_close

DESCENT = fq.optim.scale_by_learning_rate(1.0)
SEQUENCES = [[5, 6, 7, 8, 9, *each] for each in helpers.examples((9, 4, 12, 2))[0]]
ROUTERS = {"mixtral": "gate", "qwen3-moe": "gate", "granite-moe": "router", "gpt-oss": "router", "qwen3.5-moe": "gate"}


def load(name, folder, targets=None, **options):
    families.save(name, folder, router_aux_loss_coef=0.5)
    return fq.load(folder, fq.LoraConfig(rank=2, targets=targets or ("o_proj", ROUTERS[name])), device="cpu", **options)


def step(model, base, batches, **options):
    lora = helpers.trained_lora(model, base)
    state, metrics = fq.train_step(model, DESCENT, base, fq.init_state(lora, DESCENT, fq.key(0)), batches, **options)
    return fq.tree.map(torch.sub, lora, state.lora), metrics


@pytest.mark.parametrize("name", ROUTERS)
def test_the_loss_and_its_gradient_are_transformers_on_any_division(name, tmp_path):
    model, base = load(name, tmp_path / "model")
    theirs = helpers.in_peft(tmp_path / "model", model, base, helpers.trained_lora(model, base), tmp_path)
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, SEQUENCES)), batch_first=True)
    output = theirs(ids, attention_mask=(ids > 0).long(), labels=ids.where(ids > 0, -100), output_router_logits=True)
    output.loss.backward()

    for each, batches in [
        (model, [fq.pack(SEQUENCES)]),
        (model, [fq.pack(SEQUENCES[:1], pad_to=20), fq.pack(SEQUENCES[1:], share_prefixes=True)]),
        (dataclasses.replace(model, remat=2), [fq.pack([sequence]) for sequence in SEQUENCES]),
    ]:
        grads, metrics = step(each, base, batches)
        assert metrics["load_balancing"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
        assert metrics["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
        assert_close(grads, helpers.peft_gradients(theirs), 1e-3)


def test_it_joins_any_loss_and_a_reference_pass_does_not_count(tmp_path):
    model, base = load("mixtral", tmp_path)
    pairs = [fq.pack(SEQUENCES[i : i + 2], groups=[0, 0]) for i in (0, 2)]
    reference = helpers.trained_lora(model, base, seed=1)
    _, of_dpo = step(model, base, pairs, loss_fn=fq.dpo_loss(reference=reference))
    assert of_dpo["load_balancing"] == pytest.approx(step(model, base, pairs)[1]["load_balancing"].item(), rel=1e-6)


def test_in_float16_it_is_scaled_with_the_rest(tmp_path):
    exact, rounded = (step(*load("mixtral", tmp_path, dtype=x), [fq.pack(SEQUENCES)]) for x in ("float32", "float16"))
    assert helpers.relative(helpers.joined(rounded[0]), helpers.joined(exact[0])) < 0.02


@pytest.mark.parametrize(("name", "targets"), [("mixtral", "all-linear"), ("qwen3.5-moe", "shared_expert_gate")])
def test_a_frozen_router_has_none(name, targets, tmp_path):
    assert "load_balancing" not in step(*load(name, tmp_path, (targets,)), [fq.pack(SEQUENCES)])[1]


def test_two_ranks_give_one_ranks_result(sums, tmp_path, cli):
    flags = ["--model", families.save("mixtral", tmp_path / "model", router_aux_loss_coef=0.5, vocab_size=259)]
    flags += ["--data.path", sums, "--batch-size", 3, "--lora.targets", "gate", "q_proj", "--device", "cpu"]
    cli("train", *flags, "--out", tmp_path / "one")  # The last step has one example.
    helpers.finish(helpers.start("train.py", *flags, "--placement.shard", 2, "--out", tmp_path / "two", ranks=2))
    for one, two in zip(helpers.metrics(tmp_path / "one"), helpers.metrics(tmp_path / "two"), strict=True):
        assert [two[x] for x in ("loss", "load_balancing", "grad_norm")] == pytest.approx(
            [one[x] for x in ("loss", "load_balancing", "grad_norm")], rel=1e-5
        )
