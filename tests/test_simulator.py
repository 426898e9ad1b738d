"""`pytest -m cuda` on the simulated GPU: a telling part by default, and all of it with `-m slow`."""

import json
from xml.etree import ElementTree

import pytest

from tests import helpers, simulator
from tests.simulator import Gpu

pytestmark = pytest.mark.skipif(simulator.is_active(), reason="starts simulators of its own")


def cuda(name, *cases):
    """Node ids in test_cuda.py. Without cases, all of the test's."""
    node = f"tests/test_cuda.py::test_{name}"
    return [f"{node}[{case}]" for case in cases] or [node]


REPLAYING = "a_token_is_one_graph_with_a_wait_in_eight_and_new_adapters_need_no_capture"
# Each has a process to itself, for two minutes at most.
PARTS = {
    "sm80-faults-and-steps": (
        Gpu(sm=80),
        "tests/test_simulator_faults.py",
        *cuda("a_step_takes_the_kernels_that_suit_the_gpu"),
        *cuda("a_step_does_not_wait_for_the_device"),
        *cuda("a_step_has_no_float64", "float16-nf4"),
        *cuda("ways_to_run_agree", "offload", "placement"),
        *cuda("divisions_shared_prefixes_and_transforms_agree"),
        *cuda("per_example_gradients_equal_the_cpus"),
        *cuda("the_manuals_weighted_loss_works_outside_a_step"),
        *cuda("a_key_on_the_gpu_draws_what_one_on_the_host_does"),
        *cuda("a_base_left_on_the_host_is_refused_with_the_cure"),
        *cuda("offloaded_weights_are_pinned"),
        *cuda("where_pinning_fails_a_run_gives_the_same"),
        *cuda("a_run_has_the_cpus_losses_and_replies"),
    ),
    "sm80-models": (
        Gpu(sm=80),
        *cuda("the_codec_equals_the_cpus", "shape1", "shape3"),
        *cuda("float32_gradients_equal_the_cpus", "deepseek-v3"),
        *cuda("16_bit_gradients_are_as_exact_as_the_cpus", "gemma4-bfloat16", "qwen3.5-float16", "gemma2-bfloat16"),
        *cuda("samples_equal_the_cpus", "gpt-oss"),
        *cuda("images_give_the_cpus_gradients_replies_and_run", "gemma3"),
        *cuda("a_quantised_checkpoint_equals_the_cpus"),
        *cuda("an_int8_base_equals_the_cpus", "mixtral-float16-128"),
        *cuda("nf4_in_integers_equals_the_cpus", "mixtral-float32-64"),
    ),
    "sm80-generation": (
        Gpu(sm=80),
        *cuda(REPLAYING, "llama2", "qwen3.5-moe", "mxfp4"),
        *cuda("sequences_that_stop_within_a_burst_leave_the_others_as_they_were"),
        *cuda("a_servers_constraints_and_log_probabilities_and_labels_equal_the_cpus"),
        *cuda("after_a_failed_capture_generation_goes_on_unrecorded"),
    ),
    "sm80-objectives": (Gpu(sm=80), *cuda("an_objective_has_the_cpus_losses")),
    "sm80-kernels": (Gpu(sm=80), "tests/ops"),
    "sm75": (
        Gpu(sm=75),
        *cuda("a_step_takes_the_kernels_that_suit_the_gpu"),
        *cuda("a_step_does_not_wait_for_the_device", "llama2"),
        *cuda("a_float16_step_waits_once_to_see_an_overflow"),
        *cuda("16_bit_gradients_are_as_exact_as_the_cpus", "mistral-float16", "gpt-oss-float16"),
        *cuda("divisions_shared_prefixes_and_transforms_agree"),
        *cuda("an_int8_base_equals_the_cpus", "llama2-float16-128"),
    ),
    "sm90": (
        Gpu(sm=90),
        *cuda("a_step_takes_the_kernels_that_suit_the_gpu", "gpt-oss"),
        *cuda("a_step_does_not_wait_for_the_device", "mixtral"),
        *cuda("16_bit_gradients_are_as_exact_as_the_cpus", "mixtral-bfloat16", "gpt-oss-bfloat16"),
    ),
    "rocm": (  # gpt-oss has sinks, which join the log-sum-exp.
        Gpu(sm=80, rocm=True),
        *cuda("a_step_takes_the_kernels_that_suit_the_gpu", "gpt-oss"),
        *cuda("16_bit_gradients_are_as_exact_as_the_cpus", "gpt-oss-float16"),
    ),
    "sm80-without-triton": (
        Gpu(sm=80, triton=False),
        *cuda("16_bit_gradients_are_as_exact_as_the_cpus", "gemma2-float16", "mixtral-bfloat16"),
        *cuda("a_step_has_no_float64", "float16-nf4", "float32-int8"),
        *cuda("samples_equal_the_cpus", "llama2"),
    ),
    "sm90-command-line": (Gpu(sm=90), *cuda("the_manuals_examples_run", "cli.md")),
    "sm75-manual": (Gpu(sm=75), *cuda("the_manuals_examples_run", "grpo.md", "export.md")),
}


def run_tests(gpu, nodes, folder):
    """How many ran, and the reasons of those that were skipped. None may fail."""
    options = "-m", "cuda", "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", folder / "tests"
    process = helpers.start(*gpu.command(), "-m", "pytest", *options, "--junitxml", folder / "junit.xml", *nodes)
    helpers.finish(process, timeout=7200)
    report = ElementTree.parse(folder / "junit.xml")
    return len(report.findall(".//testcase")), {skip.get("message") for skip in report.findall(".//skipped")}


@pytest.mark.parametrize("part", PARTS)
def test_a_telling_part_of_the_gpus_tests_passes(part, tmp_path):
    gpu, *nodes = PARTS[part]
    count, skipped = run_tests(gpu, nodes, tmp_path)
    assert count >= len(nodes) and not skipped


@pytest.mark.slow
@pytest.mark.parametrize("sm", [75, 80, 90])
def test_all_of_the_gpus_tests_pass(sm, tmp_path):
    count, skipped = run_tests(Gpu(sm=sm), ["tests"], tmp_path)
    expected = {"the simulator compiles nothing", *(["needs Ampere"] if sm < 80 else [])}
    assert count > 200 and {reason.partition(":")[0] for reason in skipped} == expected


def test_a_command_runs_on_the_simulator_and_is_reported(flags, tmp_path):
    command = "train", *flags, "--device", "cuda", "--max-steps", 2, "--out", tmp_path / "run"
    output = helpers.finish(helpers.start(*Gpu(sm=75).command(), "--report", tmp_path / "report.json", *command))
    report = json.loads((tmp_path / "report.json").read_text())
    assert "float16 on cuda:0" in output and "bfloat16" not in output and "Warning" not in output
    assert [row["step"] for row in helpers.metrics(tmp_path / "run")] == [1, 2]
    assert report["launches"]["triton.decode.nf4"] and f"{sum(report['waits'].values())} waits" in output
