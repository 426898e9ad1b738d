"""The CPU's equalities on a GPU, real or simulated. Nothing here downloads."""

import dataclasses
import json
import math
import re
import statistics

import numpy as np
import pytest
import safetensors.torch
import torch

import fnqlora as fq
from fnqlora.cli import check
from fnqlora.core import choosing, generation
from fnqlora.core.generation.running import Standing
from fnqlora.core.generation.sequence import Sequence
from fnqlora.models import fused
from fnqlora.ops import formats, recording
from fnqlora.ops.cpu import CpuBackend
from fnqlora.ops.formats import nf4
from fnqlora.ops.trials import Shape
from tests import families, helpers, quantized, simulator, test_manual
from tests.agent import caller
from tests.helpers import assert_close, examples, gradients, relative, trained_lora
from tests.vision import tiny as seeing

pytestmark = pytest.mark.cuda
workspace = test_manual.workspace
SEQUENCES, MASKS = examples((200, 5, 77, 2))
BATCH = fq.pack(SEQUENCES, MASKS)
ROUNDING = 8e-2
DROPOUT = fq.LoraConfig(dropout=0.1)
ADAMW = fq.optim.chain(
    fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(fq.optim.warmup_cosine_decay_schedule(1e-3, 2e-3, 2, 10))
)


def on_both(folder, config=DROPOUT, dtype="float32", **options):
    """The model, the base and one adapter: on the GPU in `dtype`, and on the CPU in float32."""
    on_cpu = fq.load(folder, config, device="cpu", **options)
    lora = trained_lora(*on_cpu)
    return (*fq.load(folder, config, device="cuda", dtype=dtype, **options), lora.to("cuda")), (*on_cpu, lora)


def save_for_16_bits(name, folder):
    """A model of the family whose gradients rounding does not swamp."""
    # Rounding may change a token's experts, so it takes them all.
    every = {"num_experts_per_tok": 12, "topk_group": 3, "top_k_experts": 4}
    families.save(name, folder, **{key: value for key, value in every.items() if key in families.FAMILIES[name][1]})
    if name.startswith("gemma4"):  # It does not scale its scores, and leaves that to these weights.
        weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
        weights |= {key: x * len(x) ** -0.5 for key, x in weights.items() if key.endswith("q_norm.weight")}
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def assert_rounds_like(found, reference, exact):
    """Each leaf is at most twice as far from `exact` as that of `reference` is, or as its typical leaf is."""
    found, reference, exact = map(fq.tree.named, (found, reference, exact))
    errors = {name: relative(reference[name], exact[name]) for name in exact}
    typical = statistics.median(errors.values())
    assert typical < 0.1 and max(errors.values()) < 0.45, "The reference is too rough to show a fault."
    for name in exact:
        assert relative(found[name], exact[name]) <= 2 * max(errors[name], typical), name


def assert_16_bit_gradients(folder, dtype):
    """The reference is torch on the CPU in the same dtype, with none of our kernels."""
    on_gpu, (model, base, lora) = on_both(folder, dtype=dtype)
    loss, grads = gradients(*on_gpu, BATCH, fq.key(0))
    exact_loss, exact = gradients(model, base, lora, BATCH, fq.key(0))
    by_torch = [name for name in CpuBackend.KERNELS if name != "fused-tiles"]
    _, reference = gradients(
        *fq.load(folder, DROPOUT, device="cpu", dtype=dtype, skip_kernels=by_torch), lora, BATCH, fq.key(0)
    )
    assert relative(loss, exact_loss) <= torch.finfo(getattr(torch, dtype)).eps
    assert_rounds_like(grads, reference, exact)


def one_step(model, base, lora, key, **options):
    return fq.train_step(model, ADAMW, base, fq.init_state(lora, ADAMW, key), [BATCH], **options)


