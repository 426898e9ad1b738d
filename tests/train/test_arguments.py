"""`fq.fit` holds its arguments to the command line's rules, and compares them all when it resumes."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import fnqlora as fq
from fnqlora.train import fingerprints
from tests import helpers

TOKENIZER = fq.testing.tiny_tokenizer()
SCALE, CONFIG = 1.0, {"cap": 5, "unread": 0, "calls": 0}


def rows(numbers):
    return [{"prompt": f"{n}?", "chosen": "yes", "rejected": "no"} for n in numbers]


def test_another_rate_beta_loss_or_base_is_refused(tmp_path):
    model, base = fq.testing.tiny_model()
    dataset = fq.data.load(rows(range(2)), TOKENIZER, preference=True)

    def fit(base=base, rate=1e-3, loss_fn=None):
        optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1), fq.optim.adamw(rate, eps=1e-8))
        return fq.fit(
            model, base, dataset, tmp_path, loss_fn=loss_fn or fq.dpo_loss(), optimizer=optimizer, resume=True
        )

    first, other = fit(), fq.tree.copy(base)
    assert fq.tree.equal(fit(base=other, loss_fn=fq.dpo_loss(beta=0.1)).lora, first.lora)
    other["model", "norm", "weight"][3] += 0.5
    before = helpers.contents(tmp_path)
    for change, message in [
        ({"rate": 2e-3}, r"`optimizer` was .*adamw\(learning_rate=0.001\).*now .*0.002"),
        ({"loss_fn": fq.dpo_loss(0.2)}, r"`loss_fn` was dpo_loss\(\), now dpo_loss\(beta=0.2\)"),
        ({"loss_fn": fq.dpo_loss(reference=first.lora)}, "reference=tensors"),
        ({"loss_fn": lambda *arguments: fq.dpo_loss()(*arguments)}, "`loss_fn`"),
        ({"base": other}, "the weights of `base` differ"),
    ]:
        with pytest.raises(fq.UserError, match=message):
            fit(**change)
    assert helpers.contents(tmp_path) == before

    still = {"loss_fn": fq.dpo_loss(), "optimizer": fq.optim.adamw(0.0)}  # The message's cure works.
    assert fq.tree.equal(fq.fit(model, base, dataset, tmp_path / "new", lora=str(tmp_path), **still).lora, first.lora)


class Settings:
    scale = np.float32(1)


def closure(factor, table=None):
    calls, seen = 0, []

    def loss_fn(x, power=2):
        nonlocal calls
        calls += 1
        seen.append(x)
        CONFIG["calls"] += 1
        return min(Settings.scale * SCALE * factor * x**power, CONFIG["cap"]), table

    return loss_fn


@dataclasses.dataclass
class Scaled:
    factor: float
    calls: int = 0

    def __call__(self, x):
        self.calls += 1
        return self.factor * x


def test_a_function_is_known_by_its_code_and_what_it_reads_but_not_by_its_own_state(monkeypatch):
    def of(function):
        return tuple(fingerprints.of_function("f", function).values())

    def each():
        made = [closure(1), closure(2), closure(1, torch.zeros(2)), closure(1, torch.ones(2)), closure(1, "key")]
        made += [functools.partial(closure(1), power=3), Scaled(1), Scaled(2), lambda x: x + 1, lambda x: x - 1]
        return [
            *made,
            fq.optim.warmup_cosine_decay_schedule(0, 1, 2, 9),
            fq.optim.warmup_linear_decay_schedule(0, 1, 2, 9),
        ]

    used = each()
    for function in used:
        function(1)
    assert list(map(of, used)) == list(map(of, each())) and len(set(map(of, used))) == len(used)
    assert "key" not in str(of(closure(1, "key")))

    before = of(closure(1))
    monkeypatch.setitem(CONFIG, "unread", 1)
    assert of(closure(1)) == before
    for place, name in (CONFIG, "cap"), (globals(), "SCALE"):
        monkeypatch.setitem(place, name, 7)
        assert before != (before := of(closure(1)))
    monkeypatch.setattr(Settings, "scale", np.float32(2))
    assert of(closure(1)) != before


def test_what_is_held_out_or_over_the_context_is_not_trained_on(tmp_path, capsys):
    model, base = fq.testing.tiny_model()

    def data(*answers):
        return fq.data.load([{"question": "A", "answer": answer} for answer in answers], TOKENIZER)

    found = fq.fit(model, base, data("a", "b", "x" * 3000, "c"), tmp_path / "a", held_out=data("b"))
    assert "Removed 1 example: also held out" in (said := capsys.readouterr().out) and "context of 2,048" in said
    assert fq.tree.equal(found.lora, fq.fit(model, base, data("a", "c"), tmp_path / "b").lora)
