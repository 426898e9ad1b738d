"""CUDA's kernels against the portable path, at sizes that leave ragged tiles."""

import itertools
from unittest import mock

import pytest
import torch

import fnqlora as fq
from fnqlora.ops import backend, formats, verify
from fnqlora.ops.cuda import decode, few_rows, gpu, grouped, int8
from fnqlora.ops.formats import bitsandbytes
from fnqlora.ops.trials import DECODED, Shape
from tests import families, helpers
from tests.ops.backends import AMPERE

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
ROWS = [Shape((3,), width, heads=70, key_heads=35, head_dim=dim) for width, dim in ((50, 24), (1100, 64))]
SETTINGS = (0, 0.0, False, 0), (20, 1.5, False, 0), (0, 1.5, True, 67), (20, 0.0, False, 67)
HEADS = [Shape((70, 1, 19), head_dim=24, window=w, softcap=cap, sinks=s, prefix=n) for w, cap, s, n in SETTINGS]
OF_FEW_ROWS = [Shape(width=320, out_features=45, rank=20), Shape(width=96, out_features=32, formats=DECODED)]
CASES = {  # for each kernel: its shapes, and the functions that they have to launch
    "norm": (ROWS, "norm norm_backward"),
    "gate": (ROWS, "gate gate_backward"),
    "rope": (ROWS, "rope"),
    "dropout": (ROWS, "dropout dropout_backward"),
    "softmax": ([Shape((3,), 50), Shape((5,), 1100, softcap=1.5)], "softmax"),
    "triton-attention": (HEADS, "attend query_gradients key_gradients"),
    "cached-attention": ([shape._replace(lengths=(2200, 130, 1)) for shape in HEADS], "attend merge"),
    "few-rows": (OF_FEW_ROWS, "product add_up"),
    "few-experts": (OF_FEW_ROWS, "product add_up"),
    "grouped-matmul": ([Shape((70, 1, 19), width, width) for width in (50, 136)], "product outer"),
    "int8": ([Shape((3,), 1088)], "quantize restore transpose"),
    "to-int8": ([Shape(width=128, formats=("nf4", "bitsandbytes", "mxfp4"))], "encode"),
    "grouped-int8": ([Shape((5, 1, 3), 192, 192)], "quantize restore transpose product outer"),
}


@pytest.fixture
def launched(monkeypatch):
    """The names of the Triton functions that have been launched."""
    names, launch = set(), gpu.launch

    def recording(kernel, function, *args, **options):
        names.add(function.partition(".")[2])
        launch(kernel, function, *args, **options)

    monkeypatch.setattr(gpu, "launch", recording)
    monkeypatch.setattr(grouped, "_DECODED", 6000)  # so that the experts are decoded in several runs
    return names


def suited(kernel, dtype=torch.float32):
    if not (found := backend.for_device(CUDA, dtype).only([kernel])).kernels:
        pytest.skip(f"needs Ampere: for {kernel}")
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kernel", CASES)
def test_a_kernel_equals_the_portable_path(kernel, dtype, launched):
    (shapes, functions), alone = CASES[kernel], suited(kernel, dtype)
    for shape in shapes:
        verdict = verify.compare.__wrapped__(alone.KERNELS[kernel], alone, shape, CUDA, dtype)
        assert verdict.failure is None, verdict
    assert launched == set(functions.split())


@pytest.mark.parametrize("shape", [(128, 896), (100, 576), (6, 10), (3, 5)], ids=str)
def test_the_decoders_give_the_portable_bits_from_any_row(shape, launched):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    leaves = [formats.FORMATS[name].encode(weight) for name in decode.DECODERS]
    nested = bitsandbytes.Payload(*formats.parts(leaves[1]))
    leaves.append(bitsandbytes.wrap(bitsandbytes.singly_quantized(nested.codes, nested.scales()[:, 0]), shape))
    for leaf, (dtype, first) in itertools.product(leaves, ((torch.float32, 0), (torch.float16, 2))):
        expected = formats.dequantize(leaf, dtype)[first:].flatten()
        out, parts = torch.empty_like(expected, device=CUDA), [part.to(CUDA) for part in formats.parts(leaf)]
        AMPERE.decode_into(formats.of(leaf).NAME, parts, out, first * shape[1])
        assert torch.equal(out.cpu(), expected), (formats.of(leaf).NAME, dtype)
    assert launched == set(decode.DECODERS)


