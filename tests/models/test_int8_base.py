"""Whole models over an int8 base: beside the unquantised ones, and through the commands."""

import json

import pytest
import torch

import fnqlora as fq
from fnqlora import devices
from fnqlora.ops import formats
from fnqlora.ops.cpu import library
from tests import families, helpers, quantized
from tests.helpers import assert_close, gradients, joined, relative, trained_lora

SEQUENCES, MASKS = helpers.examples()
BATCH = fq.pack(SEQUENCES, MASKS)
NOISE = 0.05  # of rounding to 8 bits, in the gradient of a tiny random model


@pytest.mark.parametrize("width", [64, 80])
@pytest.mark.parametrize("family", ["llama2", "phi3", "gemma2", "qwen3.5", "gpt2", "qwen3-moe", "gpt-oss"])
def test_it_is_far_closer_to_the_unquantised_model_than_nf4(family, width, tmp_path):
    every = {"num_experts_per_tok": 12} if family in families.MIXTURES else {}  # or rounding may change the choice
    folder = families.save(family, tmp_path, hidden_size=width, intermediate_size=2 * width, **every)
    loaded = {quantize: fq.load(folder, quantize=quantize, device="cpu") for quantize in formats.CHOICES}
    lora = trained_lora(*loaded["none"])
    results = [lambda *own: fq.apply(*own, lora, BATCH), lambda *own: joined(gradients(*own, lora, BATCH)[1])]
    for f in results[: 1 if family == "qwen3.5" else 2]:  # Its gradient moves by 40% if the weights do by 0.1%.
        errors = {name: relative(f(*own), f(*loaded["none"])) for name, own in loaded.items()}
        assert 0 < errors["int8"] < errors["nf4"] / 3


@pytest.mark.parametrize("options", [{}, {"dora": True, "dropout": 0.2}], ids=str)
def test_ways_to_run_agree(options, tiny):
    config, key = fq.LoraConfig(rank=2, **options), fq.key(0)
    model, base = fq.load(tiny, config, quantize="int8", device="cpu")
    lora = trained_lora(model, base)
    expected = gradients(model, base, lora, BATCH, key)
    offloaded = fq.load(
        tiny, config, quantize="int8", device="cpu", remat=True, placement=fq.Placement(cpu_offload=True)
    )
    assert fq.tree.equal(gradients(*offloaded, lora, BATCH, key), expected)
    assert_close(torch.func.grad(lambda p: fq.loss(model, base, p, BATCH, key))(lora), expected[1], NOISE)
    stacked = torch.func.vmap(lambda p: fq.loss(model, base, p, BATCH, key))(fq.tree.stack([lora, lora]))
    assert_close(stacked, expected[0].expand(2), 1e-3)
    with torch.autocast("cpu"):
        assert_close(gradients(model, base, lora, BATCH, key), expected, 4 * NOISE)
    halves = fq.load(tiny, config, quantize="int8", device="cpu", dtype="float16")
    assert relative(joined(gradients(*halves, lora, BATCH, key)[1]), joined(expected[1])) < NOISE


def test_an_example_does_not_depend_on_its_neighbours():
    model, base = fq.testing.tiny_model(quantize="int8")
    lora, sequences = trained_lora(model, base), [SEQUENCES[0] + own for own in SEQUENCES]
    alone = torch.cat([fq.example_logprobs(model, base, lora, fq.pack([own])) for own in sequences])
    for shared in False, True:
        assert_close(fq.example_logprobs(model, base, lora, fq.pack(sequences, share_prefixes=shared)), alone)


@pytest.mark.parametrize("family", ["llama2", "mixtral"])
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"matmul": "int8"}], ids=str)
def test_generation_follows_the_logits_of_training(family, options, tmp_path):
    model, base = fq.load(families.save(family, tmp_path, hidden_size=64), device="cpu", **options)
    lora = trained_lora(model, base)
    for prompt, reply in zip(SEQUENCES, fq.generate(model, base, lora, SEQUENCES, max_new_tokens=6), strict=True):
        logits = fq.apply(model, base, lora, fq.pack([prompt + reply]))
        assert logits[len(prompt) - 1 : -1].argmax(1).tolist() == reply


@pytest.mark.parametrize("kind", [None, "bitsandbytes"])
def test_a_run_is_planned_resumed_scored_and_merged(kind, tiny, sums, flags, tmp_path, cli):
    folder, run = quantized.save(kind, tmp_path) if kind else tiny, tmp_path / "run"
    flags += ["--model", folder, "--quantize", "int8", "--optim.schedule", "constant"]
    cli("train", *flags, "--max-steps", 2, "--out", tmp_path / "whole")
    cli("train", *flags, "--max-steps", 1, "--out", run)
    assert "--quantize" in cli("train", "--resume", "--out", run, "--max-steps", 2, "--quantize", "nf4", fails=True)
    cli("train", "--resume", "--out", run, "--max-steps", 2)
    assert fq.tree.equal(helpers.adapter_file(run), helpers.adapter_file(tmp_path / "whole"))
    scores = [cli("eval", run, "--data.path", sums, "--json", *own) for own in ([], ["--quantize", "int8"])]
    assert scores[0] == scores[1] != cli("eval", run, "--data.path", sums, "--json", "--quantize", "nf4")

    model, base = fq.load(folder, quantize="int8", device="cpu")
    planned = json.loads(cli("plan", "--model", folder, "--quantize", "int8", "--json"))["memory_bytes"]["base"]
    assert model.formats == ["int8"] and planned == fq.tree.nbytes(base)
    model, lora = fq.load_adapter(run, model)
    decoded = fq.tree.map(lambda x: formats.dequantize(x) if formats.is_quantized(x) else x, base)
    original = fq.load(folder, quantize="none", device="cpu")[1]
    for name, weights in [("dequantized", decoded), *([] if kind else [("original", original)])]:
        assert "8 bits" in cli("export", run, "--format", "merged", "--base", name, "--to", tmp_path / name)
        served = helpers.stock_logits(helpers.stock(tmp_path / name), SEQUENCES)
        assert_close(served, fq.apply(model, weights, lora, BATCH))
        assert_close(served, fq.apply(model, base, lora, BATCH), NOISE)


def test_a_machine_without_integer_products_says_so(tiny, monkeypatch):
    expected = fq.apply(*fq.load(tiny, quantize="int8", device="cpu"), None, BATCH)
    monkeypatch.setattr(library, "has_vectors", lambda _: False)
    monkeypatch.setattr(devices, "cpu_has", lambda _: False)
    with pytest.warns(UserWarning, match="no gain in speed"):
        loaded = fq.load(tiny, quantize="int8", device="cpu")
    assert_close(fq.apply(*loaded, None, BATCH), expected, NOISE)
