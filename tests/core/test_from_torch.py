"""A torch optimizer as a pure transformation equals that optimizer."""

import pytest
import torch

import fnqlora as fq
from tests import helpers

KINDS = [
    (torch.optim.Muon, {"lr": 0.02}),
    (torch.optim.AdamW, {"lr": 0.01, "amsgrad": True}),
    (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    (torch.optim.SGD, {}),
    (torch.optim.Adafactor, {}),
    (torch.optim.NAdam, {}),
    (torch.optim.Rprop, {}),
    (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}),
]


class Counting(torch.optim.Optimizer):
    """Like many outside torch, it counts in Python's numbers, and in its group."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "k": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["k"] += 1
        for x in group["params"]:
            self.state[x]["n"] = self.state[x].get("n", 0) + 2
            x.sub_(x.grad.mul_(group["k"] + self.state[x]["n"]), alpha=0.01)


@pytest.mark.parametrize(("kind", "settings"), [*KINDS, (Counting, {})], ids=lambda x: getattr(x, "__name__", ""))
def test_it_equals_torch_changes_nothing_and_goes_through_a_checkpoint(kind, settings, tmp_path):
    model, base = fq.testing.tiny_model()
    lora, batch = helpers.trained_lora(model, base), fq.pack(*helpers.examples())
    optimizer = fq.optim.from_torch(kind, **settings)
    theirs = fq.tree.copy(lora)
    reference = kind(fq.tree.leaves(theirs), **settings)
    state = first = fq.init_state(lora, optimizer, fq.key(0))
    for number in range(3):
        before, grads = fq.tree.copy(state), helpers.gradients(model, base, state.lora, batch)[1]
        old, (state, metrics) = state, fq.train_step(model, optimizer, base, state, [batch])
        assert fq.tree.equal(old, before) and metrics["lr"] == pytest.approx(reference.defaults["lr"])
        for x, grad in zip(fq.tree.leaves(theirs), fq.tree.leaves(grads), strict=True):
            x.grad = grad.clone()
        reference.step()
        helpers.assert_close(state.lora, theirs, 1e-3 if kind is torch.optim.Muon else 1e-6)  # which is in bfloat16
        if number == 1:
            fq.save_state(tmp_path, state)
            state = fq.restore_state(tmp_path, first)


def test_a_schedule_and_a_skipped_step():
    model, base = fq.testing.tiny_model()
    optimizer = fq.optim.chain(
        fq.optim.clip_by_global_norm(1), fq.optim.from_torch(torch.optim.Adam, lr=lambda n: 0.1 / (n + 1))
    )
    state, batch = fq.init_state(helpers.trained_lora(model, base), optimizer, fq.key(0)), fq.pack([[1, 2, 3]])

    def broken(*arguments):
        return fq.loss(*arguments) * torch.nan, 1, {}

    skipped, metrics = fq.train_step(model, optimizer, base, state, [batch], loss_fn=broken)
    assert metrics["skipped"] and fq.tree.equal(skipped[:2], state[:2])
    for rate in 0.1, 0.05:
        skipped, metrics = fq.train_step(model, optimizer, base, skipped, [batch])
        assert metrics["lr"] == pytest.approx(rate)


def test_a_run_resumes_bit_for_bit_and_only_with_the_same_settings(tiny, sums, tmp_path):
    inputs = *fq.load(tiny, device="cpu"), fq.data.load(sums, fq.load_tokenizer(tiny))

    def fit(out, steps, kind=torch.optim.Muon, lr=0.02):
        return fq.fit(*inputs, tmp_path / out, optimizer=fq.optim.from_torch(kind, lr=lr), max_steps=steps, resume=True)

    fit("a", 2)
    for other in {"lr": 0.01}, {"kind": torch.optim.SGD}:
        with pytest.raises(fq.UserError, match="optimizer"):
            fit("a", 4, **other)
    assert fq.tree.equal(fit("a", 4), fit("b", 4))


def test_what_cannot_work_is_refused():
    model, base = fq.testing.tiny_model(fq.LoraConfig(dora=True))
    lora = fq.init_lora(fq.key(0), model, base)
    with pytest.raises(fq.UserError, match=r"Muon cannot.*lora_magnitude"):
        fq.optim.from_torch(torch.optim.Muon).init(lora)
    with pytest.raises(fq.UserError, match="closure"):
        fq.optim.from_torch(torch.optim.LBFGS).init(lora)
    with pytest.raises(fq.UserError, match="Pass the class"):
        fq.optim.from_torch(torch.optim.SGD(fq.tree.leaves(lora)))
