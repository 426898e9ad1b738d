import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fnqlora as fq
from fnqlora.ops.backend import PORTABLE
from fnqlora.ops.portable import delta_rule
from tests import families, helpers
from tests.helpers import assert_close, examples, gradients, trained_lora


@given(st.lists(st.integers(1, 140), min_size=1, max_size=4))
def test_the_scan_equals_the_recurrence_of_each_example_alone(lengths):
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)
    q, k, v = (torch.randn(tokens, 2, n, generator=generator) for n in (4, 4, 3))
    decay, beta = torch.rand(2, tokens, 2, generator=generator)
    inputs, ends = delta_rule.Inputs(q, k, v, -(decay**8), beta), [0, *torch.tensor(lengths).cumsum(0).tolist()]
    outputs, states = [], []
    for token in range(tokens):
        states += [torch.zeros(1, 2, 4, 3)] * (token in ends)
        out, states[-1] = delta_rule.step(delta_rule.Inputs(*(x[token, None] for x in inputs)), states[-1])
        outputs.append(out)
    assert_close(PORTABLE.delta_rule(inputs, ends), (torch.cat(outputs), torch.cat(states)), 1e-4)


@pytest.mark.parametrize(
    "name", [n for n in ("qwen3.5", "qwen3-next", "qwen4") if n in families.FAMILIES | families.OTHERS]
)
def test_a_packed_example_equals_the_same_one_alone(name, tmp_path):
    folder = families.save(name, tmp_path / "model")
    with pytest.warns(UserWarning, match="fla kernels"):
        model, base = fq.load(folder, fq.LoraConfig(rank=2), device="cpu")
    sequences, masks = examples((70, 1, 3, 150, 64))
    lora, batch = trained_lora(model, base), fq.pack(sequences, masks)
    alone = torch.cat([fq.apply(model, base, lora, fq.pack([sequence])) for sequence in sequences])
    assert_close(fq.apply(model, base, lora, batch), alone)

    theirs = helpers.in_peft(folder, model, base, lora, tmp_path)
    (loss := helpers.stock_loss(theirs, sequences, masks)).backward()
    assert_close(gradients(model, base, lora, batch), (loss, helpers.peft_gradients(theirs)), 2e-4)


def test_sequences_that_stop_early_leave_the_others_their_states(tmp_path):
    model, base = fq.load(families.save("qwen3.5", tmp_path), device="cpu")
    prompts = examples((9, 1, 70, 2))[0]
    free = fq.generate(model, base, None, prompts, max_new_tokens=8, stop=[])
    stop = [free[0][1], free[2][4]]
    alone = [fq.generate(model, base, None, [prompt], max_new_tokens=8, stop=stop)[0] for prompt in prompts]
    assert fq.generate(model, base, None, prompts, max_new_tokens=8, stop=stop) == alone
    assert len(set(map(len, alone))) > 1


def test_the_command_line_says_that_the_fast_kernels_are_not_used(flags, cli, tmp_path):
    folder = families.save("qwen3.5", tmp_path / "model")
    assert "fla kernels" in cli("train", *flags, "--model", folder, "--max-steps", 1, "--out", tmp_path / "run")


@pytest.mark.slow
def test_blocks_that_share_weights_are_refused(tmp_path):
    transformers.AutoConfig.for_model("zamba2").save_pretrained(tmp_path)
    with pytest.raises(fq.UserError, match="its blocks share weights"):
        fq.load(tmp_path, device="cpu", random_weights=True)
