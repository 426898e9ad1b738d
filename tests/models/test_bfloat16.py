"""bfloat16 on a CPU: when it is the default, how close it stays, and that a run keeps its dtype."""

import json
import math
import shutil

import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora import devices
from fnqlora.core.generation.limits import SLOTS
from tests import families, helpers
from tests.helpers import assert_close, gradients, joined, relative, trained_lora
from tests.ops.backends import needs, using
from tests.ops.instruction_sets import built_for

SEQUENCES, MASKS = helpers.examples()
BATCH = fq.pack(SEQUENCES, MASKS)


@pytest.fixture
def move_to(monkeypatch):
    """Makes the CPU one with these instructions, as far as the choice of a dtype goes."""
    return lambda *instructions: monkeypatch.setattr(devices, "cpu_has", lambda name: name in instructions)


@pytest.mark.parametrize(
    ("level", "instructions", "dtype"),
    [
        ("AVX2", {}, torch.float32),
        ("AVX512", {"avx512_vnni": True, "avx512_bf16": False}, torch.float32),
        ("AVX512", {"avx512_bf16": True}, torch.bfloat16),
        ("AVX512", {"amx_bf16": True}, torch.bfloat16),
        ("AVX2", {"amx_bf16": True, "avx512_bf16": True}, torch.float32),  # held down by ATEN_CPU_CAPABILITY
        ("SVE256", {"bf16": True}, torch.float32),
    ],
)
def test_the_default_follows_the_cpu_s_instructions(level, instructions, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: instructions)
    assert devices.fastest_dtype(devices.CPU) == dtype


@pytest.mark.parametrize("kind", ["AVX2", "AVX-512 with dots", "AMX"])
@pytest.mark.parametrize("family", ["llama2", "gemma3", "mixtral"])
def test_it_is_as_close_to_float32_as_torch_s_own_arithmetic(family, kind, tmp_path):
    every = {"num_local_experts": 3, "num_experts_per_tok": 3} if family == "mixtral" else {}  # so no choice flips
    folder = families.save(family, tmp_path, hidden_size=64, intermediate_size=128, head_dim=16, **every)
    exact = fq.load(folder, device="cpu", dtype="float32")
    lora = trained_lora(*exact)
    expected = gradients(*exact, lora, BATCH)
    model, base = fq.load(folder, device="cpu", dtype="bfloat16", skip_kernels="all")
    by_torch = gradients(model, base, lora, BATCH)
    with built_for(kind) as backend:
        found = gradients(using(model, backend), base, lora, BATCH)
    assert found[0] == pytest.approx(float(expected[0]), rel=5e-3)
    assert joined(found[1]).dtype == torch.float32
    assert relative(joined(found[1]), joined(expected[1])) < 1.5 * relative(joined(by_torch[1]), joined(expected[1]))


@needs("matmul")
def test_no_large_tensor_of_a_step_goes_through_float32(tiny):
    model, base = fq.load(tiny, device="cpu", dtype="bfloat16")
    with torch.profiler.profile(record_shapes=True) as profile:
        gradients(model, base, trained_lora(model, base), fq.pack([[5] * 101]))
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert casts and not [shape for shape in casts if 101 in shape and math.prod(shape) >= 101 * 64]
    assert not {"aten::addmm_", "aten::mm", "aten::silu", "aten::exp_"} & {event.name for event in profile.events()}


@needs("matmul")
@pytest.mark.parametrize("family", ["llama2", "mixtral"])
def test_an_example_and_a_reply_have_the_same_bits_with_any_neighbours(family, tmp_path, monkeypatch):
    folder = families.save(family, tmp_path, hidden_size=320, intermediate_size=256, head_dim=64)
    model, base = fq.load(folder, device="cpu", dtype="bfloat16")
    lora, prompts = trained_lora(model, base), helpers.examples([9] * (SLOTS + 3))[0]
    together = fq.token_logprobs(model, base, lora, fq.pack(prompts))
    assert torch.equal(fq.token_logprobs(model, base, lora, fq.pack(prompts[:1])), together[:8])

    seen = []
    monkeypatch.setattr(torch.Tensor, "argmax", lambda x, dim: seen.append(x[0]) or torch.argmax(x, dim))
    for each in prompts[:1], prompts:
        fq.generate(model, base, lora, each, max_new_tokens=4, stop=[])
    assert all(map(torch.equal, seen[:4], seen[4:8]))