@pytest.mark.parametrize("shape", [(4096, 4096), (576, 576), (6, 10), (3, 5)])
def test_the_codec_equals_the_cpus(shape):
    w = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    on_cpu = nf4.encode(w)
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        assert torch.equal(formats.dequantize(on_cpu.to("cuda"), dtype).cpu(), formats.dequantize(on_cpu, dtype))
    assert_close(formats.dequantize(nf4.encode(w.cuda())), formats.dequantize(on_cpu), 1e-3)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_float32_gradients_equal_the_cpus(name, tmp_path):
    on_gpu, on_cpu = on_both(families.save(name, tmp_path))
    assert_close(gradients(*on_gpu, BATCH, fq.key(0)), gradients(*on_cpu, BATCH, fq.key(0)), 1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", families.FAMILIES)
def test_16_bit_gradients_are_as_exact_as_the_cpus(name, dtype, tmp_path):
    assert_16_bit_gradients(save_for_16_bits(name, tmp_path), dtype)


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["llama2", "gemma2", "gpt-oss"])
def test_a_step_takes_the_kernels_that_suit_the_gpu(name, tmp_path):
    model, base = fq.load(families.save(name, tmp_path), DROPOUT)
    with simulator.recording() as activity:
        one_step(model, base, trained_lora(model, base), fq.key(0))

    sm = simulator.current().sm
    attention = "_flash_attention_forward" if sm >= 80 else "_efficient_attention_forward"
    expected = {"triton.attention.attend" if name == "gemma2" else attention}
    if name == "gpt-oss":
        expected |= {75: set(), 80: {"triton.grouped.product"}, 90: {"triton.grouped.product", "_grouped_mm"}}[sm]
    choices = {"_flash_attention_forward", "_efficient_attention_forward", "triton.attention.attend"}
    choices |= {"triton.grouped.product", "_grouped_mm"}
    assert activity.launches.keys() & choices == expected
    for kernel in "decode.nf4", "rowwise.norm", "rowwise.dropout":
        assert activity.launches[f"triton.{kernel}"], kernel


@pytest.mark.simulated
@pytest.mark.parametrize("quantize", ["nf4", "int8"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_step_has_no_float64(dtype, quantize, tiny):
    model, base = fq.load(tiny, DROPOUT, dtype=dtype, quantize=quantize)
    lora = trained_lora(model, base)
    with simulator.recording() as activity:
        one_step(model, base, lora, fq.key(0))
    assert activity.launches and not activity.float64


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"remat": True}, id="remat"),
        pytest.param({"remat": True, "offload": ("activations", "embedding")}, id="offload"),
        pytest.param({"placement": fq.Placement(cpu_offload=True)}, id="placement"),
        pytest.param(
            {"compile": True, "remat": 1},
            id="compile",
            marks=pytest.mark.skipif(simulator.is_active(), reason="the simulator compiles nothing"),
        ),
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


def test_per_example_gradients_equal_the_cpus(tiny):
    each = fq.tree.stack([fq.pack([tokens], pad_to=4) for tokens in ([1, 5, 9, 2], [1, 7, 2])])

    def per_example(model, base, lora):
        gradient = torch.func.grad(lambda p, batch: fq.loss(model, base, p, batch))
        return torch.func.vmap(gradient, in_dims=(None, 0))(lora, each)

    on_gpu, on_cpu = on_both(tiny)
    assert_close(per_example(*on_gpu), per_example(*on_cpu), 1e-3)


def test_the_manuals_weighted_loss_works_outside_a_step(tiny):
    page, namespace = (helpers.ROOT / "docs" / "python.md").read_text(), {"fq": fq}
    exec(re.search(r"^def weighted\(.*\n(    .*\n)+", page, re.MULTILINE)[0], namespace)
    batch = fq.pack(SEQUENCES, MASKS, extras={"score": [1, -1, 2, 0.5]})

    def total_and_gradients(model, base, lora):
        return fq.value_and_grad(lambda p: namespace["weighted"](model, base, p, batch, None)[0])(lora)

    on_gpu, on_cpu = on_both(tiny)
    assert_close(total_and_gradients(*on_gpu), total_and_gradients(*on_cpu), 1e-3)


