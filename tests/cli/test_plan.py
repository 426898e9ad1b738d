import json
import random
import re
import shlex
import shutil
import types

import huggingface_hub
import pytest
import torch

import fnqlora as fq
from fnqlora.console import format_bytes
from fnqlora.models import cache
from fnqlora.planner import activations, gpus, machine
from fnqlora.train import notices
from tests import families, helpers

GIB = 2**30
PARAMETERS = {
    "smollm2-135m": 134_515_008,
    "llama2-7b": 6_738_415_616,
    "llama2-13b": 13_015_864_320,
    "llama3-8b": 8_030_261_248,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "mistral-7b": 7_241_732_096,
    "gemma-2b": 2_506_172_416,
    "phi3-mini": 3_821_079_552,
    "qwen2-0.5b": 494_032_768,
}


@pytest.fixture
def plan(cli, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", None)
    return lambda *flags: json.loads(cli("plan", "--json", "--device", "cuda", *flags))


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts_offline(name, plan):
    assert plan("--model", name)["parameters"] == PARAMETERS[name]


def test_sharding_divides_the_base_and_adds_traffic(plan):
    one, four = (plan("--model", "llama2-7b", "--devices", n, "--placement.shard", n) for n in (1, 4))
    assert one["trainable_parameters"] == 19_988_480
    assert four["memory_bytes"]["base"] == pytest.approx(one["memory_bytes"]["base"] / 4, rel=0.01)
    assert not any(one["traffic_bytes"].values()) and four["traffic_bytes"]["gradients_reduced"] == 4 * 19_988_480


def test_the_base_is_replicated_where_it_fits(plan):
    flags = "--devices", 8, "--memory-gb", 24, "--model"
    fitting, larger = plan(*flags, "llama2-13b"), plan(*flags, "llama3.1-70b")
    assert "data parallel over 8" in fitting["placement"] and not fitting["traffic_bytes"]["base_gathered"]
    assert "sharded over 8" in larger["placement"] and fitting["fits"] and larger["fits"]
    for asked in "--placement.shard 8", "--placement.replicate 1", "--placement.no-reshard-after-forward":
        assert "sharded over 8" in plan(*flags, "llama2-13b", *asked.split())["placement"]
    assert fq.Placement().resolve(8).shard == 8


@pytest.mark.parametrize(("name", "dtype"), [("llama2", "float16"), ("gemma3", "float32"), ("gpt2", "float32")])
def test_a_plan_is_for_the_named_gpus_free_memory_and_dtype(name, dtype, plan, tmp_path, monkeypatch):
    folder = families.save(name, tmp_path)
    assert plan("--model", folder)["dtype_before_ampere"] == dtype or torch.cuda.is_available()
    present = {0: ((9, 0), 70), 1: ((7, 5), 3)}
    for function, stub in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_capability": lambda device: present[device.index][0],
        "mem_get_info": lambda device: (present[device.index][1] * 2**30, 80 * 2**30),
        "get_device_properties": lambda device: types.SimpleNamespace(total_memory=80 * 2**30),
        "memory_reserved": lambda device: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, function, stub)
    new, old = (plan("--model", folder, "--data.max-length", 64, "--device", f"cuda:{n}") for n in present)
    assert (new["dtype"], new["memory_gb"], old["dtype"], old["memory_gb"]) == ("bfloat16", 70.6, dtype, 3.6)


def test_less_memory_means_more_remat(plan):
    roomy, tight = (plan("--model", "llama3.1-8b", "--memory-gb", gb) for gb in (80, 14))
    assert roomy["fits"] and tight["fits"] and 0 == roomy["remat"] < tight["remat"] < 32


def test_int8_takes_a_byte_for_each_weight_and_is_advised_before_nf4(plan):
    plans = {quantize: plan("--model", "llama2-7b", "--quantize", quantize) for quantize in ("int8", "none")}
    linears, rows = 32 * 4096 * (4 * 4096 + 3 * 11008), 32 * (5 * 4096 + 2 * 11008)
    assert plans["none"]["memory_bytes"]["base"] - plans["int8"]["memory_bytes"]["base"] == linears - 4 * rows
    assert "--quantize int8" in plan("--model", "llama2-7b", "--quantize", "none", "--memory-gb", 12)["advice"]


