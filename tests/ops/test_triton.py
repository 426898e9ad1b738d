"""The Triton kernels without a GPU, compiled as a step on each GPU would launch them."""

import collections
import functools

import pytest
import torch

import fnqlora as fq
from fnqlora.io.load import hub
from fnqlora.io.load.loader import describe
from fnqlora.models import kernels
from fnqlora.ops import formats, grouped, linear, trials
from fnqlora.ops.attention import cached_attention
from fnqlora.ops.cuda import decode, gpu
from fnqlora.ops.packing import Pages
from tests import helpers
from tests.ops.backends import AMPERE, dequantize, using

triton = pytest.importorskip("triton")
TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.uint8: "u8", torch.int8: "i8"}
TYPES |= {torch.int32: "i32", torch.int64: "i64", int: "i32", bool: "i1", float: "fp32"}
SHARED_KIB = {75: 64, 80: 163, 89: 99, 90: 227}


Launch = collections.namedtuple("Launch", "function args options")


@pytest.fixture
def launches(monkeypatch):
    """One of each kind that the test makes."""
    calls = {}

    def launch(kernel, function, grid, *args, **options):
        kinds = (x.dtype if torch.is_tensor(x) else x if type(x) is not int or 1 <= x <= 256 else 0 for x in args)
        calls[function, *kinds, *options.values()] = Launch(function, args, options)

    monkeypatch.setattr(gpu, "launch", launch)
    return calls.values()


def one_block(preset, dtype, quantize="nf4", dropout=0.0, matmul="float", **changes):
    config = hub.load_config(hub.canonical(preset), shapes_suffice=True)
    config.update({"num_hidden_layers": 1, **changes})
    lora = fq.LoraConfig(dropout=dropout)
    return using(describe("", config, lora, quantize, torch.device("meta"), dtype, matmul=matmul), AMPERE)


def step(model):
    base = fq.tree.nest(model.base_shapes)
    helpers.gradients(model, base, fq.init_lora(fq.key(0), model, base), fq.pack([[5] * 300]), fq.key(0))


def is_constant(parameter, x):
    """As a launch has it. A stride of 1 changes how loads are laid out."""
    return parameter.is_constexpr or x is None or (type(x) is int and x == 1 and not parameter.do_not_specialize)


def is_aligned(parameter, x):
    sizes_too = type(x) is int and x % 16 == 0 and not (parameter.is_constexpr or parameter.do_not_specialize)
    return torch.is_tensor(x) or sizes_too


def build(launch, architecture):
    from triton.backends.compiler import GPUTarget

    kernel, args, options = gpu.triton_function(launch.function), launch.args, dict(launch.options)
    values = dict(zip(kernel.arg_names, args, strict=False)) | {k: options.pop(k) for k in list(options) if k.isupper()}
    constants = {p.name: values[p.name] for p in kernel.params if is_constant(p, values[p.name])}
    signature = {
        name: "constexpr" if name in constants else f"*{TYPES[x.dtype]}" if torch.is_tensor(x) else TYPES[type(x)]
        for name, x in values.items()
    }
    # A launch tells the compiler which addresses are aligned, and it then stages loads in shared memory.
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, x in enumerate(values.values()) if is_aligned(kernel.params[i], x)
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)


@pytest.mark.parametrize(
    ("architecture", "dtype", "head_dim"),
    [
        (75, "float16", 128),
        (75, "float32", 256),
        (90, "bfloat16", 256),
        *(
            pytest.param(architecture, dtype, dim, marks=pytest.mark.slow)
            for architecture in SHARED_KIB
            for dtype in ("float16" if architecture < 80 else "bfloat16", "float32")
            for dim in (64, 128, 256)
        ),
    ],
)
def test_the_kernels_compile_and_fit(architecture, dtype, head_dim, launches, monkeypatch):
    """At Llama-2-7B's width, with dropout and our attention."""
    monkeypatch.setattr(gpu, "capability", lambda device: divmod(architecture, 10))
    model = one_block("llama2-7b", dtype, dropout=0.1, head_dim=head_dim)
    model.skeleton.blocks[0].seam.inner.self_attn.softcap = 0.0 if dtype == "float16" else 50.0
    step(using(model, AMPERE.without(["flash-attention", "efficient-attention"])))
    by_function = {launch.function: launch for launch in launches}
    assert len(by_function) == 12
    for launch in by_function.values():
        compiled = build(launch, architecture)
        assert f"sm_{architecture}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        assert compiled.metadata.shared <= 1024 * SHARED_KIB[architecture], launch.function


@pytest.mark.parametrize(
    ("architecture", "dtype"), [(89, "bfloat16"), pytest.param(80, "float32", marks=pytest.mark.slow)]
)
def test_the_grouped_kernels_compile_and_fit(architecture, dtype, launches):
    step(one_block("qwen3-30b-a3b", dtype))
    of_experts = [launch for launch in launches if launch.function.startswith("grouped")]
    assert {launch.function for launch in of_experts} == {"grouped.product", "grouped.outer"}
    for launch in of_experts:
        assert build(launch, architecture).metadata.shared <= 1024 * SHARED_KIB[architecture], launch.function