@pytest.mark.parametrize("use", ["init_lora", "dropout", "train_step", "generate"])
def test_a_key_on_the_gpu_draws_what_one_on_the_host_does(use, tiny):
    model, base = fq.load(tiny, DROPOUT, dtype="float32")
    lora = trained_lora(model, base)
    draw = {
        "init_lora": lambda key: fq.init_lora(key, model, base),
        "dropout": lambda key: fq.token_logprobs(model, base, lora, BATCH, key),
        "train_step": lambda key: one_step(model, base, lora, key)[1]["loss"],
        "generate": lambda key: torch.tensor(fq.generate(model, base, lora, [[5, 6]], max_new_tokens=4, key=key)),
    }[use]
    assert_close(draw(fq.key(3).cuda()), draw(fq.key(3)), 1e-6)


@pytest.mark.parametrize("use", ["apply", "train_step", "generate"])
def test_a_base_left_on_the_host_is_refused_with_the_cure(use, tiny):
    (model, _, lora), (_, base, _) = on_both(tiny)
    call = {
        "apply": lambda: fq.apply(model, base, lora, BATCH),
        "train_step": lambda: one_step(model, base, lora, fq.key(0)),
        "generate": lambda: fq.generate(model, base, lora, [[5, 6]], max_new_tokens=1),
    }[use]
    with pytest.raises(fq.UserError, match=r"(?s)base.*cpu.*(\.to\(|fq\.shard|fq\.load)"):
        call()


@pytest.mark.parametrize("name", ["llama2", "mixtral"])
def test_a_step_does_not_wait_for_the_device(name, tmp_path):
    old = torch.cuda.get_device_capability() < (8, 0)
    if name == "mixtral" and old:
        pytest.skip("needs Ampere: older GPUs wait once for each projection of the experts")
    model, base = fq.load(
        families.save(name, tmp_path, hidden_size=64), DROPOUT, dtype="float32" if old else "bfloat16"
    )
    state, first = one_step(model, base, trained_lora(model, base), fq.key(0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        state, second = fq.train_step(dataclasses.replace(model, remat=1), ADAMW, base, state, [BATCH])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert second["loss"] < first["loss"]


@pytest.mark.simulated
def test_a_float16_step_waits_once_to_see_an_overflow(tiny):
    model, base = fq.load(tiny, DROPOUT, dtype="float16")
    state, _ = one_step(model, base, trained_lora(model, base), fq.key(0))
    with simulator.recording() as activity:
        fq.train_step(model, ADAMW, base, state, [BATCH, BATCH])
    assert activity.waits.total() == 1, activity.waits


def test_every_fast_path_passes_its_check(cli, monkeypatch):
    if simulator.is_active():  # Its timings would take hours, and say nothing.
        monkeypatch.setattr(check, "_ON_A_GPU", check.Workload(Shape(), [], 0))
    report = json.loads(cli("check", "--device", "cuda", "--json"))
    passed = {row["name"] for row in report["results"] if row["status"] == "ok"}
    assert report["ok"] and passed >= {"nf4, float16", "triton-attention, float32", "small gemma2, float16"}


def test_offloaded_weights_are_pinned(tiny):
    _, base = fq.load(tiny, placement=fq.Placement(cpu_offload=True))
    assert {host.is_pinned() for unit in base.units for host, _ in unit._pairs} == {True}


@pytest.mark.simulated
def test_where_pinning_fails_a_run_gives_the_same(flags, tmp_path, cli):
    offload = "--placement.cpu-offload", "--remat", "all", "--offload", "activations", "embedding"
    arguments = "train", *flags, *offload, "--device", "cuda", "--max-steps", 2
    cli(*arguments, "--out", tmp_path / "pinned")
    with simulator.using(pinning=False):
        cli(*arguments, "--out", tmp_path / "pageable")
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "pageable"), helpers.adapter_file(tmp_path / "pinned"))


