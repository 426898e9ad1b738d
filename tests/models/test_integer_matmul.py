"""`matmul="int8"`: against an int8 base that holds the same values, and through the commands."""

import json

import pytest
import torch

import fnqlora as fq
from fnqlora.ops import formats, linear
from fnqlora.ops.formats import int8
from fnqlora.ops.portable import int8 as products
from tests import families, helpers, quantized
from tests.helpers import assert_close, gradients, joined, relative, trained_lora
from tests.ops.backends import BOTH

SEQUENCES, MASKS = helpers.examples()
BATCH = fq.pack(SEQUENCES, MASKS)
ONE_CODE = 3e-3  # what a value costs that lies so near the middle between two codes that rounding decides
NOISE = 0.05  # of rounding to 8 bits, in the gradient of a tiny random model


def in_integers(backend):
    return type(backend)(backend.kernels, in_integers=True)


@BOTH
@pytest.mark.parametrize("format", ["nf4", "bitsandbytes", "mxfp4", "none"])
@pytest.mark.parametrize(("rows", "columns"), [(192, 128), (200, 64), (70, 96)])
def test_a_product_is_that_of_an_int8_weight_with_the_same_values(backend, format, rows, columns, monkeypatch):
    monkeypatch.setattr(products, "ENCODED", 2 * 64 * columns)  # so that forward takes several runs
    generator = torch.Generator().manual_seed(0)
    w, x, a, b, grad = (
        torch.randn(shape, generator=generator)
        for shape in ((rows, columns), (33, columns), (4, columns), (rows, 4), (33, rows))
    )
    leaf, inputs = formats.FORMATS[format].encode(w, torch.float32), [t.requires_grad_() for t in (x, a, b)]

    def results(kernels, weight):
        y = linear.project(kernels, x, [linear.Layer(formats.frozen(weight), rows, a / 16, b)])
        return [y, *torch.autograd.grad(y, inputs, grad)]

    found = results(in_integers(backend), leaf)
    assert_close(found, results(backend, int8.encode(formats.dequantize(leaf))), ONE_CODE)
    assert ONE_CODE < relative(found[0], results(backend, leaf)[0]) < 0.03


@pytest.mark.parametrize("width", [64, 80])
@pytest.mark.parametrize("family", ["llama2", "gemma2", "gpt2", "qwen3-moe"])
def test_the_same_tree_gives_nearly_the_same_model(family, width, tmp_path):
    every = {"num_experts_per_tok": 12} if family in families.MIXTURES else {}  # or rounding may change the choice
    folder = families.save(family, tmp_path, hidden_size=width, intermediate_size=2 * width, **every)
    (model, base), floats = fq.load(folder, matmul="int8", device="cpu"), fq.load(folder, device="cpu")
    original, lora = fq.load(folder, quantize="none", device="cpu"), trained_lora(model, base)
    assert fq.tree.equal(base, floats[1]) and "multiplied in int8" in repr(model)
    for f in lambda *own: fq.apply(*own, lora, BATCH), lambda *own: joined(gradients(*own, lora, BATCH)[1]):
        assert 0 < relative(f(model, base), f(*floats)) < relative(f(*floats), f(*original)) / 3


def test_the_head_is_multiplied_in_integers_and_alike_for_logits_and_the_loss(tiny):
    model, base = fq.load(tiny, quantize="int8", matmul="int8", device="cpu")
    logits, float_head = fq.apply(model, base, None, BATCH), fq.load(tiny, quantize="int8", device="cpu")
    assert 1e-3 < relative(logits, fq.apply(*float_head, None, BATCH)) < 0.03
    expected = logits.log_softmax(1)[BATCH.target_rows, BATCH.target_tokens]
    assert_close(fq.token_logprobs(model, base, None, BATCH), expected)


@pytest.mark.parametrize("options", [{}, {"dora": True, "dropout": 0.2, "targets": ("all-linear", "lm_head")}], ids=str)
def test_ways_to_run_agree(options, tiny):
    config, key = fq.LoraConfig(rank=2, **options), fq.key(0)
    model, base = fq.load(tiny, config, matmul="int8", device="cpu")
    lora = trained_lora(model, base)
    expected = gradients(model, base, lora, BATCH, key)
    offloaded = fq.load(tiny, config, matmul="int8", device="cpu", remat=True, placement=fq.Placement(cpu_offload=True))
    assert fq.tree.equal(gradients(*offloaded, lora, BATCH, key), expected)
    assert_close(torch.func.grad(lambda p: fq.loss(model, base, p, BATCH, key))(lora), expected[1], NOISE)
    for other in {"skip_kernels": "all"}, {"dtype": "bfloat16"}, {"dtype": "float16"}:
        found = gradients(*fq.load(tiny, config, matmul="int8", device="cpu", **other), lora, BATCH, key)
        assert relative(joined(found[1]), joined(expected[1])) < 2 * NOISE


@pytest.mark.parametrize("kind", [None, "bitsandbytes"])
def test_a_run_remembers_it(kind, tiny, sums, flags, tmp_path, cli):
    folder, run = quantized.save(kind, tmp_path) if kind else tiny, tmp_path / "run"
    flags += ["--model", folder, "--matmul", "int8", "--optim.schedule", "constant"]
    cli("train", *flags, "--max-steps", 2, "--out", tmp_path / "whole")
    cli("train", *flags, "--max-steps", 1, "--out", run)
    assert "--matmul was int8" in cli("train", "--resume", "--out", run, "--matmul", "float", fails=True)
    cli("train", "--resume", "--out", run, "--max-steps", 2)
    assert fq.tree.equal(helpers.adapter_file(run), helpers.adapter_file(tmp_path / "whole"))

    cli("export", run, "--to", tmp_path / "bare")
    for trained in run, tmp_path / "bare":
        scores = [cli("eval", trained, "--data.path", sums, "--json", *own) for own in ([], ["--matmul", "int8"])]
        assert scores[0] == scores[1] != cli("eval", trained, "--data.path", sums, "--json", "--matmul", "float")
    cli("train", "--lora.init-from", run, "--data.path", sums, "--max-steps", 1, "--out", tmp_path / "next")
    assert json.loads((tmp_path / "next" / "config.json").read_text())["settings"]["matmul"] == "int8"

    assert "to 8 bits" in cli("export", run, "--format", "merged", "--to", tmp_path / "merged")
    model, base = fq.load(folder, matmul="int8", device="cpu")
    model, lora = fq.load_adapter(run, model)
    served = helpers.stock_logits(helpers.stock(tmp_path / "merged"), SEQUENCES)
    assert_close(served, fq.apply(model, base, lora, BATCH), NOISE)


def test_another_value_is_refused(tiny):
    with pytest.raises(fq.UserError, match=r"'int4'\. Pass float or int8"):
        fq.load(tiny, matmul="int4")
