"""The examples' losses against the same formulas on transformers with PEFT, and their config files."""

import importlib
import json

import torch

import fnqlora as fq
from fnqlora.cli import parsing
from tests import helpers

EXAMPLES = helpers.ROOT / "examples"
SEQUENCES, MASKS = helpers.examples((13, 5, 20, 7))


def compare(loss_fn, expected_of, tiny, scratch):
    """One step of plain descent, a pair at a time, against the reference's gradient for all at once."""
    model, base = fq.load(tiny, device="cpu")
    lora, descent = helpers.trained_lora(model, base), fq.optim.scale_by_learning_rate(1.0)
    reference = helpers.in_peft(tiny, model, base, lora, scratch)
    (expected := expected_of(reference)).backward()

    batches = [fq.pack(SEQUENCES[i : i + 2], MASKS[i : i + 2], groups=[0, 0]) for i in (0, 2)]
    state = fq.init_state(lora, descent, fq.key(0))
    state, metrics = fq.train_step(model, descent, base, state, batches, loss_fn=loss_fn)
    assert helpers.relative(metrics["loss"], expected) < 1e-5
    gradients = {name: leaf.grad for name, leaf in helpers.peft_leaves(reference).items()}
    helpers.assert_close(fq.tree.map(torch.sub, lora, state.lora), gradients, 1e-3)


def test_orpo(tiny, tmp_path):
    def expected(reference):
        p = (helpers.stock_logprobs(reference, SEQUENCES, MASKS) / torch.tensor(list(map(sum, MASKS)))).exp()
        odds = p / (1 - p)
        return (-p[::2].log() - 0.1 * (odds[::2] / odds[1::2]).log().sigmoid().log()).mean()

    compare(importlib.import_module("examples.orpo").orpo, expected, tiny, tmp_path)


def test_orpo_learns_a_preference(flags, cli, tmp_path):
    pairs = [{"prompt": f"Count to {n}.", "chosen": "1 " * n, "rejected": "No."} for n in range(1, 5)]
    own = "--data.path", helpers.write_jsonl(tmp_path / "pairs.jsonl", pairs), "--loss", f"{EXAMPLES}/orpo.py:orpo"
    cli("train", *flags, *own, "--max-steps", 10, "--out", tmp_path / "run")
    first, *_, last = helpers.metrics(tmp_path / "run")
    assert last["nll"] < first["nll"] and last["accuracy"] == 1


def test_the_llama_recipe_plans_for_two_gpus(cli):
    path = EXAMPLES / "llama2-7b-sharded.yaml"
    assert parsing.parse("train", ["--config", str(path)]).placement.shard == 2
    plan = json.loads(cli("plan", "--config", path, "--data.path", "--devices", 2, "--device", "cuda", "--json"))
    assert plan["trainable_parameters"] == 19_988_480 and "shard" in plan["placement"]
