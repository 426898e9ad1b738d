"""The likeliest reply and its confidence equal those from scoring every reply with transformers."""

import numpy as np
import pytest
import torch

import fnqlora as fq
from fnqlora.core import choosing, continuations
from fnqlora.core.choosing import readers, search
from tests import families, helpers

END = 2
PROMPTS = [[1, 9, 8, 7, 6, 5, 4], [1, 9, 8, 7, 6, 30], [40], [1, 9, 8, 7, 6, 5, 4]]


def replies(count, seed=0):
    """Few tokens, so that they share beginnings, and some are the beginning of another but for their end."""
    random, found = np.random.RandomState(seed), {}
    while len(found) < count:
        found[(*map(int, random.randint(10, 15, random.randint(1, 5))), END)] = None
    return list(map(list, found))


def exhaustive(reference, prompt, options):
    masks = [[0] * len(prompt) + [1] * len(each) for each in options]
    with torch.no_grad():
        return helpers.stock_logprobs(reference, [prompt + each for each in options], masks).softmax(0)


def chosen(model, base, lora, prompts, options):
    found = []
    choosing.choose(model, base, lora, [(prompt, ()) for prompt in prompts], options, found.append)
    return found


@pytest.mark.parametrize("name", ["llama2", "gemma2", "phi3-long-rope", "qwen3.5", "mixtral", "bloom"])
def test_few_replies_are_exact(name, tmp_path):
    folder = families.save(name, tmp_path / "model")
    model, base = fq.load(folder, device="cpu")
    lora, options = helpers.trained_lora(model, base), replies(9)
    reference = helpers.in_peft(folder, model, base, lora, tmp_path)
    for prompt, found in zip(PROMPTS, chosen(model, base, lora, PROMPTS, options), strict=True):
        expected = exhaustive(reference, prompt, options)
        assert found.reply == expected.argmax() and found.confidence == pytest.approx(float(expected.max()), abs=1e-4)


@pytest.mark.parametrize("steps", [0, 8, 40])
def test_of_many_the_choice_is_exact_and_the_confidence_close_for_less_work(steps, monkeypatch):
    model, base = fq.testing.tiny_model(fq.LoraConfig(targets=("all-linear", "lm_head")))
    options, optimizer = replies(60), fq.optim.adamw(0.02)
    prompts = [[1, 50 + n, 60 + n % 3] for n in range(12)]
    taught = [prompt + options[n] for prompt, n in zip(prompts * 2, [*range(12), *range(0, 24, 2)], strict=True)]
    state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(0))
    for _ in range(steps):
        state, _ = fq.train_step(
            model, optimizer, base, state, [fq.pack(taught, [[0] * 3 + [1] * (len(x) - 3) for x in taught])]
        )
    computed, read = [], readers.Cached.read
    monkeypatch.setattr(readers.Cached, "read", lambda self, pieces: computed.extend(pieces) or read(self, pieces))

    found = chosen(model, base, state.lora, prompts, options)
    assert sum(len(piece.nodes) for piece in computed) < 0.7 * len(prompts) * (choosing.Tree(options).size - 60)
    monkeypatch.setattr(search, "_NODES", 0)
    assert [each.reply for each in chosen(model, base, state.lora, prompts, options)] == [each.reply for each in found]
    free = fq.generate(model, base, state.lora, prompts, max_new_tokens=6, stop=[END])
    for prompt, each, said in zip(prompts, found, free, strict=True):
        batch = fq.pack([prompt + x for x in options], [[0] * 3 + [1] * len(x) for x in options])
        expected = fq.example_logprobs(model, base, state.lora, batch).softmax(0)
        assert each.reply == expected.argmax() and abs(expected.max() - each.confidence) < 0.005
        assert each.greedy == (options.index(said) if said in options else None)
    assert steps < 40 or any(each.greedy is not None for each in found)


def test_a_small_cache_changes_nothing(monkeypatch):
    model, base = fq.testing.tiny_model()
    expected = chosen(model, base, None, PROMPTS, replies(20))
    monkeypatch.setattr(choosing, "cell_budget", lambda *_: 10)
    assert chosen(model, base, None, PROMPTS, replies(20)) == [pytest.approx(each, abs=1e-5) for each in expected]


@pytest.mark.parametrize("name", ["llama2", "bloom"])
def test_continuations_equal_transformers(name, tmp_path):
    folder = families.save(name, tmp_path)
    model, base = fq.load(folder, quantize="none", device="cpu")
    greedy = PROMPTS[0] + fq.generate(model, base, None, PROMPTS[:1], max_new_tokens=3, stop=[])[0]
    cases = [(greedy, 3), ([*greedy[:-1], 77], 3), (greedy, 1), (list(range(3, 259)) + greedy, 260), ([5, 6], 1)]
    masks = [[0] * (len(tokens) - count) + [1] * count for tokens, count in cases]
    expected = helpers.stock_logprobs(helpers.stock(folder), [tokens for tokens, _ in cases], masks).tolist()
    logprobs, is_greedy = zip(
        *continuations.score(model, base, None, [(np.array(x), n) for x, n in cases]), strict=True
    )
    assert logprobs == pytest.approx(expected, rel=1e-5) and is_greedy[:4] == (True, False, True, False)
