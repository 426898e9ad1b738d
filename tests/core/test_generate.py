import collections

import pytest
import torch

import fnqlora as fq

PROMPTS = [[1, 5, 6, 7, 8], [1, 9]]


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