def test_a_long_shared_prefix_gets_larger_micro_batches(plan, tiny, tmp_path):
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 500 + [6 + i] * 100} for i in range(8)])
    flags = "--model", tiny, "--device", "cpu", "--data.path", rows, "--memory-gb", 4
    assert plan(*flags)["largest_micro_batch"] == 500 + 8 * 100
    assert plan(*flags, "--share-prefixes", "off")["largest_micro_batch"] == 600


@pytest.mark.parametrize("name", ["llama2", "gemma4", "qwen3.5", "phi3-long-rope", "bloom"])
def test_traced_activations_equal_those_really_saved(name, tmp_path):
    more = {} if name in ("gemma4", "qwen3.5") else {"num_hidden_layers": 5}
    model, base = fq.load(families.save(name, tmp_path, **more), fq.LoraConfig(dropout=0.1), device="cpu")
    lora = helpers.trained_lora(model, base)

    def saved(length):
        kept = {}
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(len(kept), x), lambda x: x):
            helpers.gradients(model, base, lora, fq.pack([[5] * length]), fq.key(0))
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in kept.values()}.values())

    traced = activations.trace(model)
    assert sum(traced.blocks) + traced.outside == pytest.approx((saved(128) - saved(64)) / 64, rel=0.2)


def test_qwen3_30b_a3b_fits_a_24_gib_gpu(plan):
    found = plan("--model", "qwen3-30b-a3b", "--data.max-length", 2048, "--memory-gb", 24)
    assert found["fits"] and found["trainable_parameters"] > 300e6 and found["largest_micro_batch"] == 2048
    assert found["memory_bytes"]["base"] == pytest.approx(0.5 * found["parameters"], rel=0.1)


def test_a_quantised_preset_is_planned_at_the_size_of_its_files(plan):
    """OpenAI gives 12.8 GiB for the checkpoint."""
    assert plan("--model", "gpt-oss-20b")["memory_bytes"]["base"] / 2**30 == pytest.approx(12.8, abs=0.05)


def reconfigured(folder, to, **settings):
    shutil.copytree(folder, to)
    (to / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return to


@pytest.fixture(scope="module")
def wide(tiny, tmp_path_factory):
    """A Llama of three large blocks, as far as its config goes."""
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 3, "vocab_size": 32000}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**17}
    return reconfigured(tiny, tmp_path_factory.mktemp("wide") / "model", **sizes)


def token_rows(path, lengths):
    return helpers.write_jsonl(path, [{"input_ids": [3 + n] * length} for n, length in enumerate(lengths)])


def assert_advice_holds(plan, flags, first):
    promised = first["advised"]
    assert first["advice"].endswith(f"with: {promised['flags']}")
    assert format_bytes(promised["peak_bytes"]) in first["advice"]
    second = plan(*flags, *shlex.split(promised["flags"]))
    assert (second["fits"], second["peak_bytes"]) == (True, promised["peak_bytes"]), (flags, promised)
    assert second["host_bytes"] == promised["host_bytes"] and second["offloads"] == ("host memory" in first["advice"])
    return second


@pytest.mark.parametrize("seed", range(10))
def test_advised_flags_plan_the_advised_figure(seed, plan, wide, tmp_path):
    draw = random.Random(seed)
    rows = token_rows(tmp_path / "rows.jsonl", [draw.randrange(50, 900) for _ in range(12)] + [3000, 7000])
    options = [
        ["", "--gpu t4", "--gpu h100", "--device cpu"],
        ["", "--quantize none", "--quantize int8"],
        ["", "--remat none", "--micro-tokens 4096"],
        ["", "--devices 4", "--devices 4 --placement.replicate 2 --placement.no-reshard-after-forward"],
        ["", "--lora.rank 64"],
        ["", "--loss dpo", "--loss grpo --grpo.reward valid-json", *[f"--data.path {rows} --data.max-length 8000"] * 2],
    ]
    flags = ["--model", wide, *" ".join(map(draw.choice, options)).split()]
    memory_gb = draw.uniform(2.5, 3.5)
    while (first := plan(*flags, "--memory-gb", memory_gb))["fits"]:
        memory_gb = 0.9 * first["peak_bytes"] / GIB
    assert_advice_holds(plan, [*flags, "--memory-gb", memory_gb], first)


