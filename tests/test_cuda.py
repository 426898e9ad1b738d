"""The CPU's equalities on a GPU, within bfloat16's rounding. Nothing here downloads."""

import dataclasses

import pytest
import torch

import fnqlora as fq
from fnqlora.ops import formats
from fnqlora.ops.formats import nf4
from tests import families, helpers, quantized
from tests.helpers import assert_close, examples, gradients, trained_lora

pytestmark = pytest.mark.cuda
SEQUENCES, MASKS = examples((200, 5, 77, 2))
BATCH = fq.pack(SEQUENCES, MASKS)
ROUNDING = 8e-2


@pytest.mark.parametrize("shape", [(4096, 4096), (576, 576), (6, 10), (3, 5)])
def test_the_codec_equals_the_cpus(shape):
    w = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    on_cpu = nf4.encode(w)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        assert torch.equal(formats.dequantize(on_cpu.to("cuda"), dtype).cpu(), formats.dequantize(on_cpu, dtype))
    assert_close(formats.dequantize(nf4.encode(w.cuda())), formats.dequantize(on_cpu), 1e-3)


@pytest.mark.parametrize("name", families.FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 3e-2), ("bfloat16", 2 * ROUNDING)])
def test_gradients_equal_the_cpus(name, dtype, tolerance, tmp_path):
    # Rounding may change a token's experts, so in 16 bits it takes them all.
    every = {"num_experts_per_tok": 12, "topk_group": 3, "top_k_experts": 4} if dtype != "float32" else {}
    every = {setting: value for setting, value in every.items() if setting in families.FAMILIES[name][1]}
    folder, config = families.save(name, tmp_path, **every), fq.LoraConfig(dropout=0.1)
    on_cpu, on_gpu = fq.load(folder, config, device="cpu"), fq.load(folder, config, device="cuda", dtype=dtype)
    lora = trained_lora(*on_cpu)
    ours = gradients(*on_gpu, lora.to("cuda"), BATCH, fq.key(0))
    assert_close(ours, gradients(*on_cpu, lora, BATCH, fq.key(0)), tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"remat": True},
        {"remat": True, "offload": ("activations", "embedding")},
        {"compile": True, "remat": 1},
        {"placement": fq.Placement(cpu_offload=True)},
    ],
)
def test_ways_to_run_agree(tiny, options):
    config = fq.LoraConfig(dora=True, dropout=0.1)
    plain, other = fq.load(tiny, config), fq.load(tiny, config, **options)
    lora = trained_lora(*plain)
    assert_close(gradients(*other, lora, BATCH, fq.key(0)), gradients(*plain, lora, BATCH, fq.key(0)), ROUNDING)


def test_divisions_shared_prefixes_and_transforms_agree(tiny):
    model, base = fq.load(tiny)
    lora, sgd = trained_lora(model, base), fq.optim.scale_by_learning_rate(1.0)
    state, sequences = fq.init_state(lora, sgd, fq.key(0)), [SEQUENCES[2] + s for s in SEQUENCES]
    expected = gradients(model, base, lora, fq.pack(sequences))[1]
    for batches in [fq.pack([s]) for s in sequences], [fq.pack(sequences, share_prefixes=True)]:
        new, _ = fq.train_step(model, sgd, base, state, batches)
        assert_close(fq.tree.map(torch.sub, lora, new.lora), expected, ROUNDING)
    assert_close(torch.func.grad(lambda p: fq.loss(model, base, p, fq.pack(sequences)))(lora), expected, ROUNDING)


@pytest.mark.parametrize("name", ["llama2", "mixtral"])
def test_a_step_does_not_wait_for_the_device(name, tmp_path):
    if name == "mixtral" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("older GPUs wait once for each projection of the experts")
    model, base = fq.load(families.save(name, tmp_path, hidden_size=64), fq.LoraConfig(dropout=0.1))
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(1e-3))
    state = fq.init_state(trained_lora(model, base), optimizer, fq.key(0))
    state, first = fq.train_step(model, optimizer, base, state, [BATCH])
    torch.cuda.set_sync_debug_mode("error")
    try:
        state, second = fq.train_step(dataclasses.replace(model, remat=1), optimizer, base, state, [BATCH])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second["loss"] < first["loss"]