def test_a_run_has_the_cpus_losses_and_replies(flags, tmp_path, cli):
    losses, replies = {}, {}
    for device in "cuda", "cpu":
        run, where = tmp_path / device, ("--device", device, "--dtype", "float32")
        cli("train", *flags, *where, "--max-steps", 3, "--out", run)
        cli("generate", run, *where, "--data.path", flags[3], "--max-new-tokens", 3, "--to", run / "replies.jsonl")
        losses[device] = [row["loss"] for row in helpers.metrics(run)]
        replies[device] = (run / "replies.jsonl").read_text().splitlines()
    assert len(losses["cpu"]) == 3 and losses["cuda"] == pytest.approx(losses["cpu"], rel=1e-3)
    assert len(replies["cpu"]) == 10 and replies["cuda"] == replies["cpu"]


@pytest.mark.parametrize("kind", ["kto", "distill", "tools", "router"])
def test_an_objective_has_the_cpus_losses(kind, tiny, tmp_path, cli):
    rows = [{"prompt": f"Say {n}", "completion": "yes" * n, "label": n % 2} for n in range(1, 4)]
    flags = ["--model", tiny, "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "--optim.lr", 1e-2]
    flags += ["--loss", "kto"] if kind == "kto" else ["--data.ignore", "label"]
    if kind == "distill":
        flags += ["--loss", "distill", "--distill.teacher", families.save("qwen2", tmp_path / "a", vocab_size=259)]
    if kind == "router":
        flags += ["--model", families.save("mixtral", tmp_path / "a", vocab_size=259, router_aux_loss_coef=0.5)]
        flags += ["--lora.targets", "gate", "q_proj", "--micro-tokens", 70]
    if kind == "tools":
        (file := tmp_path / "calling.py").write_text(caller.TOOLS)
        flags += ["--model", caller.save(tmp_path / "a"), "--loss", "grpo", "--grpo.tools", f"{file}:add"]
        flags += ["--grpo.reward", f"{file}:varied", "--grpo.samples", 3, "--grpo.max-turns", 1]
        flags += ["--grpo.max-new-tokens", 5, "--batch-size", 1]

    def figures(device):
        cli("train", *flags, "--device", device, "--dtype", "float32", "--max-steps", 2, "--out", tmp_path / device)
        return [row[name] for row in helpers.metrics(tmp_path / device) for name in ("loss", "grad_norm", "tokens")]

    assert figures("cuda") == pytest.approx(expected := figures("cpu"), rel=2e-3, abs=1e-6) and any(expected[1::3])


def test_a_deterministic_run_repeats(flags, tmp_path):
    for name in "ab":
        arguments = *flags, "--device", "cuda", "--deterministic", "--max-steps", 4, "--out", tmp_path / name
        helpers.finish(helpers.start("train.py", *arguments))
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "a"), helpers.adapter_file(tmp_path / "b"))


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
@pytest.mark.parametrize("name", ["llama2", "mixtral"])
def test_an_int8_base_equals_the_cpus(name, dtype, width, tmp_path):
    every = {"num_local_experts": 3, "num_experts_per_tok": 3} if name == "mixtral" else {}
    folder = families.save(name, tmp_path, hidden_size=width, intermediate_size=2 * width, **every)
    on_gpu, on_cpu = on_both(folder, fq.LoraConfig(), dtype, quantize="int8")
    query = "model.layers.0.self_attn.q_proj.weight"
    assert_close(*(formats.dequantize(fq.tree.named(base)[query]) for _, base, _ in (on_gpu, on_cpu)))
    assert_close(gradients(*on_gpu, BATCH), gradients(*on_cpu, BATCH), ROUNDING)

    # Rounding may break a near tie, so each token need only be nearly the CPU's best.
    for prompt, reply in zip(SEQUENCES, fq.generate(*on_gpu, SEQUENCES, max_new_tokens=3), strict=True):
        logits = fq.apply(*on_cpu, fq.pack([prompt + reply]))[len(prompt) - 1 : -1]
        assert reply and (logits.amax(1) - logits[range(len(reply)), reply]).max() < 0.1