def test_advice_counts_the_choices_that_its_flags_free(plan):
    """With a quantised base the planner recomputes fewer blocks."""
    flags = "--model", "llama2-7b", "--quantize", "none", "--memory-gb", 14
    first = plan(*flags)
    second = assert_advice_holds(plan, flags, first)
    assert first["advised"]["flags"] == "--quantize int8" and second["remat"] < first["remat"]


def test_examples_too_long_for_any_setting_are_counted_and_dropped(plan, wide, tmp_path):
    rows = token_rows(tmp_path / "rows.jsonl", [100, 90_000, 700, 60_000, 300])
    flags = "--model", wide, "--data.path", rows, "--data.max-length", 100_000, "--memory-gb", 4
    first = plan(*flags)
    assert first["advice"].endswith("dropping 2 of 5 examples, with: --data.max-length 700 --data.overlong drop")
    assert_advice_holds(plan, flags, first)


def test_plain_text_is_advised_shorter_windows(plan, wide, tmp_path):
    rows = helpers.write_jsonl(tmp_path / "rows.jsonl", [{"text": "word " * 20_000}])
    flags = "--model", wide, "--data.path", rows, "--data.max-length", 50_000, "--memory-gb", 3
    first = plan(*flags)
    assert "shorter windows" in first["advice"] and "overlong" not in first["advice"]
    assert_advice_holds(plan, flags, first)


def test_host_memory_is_counted_for_each_node(plan, cli, wide):
    flags = "--model", wide, "--remat", "all", "--micro-tokens", 2048
    on_device = plan(*flags)
    offloaded = "--placement.cpu-offload", "--offload", "activations", "embedding", "--lora.rank", 256
    one, host = plan(*flags, *offloaded), "host_memory_bytes"
    assert on_device[host]["base"] == 0 and one[host]["embedding"] == 32000 * 4096 * 2
    assert one[host]["base"] + one[host]["embedding"] + one["memory_bytes"]["base"] == on_device["memory_bytes"]["base"]
    assert (
        one[host]["activations"] == 3 * 2048 * 4096 * 2 and one[host]["checkpoint"] == 12 * one["trainable_parameters"]
    )

    many = *flags, *offloaded, "--devices", 16, "--devices-per-node", 4, "--placement.shard", 2, "--memory-gb", 24
    node = plan(*many)
    assert node[host]["base"] == 2 * one[host]["base"] and node[host]["embedding"] == 4 * one[host]["embedding"]
    verdict = f"It fits in 24 GiB, given {node['host_bytes'] / GIB:.2f} GiB of host memory on each node."
    assert verdict in cli("plan", "--device", "cuda", *many)


def test_a_held_out_example_can_be_the_peak(plan, wide, tmp_path):
    short, long = token_rows(tmp_path / "short.jsonl", [50] * 4), token_rows(tmp_path / "long.jsonl", [8000])
    flags = "--model", wide, "--data.path", short, "--data.max-length", 8000
    alone, evaluated = plan(*flags), plan(*flags, "--data.eval-path", long)
    assert evaluated["peak_phase"] == "evaluation"
    assert evaluated["peak_bytes"] - alone["peak_bytes"] > 8000 * 2 * 16384 * 2 - alone["memory_bytes"]["activations"]


def test_the_cache_of_grpo_is_planned_as_generation_bounds_it(plan, wide):
    flags = "--model", wide, "--loss", "grpo", "--grpo.reward", "valid-json", "--micro-tokens", 1, "--remat", "all"
    flags += "--data.max-length", 16, "--grpo.max-new-tokens", 4000
    found, bounded, tight = (
        plan(*flags, "--gpu", "h100"),
        plan(*flags, "--memory-gb", 10),
        plan(*flags, "--memory-gb", 1),
    )
    cell, adapter = 3 * 2 * 8 * 128 * 2, 2 * found["trainable_parameters"]
    assert found["memory_bytes"]["cache"] == pytest.approx((8 * 16 + 64 * 4000) * cell + adapter, rel=2e-2)
    assert bounded["memory_bytes"]["cache"] == pytest.approx(2.5 * GIB + adapter, rel=2e-2)
    # It stays between steps, for the recordings, but only where the plan fits with it.
    assert (
        bounded["phase_bytes"]["update"] > 2.5 * GIB
        and tight["phase_bytes"]["update"] < tight["phase_bytes"]["sampling"] - GIB / 8
    )


