import json

import pytest

import fnqlora as fq
from benchmarks import launches
from fnqlora.io.load import hub
from fnqlora.ops.formats import int8
from tests import families, helpers


def launches_of_two_blocks(preset, monkeypatch, **options):
    config = hub.load_config(hub.canonical(preset), shapes_suffice=True)
    config.num_hidden_layers = 2
    monkeypatch.setattr(int8, "rotate", None)  # Only kernels may rotate.
    return launches.count(config, fq.LoraConfig(), fq.pack([[5] * 200]), **options)


def test_the_gpu_benchmark_runs_at_toy_size(tmp_path):
    pytest.importorskip("bitsandbytes")
    output = helpers.finish(helpers.start("benchmarks/gpu.py", "--toy", "--cases", "short", "--json", tmp_path / "out"))
    results = json.loads((tmp_path / "out").read_text())
    assert results.keys() == {"short: fnqlora", "short: PEFT"}
    assert all(row.get("tokens/s", 0) > 0 and row["peak GiB"] > 0 for row in results.values()), output
    assert results["short: PEFT"]["largest loss gap"] < 2e-3
    assert output.index("short: fnqlora: {") < output.index("short: PEFT: {")


@pytest.mark.parametrize(("dropout", "most"), [(0.0, 2600), (0.1, 3100)])
def test_launches_of_a_step_of_llama2_7b(dropout, most):
    config = hub.load_config(hub.canonical("llama2-7b"), shapes_suffice=True)
    counts = launches.count(config, fq.LoraConfig(dropout=dropout), fq.pack([[5] * 200] * 8))
    assert counts["decode.nf4"] == 2 * 7 * 32 - 3 and counts["_flash_attention_forward"] == 32  # nothing goes uncounted
    assert counts.total() <= most, counts


@pytest.mark.parametrize("preset", ["llama2-7b", "qwen3-30b-a3b"])
def test_on_a_gpu_int8_is_never_decoded(preset, monkeypatch):
    counts = launches_of_two_blocks(preset, monkeypatch, quantize="int8")
    assert counts["_int_mm"] == 2 * 2 * (7 if preset == "llama2-7b" else 4) - 3


@pytest.mark.parametrize("preset", ["llama2-7b", "qwen3-30b-a3b"])
def test_on_a_gpu_nf4_goes_straight_to_integers(preset, monkeypatch):
    counts = launches_of_two_blocks(preset, monkeypatch, matmul="int8")
    assert counts["int8.encode"] and not counts["decode.nf4"] and counts["_int_mm"] >= 2 * 2 * 4 - 3 + 2


def test_the_launches_of_a_mixture_do_not_grow_with_its_experts():
    def count(experts):
        config = families.config_of("mixtral", num_local_experts=experts)
        return launches.count(config, fq.LoraConfig(), fq.pack([[5] * 200]))

    assert count(4) == count(64) and count(4)["grouped.product"]


def test_the_survey_of_architectures_counts_each_verdict(tmp_path):
    only = "--only", "olmoe", "bloom", "bert"
    helpers.finish(helpers.start("benchmarks/architectures.py", *only, "--json", tmp_path / "out"))
    assert [row["verdict"] for row in json.loads((tmp_path / "out").read_text()).values()] == [
        "packed",
        "padded",
        "refused",
    ]