def test_every_fast_path_passes_its_check(cli):
    assert "All is well" in cli("check", "--device", "cuda")


def test_offloaded_weights_are_pinned(tiny):
    _, base = fq.load(tiny, placement=fq.Placement(cpu_offload=True))
    assert all(host.is_pinned() for unit in base.units for host, _ in unit._pairs)


def test_a_deterministic_run_repeats_and_generates(flags, tmp_path, cli):
    for name in "ab":
        arguments = *flags, "--device", "cuda", "--deterministic", "--max-steps", 4, "--out", tmp_path / name
        helpers.finish(helpers.start("train.py", *arguments))
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "a"), helpers.adapter_file(tmp_path / "b"))
    assert "Adapter" in cli("generate", tmp_path / "a", "--prompt", "Hi", "--compare", "--max-new-tokens", 8)


def test_sharding_over_the_gpus_that_there_are(tmp_path):
    """With one GPU, two ranks share it over gloo."""
    ranks = max(2, torch.cuda.device_count())
    assert "all equal" in helpers.finish(helpers.start("-m", "tests.sharding.ranks", tmp_path, "cuda", ranks=ranks))


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_quantised_checkpoint_equals_the_cpus(kind, tmp_path):
    folder = quantized.save(kind, tmp_path)
    on_cpu, on_gpu = fq.load(folder, device="cpu"), fq.load(folder, device="cuda", dtype="float32")
    assert_close(fq.apply(*on_gpu, None, BATCH), fq.apply(*on_cpu, None, BATCH), 1e-3)


@pytest.mark.parametrize("width", [128, 72])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("name", "every"), [("llama2", {}), ("mixtral", {"num_experts_per_tok": 12})])
def test_an_int8_base_equals_the_cpus(name, every, dtype, width, tmp_path):
    folder = families.save(name, tmp_path, hidden_size=width, intermediate_size=2 * width, **every)
    on_cpu = fq.load(folder, quantize="int8", device="cpu")
    on_gpu = fq.load(folder, quantize="int8", device="cuda", dtype=dtype)
    query = "model.layers.0.self_attn.q_proj.weight"
    assert_close(*(formats.dequantize(fq.tree.named(base)[query]) for _, base in (on_gpu, on_cpu)))
    lora = trained_lora(*on_cpu)
    assert_close(gradients(*on_gpu, lora.to("cuda"), BATCH), gradients(*on_cpu, lora, BATCH), ROUNDING)
    assert len(fq.generate(*on_gpu, lora.to("cuda"), SEQUENCES, max_new_tokens=3)) == len(SEQUENCES)


def test_a_base_is_calibrated_and_trained_on(flags, tiny, sums, tmp_path, cli):
    output = cli("quantize", "--model", tiny, "--data.path", sums, "--device", "cuda", "--to", tmp_path / "nf4")
    assert "calibrated" in output and "did not help" not in output
    grpo = "--loss", "grpo", "--grpo.reward", "valid-json", "--grpo.max-new-tokens", 4, "--grpo.beta", 0.1
    cli("train", *flags, *grpo, "--model", tmp_path / "nf4", "--device", "cuda", "--out", tmp_path / "run")


@pytest.mark.parametrize("name", families.FAMILIES)
def test_samples_equal_the_cpus(name, tmp_path):
    folder = families.save(name, tmp_path, **{"hidden_size": 64} if "rope" not in name else {})
    on_cpu, on_gpu = fq.load(folder, device="cpu"), fq.load(folder, device="cuda", dtype="float32")
    lora, options = trained_lora(*on_cpu), {"max_new_tokens": 8, "key": fq.key(0), "repetition_penalty": 1.2}
    assert fq.generate(*on_gpu, lora.to("cuda"), SEQUENCES, **options) == fq.generate(
        *on_cpu, lora, SEQUENCES, **options
    )
