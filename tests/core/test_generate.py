import collections

import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.core import generation
from fnqlora.core.generation import engines
from fnqlora.models import cache
from fnqlora.ops.portable.choice import Choice
from tests import families, helpers
from tests.ops.backends import BOTH

PROMPTS = [[1, 5, 6, 7, 8], [1, 9]]
WIDE_HEADS = {"gpt-oss": {"head_dim": 16}, "phi3-long-rope": {"num_attention_heads": 8}}
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}


def test_generation_stops_at_a_stop_token():
    model, base = fq.testing.tiny_model()
    free = fq.generate(model, base, None, PROMPTS, max_new_tokens=6, stop=[])
    stop = free[0][1]
    cut = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in free]
    assert fq.generate(model, base, None, PROMPTS, max_new_tokens=6, stop=[stop]) == cut != free


def test_sampling_follows_the_key_and_the_nucleus():
    model, base = fq.testing.tiny_model()
    draws = [fq.generate(model, base, None, PROMPTS, max_new_tokens=6, key=fq.key(seed)) for seed in (0, 0, 1)]
    assert draws[0] == draws[1] != draws[2]

    probabilities, tokens = (fq.apply(model, base, None, fq.pack(PROMPTS[:1]))[-1] / 0.2).softmax(0).topk(2)
    options = {"max_new_tokens": 1, "key": fq.key(0), "temperature": 0.2, "top_p": float(probabilities.sum()) - 1e-3}
    counts = collections.Counter(t for (t,) in fq.generate(model, base, None, PROMPTS[:1] * 400, **options))
    shares = torch.tensor([counts[int(t)] / 400 for t in tokens])
    assert counts.keys() == set(tokens.tolist()) and torch.allclose(
        shares, probabilities / probabilities.sum(), atol=0.07
    )
    with pytest.raises(fq.UserError, match="key"):
        fq.generate(model, base, None, PROMPTS, temperature=0.5)


def many_prompts():
    """More than there are seats, of uneven lengths. Some begin alike, and some are the same."""
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(3, 259, (1 + n % 9,), generator=generator).tolist() for n in range(14)]
    return [[*range(10, 22), *prompt] if n % 3 else prompt for n, prompt in enumerate(prompts)] + [prompts[8]] * 2


@pytest.mark.parametrize("family", ["llama2", "gemma4", "qwen3.5", "gpt-oss", "phi3-long-rope", "bloom"])
def test_prompts_that_take_turns_get_what_each_would_alone(family, tmp_path, monkeypatch):
    model, base = fq.load(families.save(family, tmp_path, hidden_size=64, **WIDE_HEADS.get(family, {})), device="cpu")
    lora, prompts = helpers.trained_lora(model, base), many_prompts()
    options = {"max_new_tokens": 7, "stop": range(0, 259, 5), "repetition_penalty": 1.3}
    sampling = generation.Sampling(fq.key(0), 1.3)
    alone = {}
    for i, prompt in enumerate(prompts):
        alone |= generation.complete(model, base, lora, [generation.Request(i, prompt, 7)], sampling, options["stop"])
    assert len({len(tokens) for tokens in alone.values()}) > 3
    monkeypatch.setattr(engines, "SLOTS", 4)
    assert fq.generate(model, base, lora, iter(prompts), key=fq.key(0), **options) == list(alone.values())


def test_the_cache_is_bounded_holds_a_shared_prompt_once_and_is_not_copied(monkeypatch):
    model, base = fq.testing.tiny_model()
    sizes, addresses, write = set(), set(), cache._write

    def watched(*args):
        keys, _ = result = write(*args)
        sizes.add(len(keys)), addresses.add(keys.data_ptr())
        return result

    monkeypatch.setattr(cache, "_write", watched)
    prompts = [[*range(3, 203), n % 250] for n in range(400)]
    fq.generate(model, base, None, prompts, max_new_tokens=9, stop=range(40), key=fq.key(0))
    assert max(sizes) <= 2 * (201 + engines.SLOTS * 10) and len(addresses) <= 2 * len(sizes) <= 6

    sizes.clear()
    generation.running.release(model)
    monkeypatch.setattr(engines, "cell_budget", lambda *_: 50)
    replies = fq.generate(model, base, None, [[n] * 10 for n in range(40)], max_new_tokens=9, stop=[])
    assert max(sizes) <= 50 and [len(reply) for reply in replies] == [9] * 40


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize(
    "config",
    [fq.LoraConfig(rank=3, rank_pattern={"k_proj": 16}), fq.LoraConfig(dora=True, targets=("q_proj", "lm_head"))],
    ids=["ranks", "dora"],
)
def test_greedy_tokens_equal_pefts_through_the_kernels(config, penalty, tmp_path):
    folder = families.save("qwen2", tmp_path, hidden_size=128, intermediate_size=1088, tie_word_embeddings=False)
    model, base = fq.load(folder, config, device="cpu")
    lora, options = helpers.trained_lora(model, base), {"max_new_tokens": 12, "repetition_penalty": penalty}
    theirs = helpers.in_peft(folder, model, base, lora, tmp_path)
    expected = [theirs.generate(torch.tensor([p]), do_sample=False, **options)[0, len(p) :].tolist() for p in PROMPTS]
    assert fq.generate(model, base, lora, PROMPTS, **options) == expected
    offloaded = fq.load(folder, config, device="cpu", placement=fq.Placement(cpu_offload=True))
    assert fq.generate(*offloaded, lora, PROMPTS, **options) == expected
    assert fq.generate(model, base, None, PROMPTS, **options) != expected  # Nothing of the adapter stays behind.


@BOTH
@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 7}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.8, "temperature": 2.0}],
)
def test_draws_have_the_distribution_of_transformers_warpers(backend, settings):
    logits, count = 2 * torch.randn(1, 130, generator=torch.Generator().manual_seed(0)), 40_000
    expected = logits
    for name, warper in WARPERS.items():
        expected = warper(settings[name])(None, expected) if name in settings else expected
    expected = count * expected.softmax(1)[0]
    words, steps = fq.split(fq.key(0), 200).repeat(200, 1).T.contiguous(), torch.arange(count) // 200
    values = {"temperature": 1, "top_k": 130, "top_p": 1} | settings
    temperature, top_k, top_p = (torch.full((count,), float(x)) for x in values.values())
    choice = Choice(None, steps, temperature, temperature, *words, steps, top_k, top_p)
    found = backend.choose(logits.expand(count, -1), choice).bincount(minlength=130)
    assert not found[expected == 0].any() and ((found - expected).abs() <= 4.5 * expected.sqrt() + 1).all()
