"""The comparison of fast paths before a run, and `fnqlora check`."""

import json

import huggingface_hub
import pytest
import torch

import fnqlora as fq
from fnqlora.cli import check
from fnqlora.models import kernels
from fnqlora.ops import decoding, formats, verify
from fnqlora.ops.cpu import CpuBackend, library
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.cuda import CudaBackend
from tests import families, helpers
from tests.ops.backends import FAST, needs
from tests.ops.instruction_sets import is_native

OUTPUTS = {"decode": -1, "norm": 3, "gate_backward": 3, "rope": 4, "dropout": 3}  # each kernel's, among its arguments
PATHS = {"decode": "nf4", "norm": "norm", "gate_backward": "gate", "rope": "rope", "dropout": "dropout"}
OUTPUTS |= {"softmax": 5}
PATHS |= {"softmax": "softmax"}
if "matmul" in FAST.kernels:
    OUTPUTS |= {"lora_backward": -3}
    PATHS |= {"lora_backward": "matmul"}
if "c-attention" in FAST.kernels:
    OUTPUTS |= {"attend_backward": -2}
    PATHS |= {"attend_backward": "c-attention"}


@pytest.fixture
def spoil(monkeypatch):
    """Makes one C kernel's result a hundredth too large, or makes it raise."""
    launch = Library.launch

    def install(kernel, raises=False):
        def spoiled(built, name, *args):
            if name == kernel and raises:
                raise RuntimeError("no kernel image is available")
            launch(built, name, *args)
            if name == kernel:
                args[OUTPUTS[name]].data.mul_(1.01)

        monkeypatch.setattr(Library, "launch", spoiled)
        verify.compare.cache_clear()

    yield install
    verify.compare.cache_clear()


@pytest.mark.parametrize("kernel", OUTPUTS)
@pytest.mark.parametrize("raises", [False, True])
def test_a_path_that_differs_or_raises_is_named_and_left(kernel, raises, spoil, tiny):
    first, base = fq.load(tiny, fq.LoraConfig(dropout=0.1), device="cpu")
    arguments = helpers.trained_lora(first, base), fq.pack(*helpers.examples()), fq.key(0)
    expected = helpers.gradients(first, base, *arguments)

    spoil(kernel, raises)
    with pytest.warns(UserWarning, match=f"for {PATHS[kernel]} failed.*{'no kernel image' if raises else 'error is'}"):
        model, base = fq.load(tiny, fq.LoraConfig(dropout=0.1), device="cpu")
    assert model.backend == first.backend.without([PATHS[kernel]]) != first.backend
    helpers.assert_close(helpers.gradients(model, base, *arguments), expected)


@needs("int8")
def test_int8_is_checked_for_a_run_that_uses_it(spoil, tiny, monkeypatch):
    batch = fq.pack(*helpers.examples())
    expected = fq.apply(*fq.load(tiny, quantize="int8", device="cpu"), None, batch)
    monkeypatch.setitem(OUTPUTS, "int8_quantize", -1)
    spoil("int8_quantize")
    assert "int8" not in fq.load(tiny, device="cpu")[0].backend.kernels
    with pytest.warns(UserWarning, match="for int8 failed.*error is"):
        loaded = fq.load(tiny, quantize="int8", device="cpu")
    assert "int8" not in loaded[0].backend.kernels
    helpers.assert_close(fq.apply(*loaded, None, batch), expected, 5e-3)


@needs("matmul")
def test_where_the_system_refuses_amx_a_model_uses_the_vector_kernels(tiny, monkeypatch):
    if is_native("AMX"):
        pytest.skip("this system allows it")
    batch, options = fq.pack(*helpers.examples()), {"device": "cpu", "dtype": "bfloat16"}
    first = fq.load(tiny, **options)
    monkeypatch.setattr(library, "has_amx", lambda arithmetic: True)
    with pytest.warns(UserWarning, match="amx-matmul, amx-attention failed.*does not let this process use AMX"):
        model, base = fq.load(tiny, **options)
    assert model.backend == first[0].backend and {"matmul", "c-attention"} <= set(model.backend.kernels)
    assert torch.equal(fq.apply(model, base, None, batch), fq.apply(*first, None, batch))


