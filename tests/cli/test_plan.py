import json
import shlex
import types

import huggingface_hub
import pytest
import torch

import fnqlora as fq
from fnqlora.planner import activations
from tests import families, helpers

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
    gpus = {0: ((9, 0), 70), 1: ((7, 5), 3)}
    for function, stub in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_capability": lambda device: gpus[device.index][0],
        "mem_get_info": lambda device: (gpus[device.index][1] * 2**30, 80 * 2**30),
        "get_device_properties": lambda device: types.SimpleNamespace(total_memory=80 * 2**30),
        "memory_reserved": lambda device: 0,
    }.items():
        monkeypatch.setattr(torch.cuda, function, stub)
    new, old = (plan("--model", folder, "--data.max-length", 64, "--device", f"cuda:{n}") for n in gpus)
    assert (new["dtype"], new["memory_gb"], old["dtype"], old["memory_gb"]) == ("bfloat16", 70.6, dtype, 3.6)


def test_less_memory_means_more_remat_and_the_advice_fits(plan, cli):
    roomy, tight = (plan("--model", "llama3.1-8b", "--memory-gb", gb) for gb in (80, 14))
    assert roomy["fits"] and tight["fits"] and 0 == roomy["remat"] < tight["remat"] < 32
    flags = "--model", "llama3.1-8b", "--memory-gb", 6, "--remat", "none"
    assert "does not fit" in cli("plan", "--device", "cuda", *flags)
    assert plan(*flags, *shlex.split(plan(*flags)["advice"].partition("with: ")[2]))["fits"]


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