@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.float16), (90, torch.bfloat16)])
def test_the_decoders_compile_without_fused_arithmetic(architecture, dtype, launches):
    weight = torch.empty(4096, 11008, device="meta")
    for name in decode.DECODERS:
        dequantize(AMPERE, formats.FORMATS[name].abstract(weight), dtype)
    dequantize(AMPERE, formats.bitsandbytes.abstract(weight, nested=False), dtype)
    assert len(launches) == 5
    for launch in launches:
        compiled = build(launch, architecture)
        assert compiled.asm["cubin"] and "fma." not in compiled.asm["ptx"]


@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.float16), (90, torch.bfloat16)])
def test_the_kernels_of_generation_compile_and_fit(architecture, dtype, launches):
    empty = functools.partial(torch.empty, dtype=dtype, device="meta")
    for name, tokens, width in ("nf4", 1, 4096), ("bitsandbytes", 64, 4096), ("none", 32, 4096), ("nf4", 1, 4000):
        weights = [(formats.frozen(formats.FORMATS[name].abstract(empty(4096, width))), 4096)]
        linear.prepare(AMPERE, weights, width, dtype, empty(8, width), empty(4096, 8))(empty(tokens, width))
    for name in "nf4", "mxfp4", "fp8":
        stack = formats.frozen(formats.FORMATS[name].abstract(empty(32 * 512, 1024)))
        product = grouped.prepare(AMPERE, stack, (32, 512, 1024), dtype, empty(32, 8, 1024), empty(32, 512, 8))
        product(empty(64, 1024), empty(512, dtype=torch.int64))
    pages = Pages(empty(64, 900, dtype=torch.int32), *[empty(8, dtype=torch.int64)] * 2, 900)
    for dim, *settings in (128,), (256, 100, 50.0, empty(32)):
        cached_attention(AMPERE, empty(8, 32, dim), empty(5000, 8, dim), empty(5000, 8, dim), pages, 0.1, *settings)
    functions = {"few_rows.product", "few_rows.add_up", "cached.attend", "cached.merge"}
    assert {launch.function for launch in launches} == functions
    for launch in launches:
        assert build(launch, architecture).metadata.shared <= 1024 * SHARED_KIB[architecture]


@pytest.mark.parametrize(
    ("architecture", "dtype", "preset"),
    [
        (75, "float16", "llama2-7b"),
        (90, "bfloat16", "qwen3-30b-a3b"),
        pytest.param(89, "bfloat16", "qwen3-30b-a3b", marks=pytest.mark.slow),
        pytest.param(90, "bfloat16", "llama3.1-70b", marks=pytest.mark.slow),
    ],
)
def test_the_int8_kernels_compile_and_fit(architecture, dtype, preset, launches):
    step(one_block(preset, dtype, "int8"))
    assert {"int8.quantize", "int8.restore", "int8.transpose"} <= {launch.function for launch in launches}
    step(one_block(preset, dtype, matmul="int8"))
    in_integers = [each for each in launches if each.function.startswith("int8") or each.args[0].dtype == torch.int8]
    assert "int8.encode" in {launch.function for launch in in_integers}
    for launch in in_integers:
        compiled = build(launch, architecture)
        assert compiled.metadata.shared <= 1024 * SHARED_KIB[architecture]
        if launch.function == "grouped.product":  # on integer tensor cores, which are not fed byte by byte
            assert ".s32.s8.s8" in compiled.asm["ptx"] and "ld.shared.b8" not in compiled.asm["ptx"]


@pytest.mark.parametrize(
    ("preset", "quantize"), [("llama3.1-8b", "nf4"), ("llama3.1-8b", "int8"), ("qwen3-30b-a3b", "nf4")]
)
def test_the_trials_build_each_variant_that_a_step_launches(preset, quantize, monkeypatch):
    """A variant is a function with its constants."""
    model, variants = one_block(preset, "bfloat16", quantize), set()

    def launch(kernel, function, grid, *args, **options):
        constants = (x for x, p in zip(args, gpu.triton_function(function).params, strict=False) if p.is_constexpr)
        variants.add((function, *(x for x in constants if not isinstance(x, bool)), *options.values()))

    monkeypatch.setattr(gpu, "launch", launch)
    step(model)
    used = set(variants)
    variants.clear()
    for trial, shapes in kernels.trial_shapes(model).items():
        for shape in shapes if trial in AMPERE.KERNELS.values() else ():
            draw = trials.Draw(model.device, model.dtype, model.dtype)
            trials.prepare(trial, AMPERE.without(["efficient-attention"]), shape, draw)()
    assert len(used) > 5 and used <= variants, used - variants
