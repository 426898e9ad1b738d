import dataclasses

import pytest
import torch
from torch.func import grad, jvp, vjp, vmap

import fnqlora as fq
from tests.helpers import assert_close, examples, gradients, trained_lora

SEQUENCES, MASKS = examples()
BATCH = fq.pack(SEQUENCES, MASKS)


@pytest.fixture(params=[{}, {"dora": True, "dropout": 0.2, "targets": ("all-linear", "lm_head", "embed_tokens")}])
def parts(request):
    model, base = fq.testing.tiny_model(fq.LoraConfig(rank=2, **request.param))
    return model, base, trained_lora(model, base)


def test_grad_and_vjp_equal_value_and_grad(parts):
    model, base, lora = parts
    key = fq.key(0)
    assert_close(grad(lambda p: fq.loss(model, base, p, BATCH, key))(lora), gradients(*parts, BATCH, key)[1])
    logits, pull_back = vjp(lambda p: fq.apply(model, base, p, BATCH), lora)
    expected = fq.value_and_grad(lambda p: fq.apply(model, base, p, BATCH).square().sum() / 2)(lora)[1]
    assert_close(pull_back(logits)[0], expected)


def test_per_example_gradients_equal_a_loop(parts):
    model, base, lora = parts
    key, each = fq.key(0), list(enumerate(zip(SEQUENCES, MASKS, strict=True)))
    stacked = fq.tree.stack(fq.pack([s], [m], ids=[i], pad_to=24) for i, (s, m) in each)
    ours = vmap(grad(lambda p, batch: fq.loss(model, base, p, batch, key)), in_dims=(None, 0))(lora, stacked)
    assert_close(ours, fq.tree.stack(gradients(*parts, fq.pack([s], [m], ids=[i]), key)[1] for i, (s, m) in each))


def test_a_stack_of_adapters_equals_a_loop(parts):
    model, base, _ = parts
    loras = [trained_lora(model, base, seed) for seed in range(3)]
    for f in lambda p: fq.apply(model, base, p, BATCH), grad(lambda p: fq.loss(model, base, p, BATCH)):
        assert_close(vmap(f)(fq.tree.stack(loras)), fq.tree.stack(map(f, loras)))


def test_what_torch_cannot_do_says_what_to_use():
    model, base = fq.testing.tiny_model()
    lora = trained_lora(model, base)

    def loss(p, model=model):
        return fq.loss(model, base, p, BATCH)

    with pytest.raises(fq.UserError, match=r"fq\.value_and_grad"):
        grad(loss)(lora, dataclasses.replace(model, remat=2))
    with pytest.raises(fq.UserError, match=r"torch\.func\.grad"):
        jvp(loss, (lora,), (lora,))
    with pytest.raises(fq.UserError, match="finite differences"):
        grad(lambda p: sum(g.square().sum() for g in fq.tree.leaves(grad(loss)(p))))(lora)
    with pytest.raises(fq.UserError, match="frozen"):
        fq.value_and_grad(lambda b: fq.loss(model, b, lora, BATCH))(fq.testing.tiny_model(quantize="none")[1])
    assert torch.isfinite(loss(lora))