def test_a_second_model_does_not_change_the_first(tiny, monkeypatch):
    launched, launch, batch = [], Library.launch, fq.pack(*helpers.examples())
    monkeypatch.setattr(Library, "launch", lambda *args: (launched.append(args[1]), launch(*args)))

    def run(loaded):
        launched.clear()
        return fq.apply(*loaded, None, batch), set(launched)

    first = fq.load(tiny, device="cpu")
    before, used = run(first)
    some, none = (fq.load(tiny, device="cpu", skip_kernels=names) for names in (["rope", "Few rows", "fla"], "all"))
    assert run(some)[1] == used - {"rope"} != used and not run(none)[1]
    helpers.assert_close(run(none)[0], before)
    assert torch.equal(run(first)[0], before) and run(first)[1] == used


def test_a_run_skips_the_kernels_that_it_is_told_to(flags, cli, tmp_path, monkeypatch):
    cli("train", *flags, "--out", tmp_path / "fast")
    for name in "_kernel", "_build":  # Nothing is even built.
        monkeypatch.setattr(library, name, None)
    cli("train", *flags, "--skip-kernels", "all", "--out", tmp_path / "portable")
    helpers.assert_close(helpers.adapter_file(tmp_path / "portable"), helpers.adapter_file(tmp_path / "fast"), 1e-4)
    asked = "generate", tmp_path / "fast", "--device", "cpu", "--prompt", "Hi", "--max-new-tokens", 4
    portable = cli(*asked, "--skip-kernels", "all")
    monkeypatch.undo()
    assert portable == cli(*asked)
    output = cli("train", *flags, "--skip-kernels", "rop", "--out", tmp_path / "none", fails=True)
    assert "--skip-kernels names 'rop'" in output and "rope" in output and not (tmp_path / "none").exists()


@needs("cached-attention")
@pytest.mark.parametrize("case", ["head size", "sinks", "64 rows"])
def test_a_kernel_that_is_wrong_only_at_a_model_s_own_shapes_is_left_by_that_model(case, tmp_path, monkeypatch, spoil):
    launch = Library.launch
    kernel, is_wrong, output = {
        "head size": ("cached_attention", lambda args: args[-2] == 48, 7),
        "sinks": ("cached_attention", lambda args: args[6] is not None, 7),
        "64 rows": ("few_rows", lambda args: args[0] == 64 and args[1].shape[1] == 192, 5),
    }[case]

    def spoiled(built, name, *args):
        launch(built, name, *args)
        if name == kernel and is_wrong(args):
            args[output].mul_(1.01)

    spoil(None)
    monkeypatch.setattr(Library, "launch", spoiled)
    name = kernel.replace("_", "-")
    with pytest.warns(UserWarning, match=f"for {name} failed"):
        odd, _ = fq.load(families.save("gpt-oss", tmp_path, head_dim=48, hidden_size=192), device="cpu")
    assert name not in odd.backend.kernels and name in fq.testing.tiny_model()[0].backend.kernels


@needs("matmul")
@pytest.mark.parametrize("kernel", ["project", "project_backward", "lora_backward", "thin"])
@pytest.mark.parametrize("rank", [4, 256])
def test_the_trial_of_matmul_runs_each_of_its_functions(kernel, rank, spoil, tiny):
    spoil(kernel, raises=True)
    with pytest.warns(UserWarning, match="for matmul failed"):
        assert "matmul" not in fq.load(tiny, fq.LoraConfig(rank=rank), device="cpu")[0].backend.kernels


@needs("int8")
@pytest.mark.parametrize("kernel", ["int8_quantize", "int8_matmul"])
def test_the_trial_of_int8_runs_each_of_its_functions(kernel, spoil, tiny):
    spoil(kernel, raises=True)
    with pytest.warns(UserWarning, match="int8 failed"):
        assert "int8" not in fq.load(tiny, quantize="int8", device="cpu")[0].backend.kernels