@pytest.mark.parametrize("matmul", ["float", "int8"])
def test_an_adapted_head_takes_hidden_states_that_stay_in_float32(matmul, tmp_path):
    config = transformers.MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1, tie_word_embeddings=False)
    families.save_config(config, tmp_path)
    exact, halves = (
        fq.load(tmp_path, fq.LoraConfig(targets=("in_proj", "lm_head")), device="cpu", **options)
        for options in ({}, {"dtype": "bfloat16", "matmul": matmul})
    )
    lora = trained_lora(*exact)
    assert_close(fq.apply(*halves, lora, BATCH), fq.apply(*exact, lora, BATCH), 0.05)
    assert fq.generate(*halves, lora, SEQUENCES[:1], max_new_tokens=1) == [
        [int(fq.apply(*halves, lora, fq.pack(SEQUENCES[:1]))[-1].argmax())]
    ]


@pytest.mark.parametrize(("first", "later"), [(["avx512_bf16"], []), ([], ["avx512_bf16"])])
def test_a_run_resumes_in_its_own_dtype_on_another_cpu(first, later, move_to, flags, cli, tmp_path):
    dtype, run = "bfloat16" if first else "float32", tmp_path / "run"
    move_to(*first)
    assert f"{dtype} on cpu" in cli("train", *flags, "--checkpoint.every", 1, "--out", run)
    whole = helpers.adapter_file(run)
    for done in "adapter", "checkpoints/3":
        shutil.rmtree(run / done)

    move_to(*later)
    other = "float32" if first else "bfloat16"
    assert f"--dtype was {dtype}, now {other}" in cli("train", "--resume", "--out", run, "--dtype", other, fails=True)
    assert f"{dtype} on cpu" in cli("train", "--resume", "--out", run)
    assert fq.tree.equal(helpers.adapter_file(run), whole)


def test_fit_names_the_dtype_to_resume_in(move_to, tiny, sums, tmp_path):
    def fit(steps, **options):
        dataset = fq.data.load(sums, fq.load_tokenizer(tiny))
        return fq.fit(*fq.load(tiny, device="cpu", **options), dataset, tmp_path, max_steps=steps, resume=True)

    fit(1)
    move_to("avx512_bf16")
    with pytest.raises(fq.UserError, match=r"pass `dtype='float32'` to fq\.load"):
        fit(2)
    assert fit(2, dtype="float32").step == 2


def test_a_float32_run_is_scored_and_repeated_in_float32(move_to, flags, sums, cli, tmp_path):
    cli("train", *flags, "--out", (run := tmp_path / "run"))
    cli("export", run, "--to", tmp_path / "bare")

    def loss(folder, *own):
        output = cli("eval", folder, "--data.path", sums, "--json", "--no-base", *own)
        return json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["adapter"]["loss"]

    before = loss(run)
    move_to("avx512_bf16")
    assert loss(run) == before == pytest.approx(loss(tmp_path / "bare"), rel=1e-6)
    assert before != loss(run, "--dtype", "bfloat16") == pytest.approx(before, rel=5e-3)
    cli("train", "--config", run / "config.json", "--out", tmp_path / "again")
    assert_close(helpers.adapter_file(tmp_path / "again"), helpers.adapter_file(run), 0)
    assert "bfloat16 on cpu" in cli("train", *flags, "--max-steps", 1, "--out", tmp_path / "new")