@pytest.mark.parametrize(("name", "dtype", "width"), [("llama2", "float16", 72), ("mixtral", "float32", 64)])
def test_nf4_in_integers_equals_the_cpus(name, dtype, width, tmp_path):
    every = {"num_local_experts": 3, "num_experts_per_tok": 3} if name == "mixtral" else {}
    folder = families.save(name, tmp_path, hidden_size=width, intermediate_size=2 * width, **every)
    on_gpu, on_cpu = on_both(folder, fq.LoraConfig(), dtype, matmul="int8")
    assert_close(gradients(*on_gpu, BATCH), gradients(*on_cpu, BATCH), ROUNDING)


def test_a_base_is_calibrated_and_trained_on(flags, tiny, sums, tmp_path, cli):
    base, run = tmp_path / "nf4", tmp_path / "run"
    output = cli("quantize", "--model", tiny, "--data.path", sums, "--device", "cuda", "--to", base)
    assert "calibrated" in output and "did not help" not in output

    (tmp_path / "reward.py").write_text(
        "def length(completions, **_):\n    return list(map(len, map(ascii, completions)))"
    )
    grpo = "--loss", "grpo", "--grpo.reward", f"{tmp_path}/reward.py:length", "--grpo.max-new-tokens", 4
    cli("train", *flags, *grpo, "--grpo.beta", 0.1, "--model", base, "--device", "cuda", "--max-steps", 2, "--out", run)
    assert [0 < row["grad_norm"] < math.inf for row in helpers.metrics(run)] == [True, True]
    assert all(x.any() for x in helpers.adapter_file(run).values())


@pytest.mark.parametrize("name", families.FAMILIES)
def test_samples_equal_the_cpus(name, tmp_path):
    on_gpu, on_cpu = on_both(families.save(name, tmp_path, **{"hidden_size": 64} if "rope" not in name else {}))
    options = {"max_new_tokens": 8, "key": fq.key(0), "repetition_penalty": 1.2}
    assert fq.generate(*on_gpu, SEQUENCES, **options) == fq.generate(*on_cpu, SEQUENCES, **options)


@pytest.mark.simulated
@pytest.mark.filterwarnings("error:Recording a step")
@pytest.mark.parametrize("name", ["llama2", "qwen3-moe", "qwen3.5-moe", "mxfp4", "int8", "phi3-long-rope"])
def test_a_token_is_one_graph_with_a_wait_in_eight_and_new_adapters_need_no_capture(name, tmp_path):
    if name == "int8":
        folder, format = families.save("mixtral", tmp_path, hidden_size=64, intermediate_size=64), {"quantize": "int8"}
        if simulator.current().sm < 80:
            pytest.skip("needs Ampere: for grouped-int8")
    else:
        folder, format = (quantized if name == "mxfp4" else families).save(name, tmp_path), {}
    (model, base, lora), on_cpu = on_both(folder, fq.LoraConfig(), **format)
    prompts, options = (
        [[5, 6, 7], [9] * 4, [8]],
        {"key": fq.key(0), "repetition_penalty": 1.2, "top_p": 0.9, "stop": []},
    )
    fq.generate(model, base, fq.tree.map(torch.zeros_like, lora), prompts, max_new_tokens=17, **options)
    with simulator.recording() as first_token:
        fq.generate(model, base, lora, prompts, max_new_tokens=1, **options)
    with simulator.recording() as activity:
        replies = fq.generate(model, base, lora, prompts, max_new_tokens=17, **options)
    assert name == "int8" or replies == fq.generate(*on_cpu, prompts, max_new_tokens=17, **options)
    if name != "phi3-long-rope":  # which computes its prompts again on the way
        assert activity.launches - first_token.launches == {"graph": 16, "copy_to_device": 4, "copy_to_host": 2}
        assert (activity.waits - first_token.waits).total() == 2


