"""A step leaves its state in buckets, and cuts the leaves out when they are read. Nobody should be able to tell."""

import copy
import io
import pickle

import pytest
import torch
from tensordict import TensorDict

import fnqlora as fq
from fnqlora.core import flat
from fnqlora.core.losses import cross_entropy
from tests import helpers

BATCH = fq.pack(*helpers.examples())
ADAM = fq.optim.adamw(1e-2)


@pytest.fixture(scope="module")
def loaded():
    return fq.testing.tiny_model(fq.LoraConfig(rank=2))


def step(loaded, state=None, batch=BATCH, **options):
    state = state or fq.init_state(helpers.trained_lora(*loaded), ADAM, fq.key(0))
    return fq.train_step(loaded[0], ADAM, loaded[1], state, [batch], **options)[0]


def saved_and_loaded(x):
    torch.save(x, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def test_steps_cut_no_leaves_and_give_the_bits_of_steps_that_do(loaded, monkeypatch):
    expected = step(loaded, fq.tree.copy(step(loaded, fq.tree.copy(step(loaded)))))
    first = step(loaded)
    with monkeypatch.context() as patched:
        patched.setattr(flat.Buckets, "join", None)
        patched.setattr(flat.Joined, "__call__", None)
        found = step(loaded, step(loaded, first))
    assert fq.tree.equal(found, expected)


@pytest.mark.parametrize(
    "read",
    [
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        saved_and_loaded,
        lambda x: x.clone(),
        lambda x: x.to("cpu"),
        lambda x: x.flatten_keys().unflatten_keys(),
        lambda x: x.lock_().unlock_(),
        lambda x: TensorDict(x.to_dict()),
        lambda x: TensorDict().update(x),
        lambda x: torch.utils._pytree.tree_map(torch.clone, x),
    ],
)
def test_any_way_of_reading_finds_the_leaves(read, loaded):
    assert fq.tree.equal(read(step(loaded).lora), fq.tree.copy(step(loaded).lora))


def test_a_change_to_a_leaf_or_to_the_tree_is_seen(loaded):
    def changed(state):
        attention = state.lora["model", "layers", "0", "self_attn"]
        attention["q_proj", "lora_B"].zero_()
        attention["v_proj", "lora_B"] = torch.ones_like(attention["v_proj", "lora_B"])
        return step(loaded, state)

    assert fq.tree.equal(changed(step(loaded)), changed(fq.tree.copy(step(loaded))))
    assert not fq.tree.equal(changed(step(loaded)), step(loaded, step(loaded)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loss_that_first_reads_its_adapter_without_gradients_still_has_them(mode, loaded):
    def with_a_penalty(peek):
        def loss_fn(model, base, lora, batch, key):
            if peek:
                with mode():
                    fq.tree.leaves(lora)
            total, weight, aux = cross_entropy(model, base, lora, batch, key)
            return total + sum(x.square().sum() for x in fq.tree.leaves(lora)), weight, aux

        return step(loaded, step(loaded), loss_fn=loss_fn)

    helpers.assert_close(with_a_penalty(peek=True).lora, with_a_penalty(peek=False).lora)


def test_leaves_that_are_first_read_under_a_transform_are_plain(loaded):
    state = step(loaded)
    torch.func.grad(lambda x: x * fq.tree.leaves(state.lora)[0].sum())(torch.tensor(1.0))
    assert all(x.numpy().size for x in fq.tree.leaves(state.lora))


def test_another_model_checks_the_adapter(loaded):
    wider = fq.with_lora(loaded[0], fq.LoraConfig(rank=3))
    with pytest.raises(fq.UserError, match="is expected"):
        fq.loss(wider, loaded[1], step(loaded).lora, BATCH)
    scaled = fq.with_lora(loaded[0], fq.LoraConfig(rank=2, alpha_pattern={"q_proj": 64}))
    found, expected = (fq.loss(scaled, loaded[1], f(step(loaded).lora), BATCH) for f in (lambda x: x, fq.tree.copy))
    assert found == expected


def test_a_skipped_step_shares_no_memory_with_the_state_before_it(loaded):
    before = step(loaded)
    skipped = step(loaded, before, fq.pack([[5, 6]], [[0, 0]]))
    step(loaded, skipped, donate=True)
    assert fq.tree.equal(before, step(loaded))