def test_few_rows_begin_at_any_row_of_a_singly_quantised_weight():
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        bitsandbytes.encode(torch.randn(45, 128, generator=generator)),
        torch.randn(20, 128, generator=generator),
    )
    nested, out = bitsandbytes.Payload(*formats.parts(weight)), torch.empty(20, 40, device=CUDA)
    single = bitsandbytes.singly_quantized(nested.codes.to(CUDA), nested.scales()[:, 0].to(CUDA))
    few_rows.matmul(x.to(CUDA), [(formats.Frozen("bitsandbytes", single, 5), 40)], None, [None], out)
    helpers.assert_close(out, x @ formats.dequantize(weight)[5:].T)


def test_a_token_that_is_not_finite_gets_such_a_step():
    x = torch.randn(4, 192, generator=torch.Generator().manual_seed(0))
    x[1], x[2, 100], x[3, 7] = 0, torch.nan, torch.inf
    codes, steps = int8.quantize(x.to(CUDA), None)
    assert steps.isfinite().tolist() == [True, True, False, False] and not codes[1].any()


def test_a_transposed_stack_may_have_more_than_two_to_the_31_weights():
    """Only the first expert's 64 x 64 corner is filled and read. Its last columns lie past 32-bit offsets."""
    suited("grouped-int8")
    stride, generator = 2**25 + 2**21, torch.Generator().manual_seed(0)
    x, corner = (torch.randint(-9, 9, (rows, 64), generator=generator, dtype=torch.int8) for rows in (5, 64))
    weights = torch.empty(64 * stride, dtype=torch.int8, device=CUDA).as_strided((1, 64, 64), (64, 1, stride))
    weights[0] = corner.to(CUDA)
    bounds, sums = (
        torch.tensor([0, 5], dtype=torch.int32, device=CUDA),
        torch.empty(5, 64, dtype=torch.int32, device=CUDA),
    )
    grouped.product("grouped-int8", x.to(CUDA), weights, bounds, sums)
    assert torch.equal(sums.cpu(), x.int() @ corner.int())


@pytest.mark.parametrize(("name", "functions"), [("gemma2", "norm gate rope dropout attend"), ("gpt-oss", "outer")])
def test_a_model_with_every_hard_case_equals_the_portable_path(name, functions, tmp_path, launched):
    """Gemma 2 has an offset norm, GELU, a soft cap and a window, and gpt-oss has sinks and experts with biases."""
    if name == "gpt-oss":
        suited("grouped-matmul")
    folder, config = families.save(name, tmp_path), fq.LoraConfig(rank=2, dropout=0.6)
    portable, fast = fq.load(folder, config, device="cpu", skip_kernels="all"), fq.load(folder, config, dtype="float32")
    lora, rest = helpers.trained_lora(*portable), (fq.pack(*helpers.examples((9, 3))), fq.key(0))
    launched.clear()
    helpers.assert_close(
        helpers.gradients(*fast, lora.to(CUDA), *rest), helpers.gradients(*portable, lora, *rest), 1e-4
    )
    assert launched >= set(functions.split())


@pytest.mark.parametrize("error", [RuntimeError("PassManager::run failed"), torch.OutOfMemoryError()], ids=repr)
def test_what_triton_raises_names_the_kernel_and_the_cure_unless_memory_ran_out(error, monkeypatch):
    monkeypatch.setattr(gpu, "triton_function", mock.Mock(side_effect=error))
    expected = (backend.KernelError, "PassManager.*skip_kernels='int8'") if error.args else (type(error), None)
    with pytest.raises(expected[0], match=expected[1]):
        int8.quantize(torch.ones(2, 64, device=CUDA), None)