@pytest.mark.parametrize("raises", [False, True])
def test_decoding_without_a_model_leaves_a_decoder_that_is_wrong(raises, spoil):
    leaf = formats.nf4.encode(torch.randn(40, 128, generator=torch.Generator().manual_seed(0)))
    spoil("decode", raises)
    assert torch.equal(decoding.dequantize(leaf), leaf.get_original_weight())


def test_every_kernel_of_every_device_has_a_trial_that_some_model_asks_for(tmp_path):
    loaded = [fq.load(families.save(name, tmp_path / name), device="cpu")[0] for name in ("qwen3.5-moe", "llama2")]
    loaded += [fq.load(tmp_path / "qwen3.5-moe", device="cpu", **{name: "int8"})[0] for name in ("quantize", "matmul")]
    asked = {trial for model in loaded for trial, shapes in kernels.trial_shapes(model).items() if shapes}
    needed = {trial for kind in (CpuBackend, CudaBackend) for trial in kind.KERNELS.values()}
    assert needed - asked == {"bitsandbytes", "fp8", "mxfp4"}  # which come with a checkpoint


def test_loading_checks_under_any_mode_and_leaves_no_trace(spoil, tiny):
    spoil(None)
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model, _ = fq.load(tiny, device="cpu")
    assert model.backend == fq.load(tiny, device="cpu")[0].backend and "norm" in model.backend.kernels
    assert torch.equal(torch.get_rng_state(), before)


def test_without_a_c_compiler_a_run_says_so_once_and_gives_the_same(flags, cli, tmp_path, monkeypatch):
    cli("train", *flags, "--out", tmp_path / "fast")
    monkeypatch.setenv("CC", "no-such-compiler")
    output = helpers.finish(helpers.start("train.py", *flags, "--out", tmp_path / "portable"))
    assert output.count("Warning") == 1 and "no working C compiler" in output
    assert output.index("Warning") < output.index("steps of")
    helpers.assert_close(helpers.adapter_file(tmp_path / "portable"), helpers.adapter_file(tmp_path / "fast"), 1e-4)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", None)
    monkeypatch.setattr(check, "_ON_A_CPU", check._ON_A_CPU._replace(seconds=1e-9))


def test_check_passes_offline(quick, cli):
    report = json.loads(cli("check", "--json", "--device", "cpu"))
    results = {row["name"]: row for row in report["results"]}
    assert report["ok"] and "torch" in report["machine"]["packages"]
    assert 0 < results["small gemma2, float16"]["gradient_error"] < 1e-2 and results["norm, float32"]["ms"] > 0
    assert not library.has_vectors(torch.float32) or results["int8, float32"]["portable_ms"] > 0
    assert report["results"][-1]["tokens_per_second"] > 0
    assert "replay" not in FAST.kernels or results["generation, small mixtral"]["step"] == "replayed in one call"


@needs("replay")
@pytest.mark.parametrize(
    ("name", "said"),
    [("qwen3-30b-a3b", "replayed in one call"), ("bloom", "not recorded: it needs transformers' own cache")],
)
def test_check_says_how_a_model_generates(name, said, cli, tmp_path):
    model = families.save(name, tmp_path) if name == "bloom" else name
    assert said in cli("check", "--device", "cpu", "--model", model)


def test_check_names_what_fails_and_goes_on(quick, spoil, cli, tiny, monkeypatch):
    monkeypatch.setattr(check, "_ON_A_CPU", check._ON_A_CPU._replace(steps=[(str(tiny), (9,) * 8)]))
    spoil("rope")
    lines = cli("check", "--device", "cpu", fails=True).splitlines()
    (failed,) = (line for line in lines if line.startswith("FAILED"))
    assert "rope, float32" in failed and "error is 0.01" in failed and "tokens per second" in lines[-3]