def test_a_servers_constraints_and_log_probabilities_and_labels_equal_the_cpus(tiny):
    def results(model, base, lora):
        sampling, labels = generation.Sampling(repetition_penalty=1.3), []
        held = Sequence(0, np.array([5, 6]), 3, sampling, lambda new: np.arange(259) % 7 == len(new), None, 2)
        sequences = [held, Sequence(1, np.array([7]), 5)]
        standing = Standing(model, base, lora, [], 1.0)
        for sequence in sequences:
            standing.batch.add(sequence)
        while standing.run(lambda: standing.batch.advance(lambda *_: None)):
            pass
        choosing.choose(model, base, lora, [([5, 6], ())], [[7, 2], [7, 8, 2], [9, 2]], labels.append)
        return [each.new for each in sequences], [labels[0].confidence, *(each.value for each in held.logprobs)]

    found, expected = (results(*policy) for policy in on_both(tiny))
    assert found == (expected[0], pytest.approx(expected[1], abs=1e-4))


def test_sequences_that_stop_within_a_burst_leave_the_others_as_they_were(tiny):
    on_gpu, on_cpu = on_both(tiny)
    options = {"max_new_tokens": 12, "key": fq.key(0), "stop": range(0, 259, 7)}
    replies = fq.generate(*on_gpu, [[5, 6]] * 7, **options)
    assert replies == fq.generate(*on_cpu, [[5, 6]] * 7, **options) and len(set(map(len, replies))) > 3


@pytest.mark.parametrize("fault", ["a wait", "a copy", "a wait that the driver finds"])
def test_after_a_failed_capture_generation_goes_on_unrecorded(fault, tiny, monkeypatch, recwarn):
    (model, base, lora), on_cpu = on_both(tiny)
    expected, forward = fq.generate(*on_cpu, [[5, 6]], max_new_tokens=4), fused.Norm.forward
    one = (lambda x: torch.ones(1).cuda()) if fault == "a copy" else (lambda x: x.isfinite().all().item())
    monkeypatch.setattr(fused.Norm, "forward", lambda self, x: forward(self, x) * one(x))
    if by_the_driver := "driver" in fault:
        monkeypatch.setattr(recording, "refuse_waits", lambda *_: None)
    assert fq.generate(model, base, lora, [[5, 6]], max_new_tokens=4) == expected
    assert generation.path(model, base, lora).startswith("not recorded")
    assert sum("Recording a step" in str(warning.message) for warning in recwarn) == by_the_driver
    monkeypatch.undo()
    assert generation.path(*on_both(tiny)[0]) == "replayed in one call"


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3-vl"])
def test_images_give_the_cpus_gradients_replies_and_run(name, tmp_path):
    folder = seeing.save(name, tmp_path / "model")
    rows = [{"question": f"Is it {n}?", "answer": "yes", "image": seeing.picture(n // 2)} for n in range(3)]
    dataset = fq.data.load(rows, fq.load_tokenizer(folder))
    (batch,), images = next(fq.data.batches(dataset, 3, share_prefixes=True)), [dataset.images(0), dataset.images(2)]
    both = on_both(folder, fq.LoraConfig(vision=True))
    assert_close(*(gradients(*each, batch) for each in both), 1e-3)
    prompts = [dataset[item][0].input_ids for item in (0, 2)]
    on_gpu, on_cpu = (fq.generate(*each, prompts, images=images, max_new_tokens=3) for each in both)
    assert on_gpu == on_cpu
    for model, base, _ in both:
        fq.fit(fq.with_lora(model, fq.LoraConfig()), base, dataset, tmp_path / model.device.type, max_steps=1)
    on_gpu, on_cpu = (helpers.metrics(tmp_path / device)[0]["loss"] for device in ("cuda", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=1e-4)


@pytest.mark.parametrize("page", test_manual.PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, workspace, cli):
    """They name no device, and so take the GPU. Runs and replies are cut short."""

    def shortened(name, *flags):
        limits = {"train": ["--max-steps", 2], "sweep": ["--max-steps", 1], "chat": ["--max-new-tokens", 2]}
        limits["train"] += ["--data.eval-fraction", 0.02] * ("--metric" in flags)
        limits["generate"] = [] if "--choices" in flags else limits["chat"]
        return cli(name, *flags, *limits.get(name, ()))

    test_manual.test_examples_run(page, workspace, shortened)