def test_a_run_has_the_plan_that_plan_shows(plan, cli, tiny, sums, tmp_path, monkeypatch):
    """With a starting adapter, held-out prompts, and a cache whose true size is watched."""
    flags = "--model", tiny, "--data.path", sums, "--device", "cpu", "--max-steps", 1, "--memory-gb", 4
    cli("train", *flags, "--out", tmp_path / "first")
    flags += "--lora.init-from", tmp_path / "first", "--loss", "grpo", "--grpo.reward", "valid-json"
    flags += "--grpo.max-new-tokens", 20, "--data.eval-fraction", 0.3
    plans, cells, write = [], [], cache._write
    monkeypatch.setattr(notices, "announce", lambda job, plan: plans.append(plan))
    monkeypatch.setattr(cache, "_write", lambda *args: cells.append(args[3]) or write(*args))
    cli("train", *flags, "--out", tmp_path / "second")
    shown = plan(*flags)
    assert shown["memory_bytes"] == plans[0].memory() and shown["phase_bytes"] == plans[0].phase_peaks()
    assert shown["memory_bytes"]["starting_adapter"] == 4 * shown["trainable_parameters"]
    true_cache = max(cells) * 2 * 2 * 32 * 4
    assert true_cache <= plans[0].phases["sampling"]["cache"] <= 3 * true_cache


def test_a_run_that_cannot_fit_is_refused_before_weights_are_read(cli, tiny, tmp_path, monkeypatch):
    rows = token_rows(tmp_path / "rows.jsonl", [30, 600_000, 40])
    model = reconfigured(tiny, tmp_path / "model", max_position_embeddings=2**20)
    flags = "train", "--model", model, "--device", "cpu", "--data.path", rows, "--data.max-length", 600_000
    monkeypatch.setattr(machine, "host_share", lambda ranks: int(1.1 * GIB))
    with monkeypatch.context() as patch:
        patch.setattr("fnqlora.io.load.loader.UnreadBase.read", None)
        output = cli(*flags, "--out", tmp_path / "run", fails=True)
    size, cure = re.search(r"1.10 GiB is free. .* fit in (.*), dropping 1 of 3 examples, with: (.*)", output).groups()
    assert f"predicted peak {size}" in cli(*flags, *cure.split(), "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "family", "expected"),
    [
        ("Tesla T4", "llama2", ("t4", 14.5, "float16", False, False)),
        ("t4", "gemma3", ("t4", 14.5, "float32", False, False)),
        ("RTX 4090", "gemma3", ("rtx4090", 23.5, "bfloat16", True, False)),
        ("NVIDIA H100 80GB HBM3", "llama2", ("h100-80", 79.1, "bfloat16", True, True)),
    ],
)
def test_a_named_gpu_sets_memory_dtype_and_kernels(name, family, expected, cli, tmp_path):
    found = json.loads(cli("plan", "--json", "--model", families.save(family, tmp_path), "--gpu", name))
    kernels = [kernel in found["kernels"] for kernel in ("flash-attention", "torch-grouped-matmul")]
    assert (found["gpu"], found["memory_gb"], found["dtype"], *kernels) == expected and found["device"] == "cuda"


def test_names_of_gpus():
    assert [gpus.named(gpu.name.upper()) for gpu in gpus.GPUS] == list(gpus.GPUS)
    spellings = "a100", "A100 80GB", "NVIDIA A100-SXM4-40GB", "a100_80", "RTX A6000", "4090", "L40S", "h100"
    names = "a100-40", "a100-80", "a100-40", "a100-80", "a6000", "rtx4090", "l40s", "h100-80"
    assert tuple(gpus.named(spelling).name for spelling in spellings) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu gtx9", "t4, a100-40, a100-80"),
        ("--gpu t4 --memory-gb 16", "gives programs 14.5 GiB"),
        ("--gpu t4 --device cpu", "--device is cpu"),
        ("--devices 2 --devices-per-node 4", "--devices-per-node is 4"),
    ],
)
def test_contradictions_are_refused(flags, message, cli):
    assert message in cli("plan", *flags.split(), fails=True)
