"""Checkpoints that are quantised already keep their values and their size."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fnqlora as fq
from fnqlora.io.load import hub
from fnqlora.io.load.loader import describe
from fnqlora.ops import formats
from tests import families, helpers, quantized
from tests.helpers import assert_close

SEQUENCES, MASKS = helpers.examples()
BATCH = fq.pack(SEQUENCES, MASKS)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    return {kind: quantized.save(kind, root) for kind in quantized.KINDS}


def dequantized(folder):
    """transformers decodes FP8 and MXFP4 itself where there is no GPU."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    return quantized.served(folder, config=config).float()  # Older versions decode to bfloat16, which is exact.


def assert_is_the_same_model(folder, reference, slack=1.02):
    model, base = fq.load(folder, device="cpu")
    assert_close(fq.apply(model, base, None, BATCH), helpers.stock_logits(reference, SEQUENCES))
    assert fq.tree.nbytes(base) == fq.tree.nbytes(model.base_shapes)
    assert fq.tree.nbytes(base) <= slack * (folder / hub.SINGLE).stat().st_size
    return model, base


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama2", {}),
        ("llama2", {"bnb_4bit_use_double_quant": False}),
        ("llama2", {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "k_proj"]}),
        ("llama2", {"bnb_4bit_quant_storage": "float32"}),
        ("gpt2", {}),
        ("qwen3-moe", {}),
        ("smolvlm", {}),
    ],
    ids=str,
)
def test_bitsandbytes_checkpoints_keep_their_bits(family, settings, tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    source = tmp_path / "source"
    if family == "smolvlm":
        transformers.AutoModelForImageTextToText.from_config(families.multimodal(family)).save_pretrained(source)
        fq.testing.tiny_tokenizer().save_pretrained(source)
    else:
        families.save(family, source, **quantized.WIDE)
    folder = quantized.by_bitsandbytes(source, tmp_path / "4bit", **settings)
    reference = quantized.served(folder)
    with pytest.warns(UserWarning, match="experts are kept unquantised") if "moe" in family else torch.no_grad():
        model, base = assert_is_the_same_model(folder, reference)
    for name in model.skeleton.block_linears:
        leaf = fq.tree.named(base)[f"{name}.weight"]
        theirs = reference.get_parameter(model.skeleton.stock_leaf(f"{name}.weight"))
        assert formats.is_quantized(leaf) == hasattr(theirs, "quant_state")
        assert not formats.is_quantized(leaf) or leaf.equal(dequantize_4bit(theirs.data, theirs.quant_state))

    planned = describe(model.name, model.skeleton.config, model.lora, "nf4", model.device, None)
    assert fq.tree.nbytes(planned.base_shapes) == fq.tree.nbytes(base)


def test_a_quantised_head_is_decoded(tmp_path):
    source = families.save("llama2", tmp_path / "source", vocab_size=320, **quantized.WIDE)
    folder = quantized.by_bitsandbytes(source, tmp_path / "4bit", llm_int8_skip_modules=["k_proj"])
    reference = quantized.served(folder)
    assert hasattr(reference.lm_head.weight, "quant_state")
    assert_is_the_same_model(folder, reference, slack=1.5)


@pytest.mark.parametrize("options", [{}, {"compress_statistics": False}, {"blocksize": 128}], ids=str)
@pytest.mark.parametrize("family", ["mixtral", "qwen3-moe"])
def test_experts_that_were_quantised_apart_become_one_stack(family, options, tmp_path):
    source = families.save(family, tmp_path / "source", **quantized.WIDE)
    folder = quantized.tensor_by_tensor(source, tmp_path / "4bit", tmp_path / "dense", **options)
    _, base = assert_is_the_same_model(folder, helpers.stock(tmp_path / "dense"))
    expected = fq.tree.named(fq.load(tmp_path / "dense", quantize="none", device="cpu")[1])
    assert all(leaf.equal(expected[name]) for name, leaf in fq.tree.named(base).items())


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama2", {}), ("qwen3-moe", {}), ("llama2", {"scale_fmt": "ue8m0"}), ("llama2", {"tile": None})],
    ids=str,
)
def test_fp8_checkpoints_keep_their_bits(family, settings, tmp_path):
    source = families.save(family, tmp_path / "source", **quantized.EXPERTS)
    folder = quantized.in_fp8(source, tmp_path / "fp8", **settings)
    model, base = assert_is_the_same_model(folder, reference := dequantized(folder), slack=1.05)
    assert_has_the_weights_of(reference, model, base, "fp8", model.skeleton.block_linears)


def assert_has_the_weights_of(reference, model, base, format, modules):
    for name in (f"{module}.weight" for module in modules):
        leaf, theirs = fq.tree.named(base)[name], reference.get_parameter(model.skeleton.stock_leaf(name))
        assert format == formats.of(leaf).NAME and leaf.equal(model.skeleton.from_stock(name, theirs.data))


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"], ids=["apart", "stacked and transposed"])
def test_fp8_tiles_may_be_cut_short(family, tmp_path):
    """As in DeepSeek-V3, whose 576 rows are four and a half tiles. transformers cannot decode those."""
    source, tile = families.save(family, tmp_path / "source"), (20, 24)

    def pieces(key, tensor):
        grid = *tensor.shape[:-2], -(-tensor.shape[-2] // tile[0]), -(-tensor.shape[-1] // tile[1])
        scales = torch.rand(grid, generator=torch.Generator().manual_seed(len(key))) + 0.5
        full = scales.repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)
        return tensor.to(torch.float8_e4m3fn), scales, full[..., : tensor.shape[-2], : tensor.shape[-1]]

    def packed(key, x):
        names = key, f"{key}_scale_inv"
        return dict(zip(names, pieces(key, x), strict=False)) if quantized.is_projection(key, x) else {key: x}

    def decoded(key, x):
        return {key: pieces(key, x)[0].float() * pieces(key, x)[2] if quantized.is_projection(key, x) else x}

    folder = quantized.rewritten(source, tmp_path / "fp8", packed, {"quant_method": "fp8", "weight_block_size": tile})
    reference = helpers.stock(quantized.rewritten(source, tmp_path / "dense", decoded, None))
    model, base = assert_is_the_same_model(folder, reference, slack=1.2)
    assert_has_the_weights_of(reference, model, base, "fp8", model.skeleton.block_linears)


def test_mxfp4_experts_keep_their_bits(saved):
    model, base = assert_is_the_same_model(saved["mxfp4"], reference := dequantized(saved["mxfp4"]))
    assert_has_the_weights_of(reference, model, base, "mxfp4", model.skeleton.experts)
    assert "mxfp4" in repr(model) and "nf4" not in repr(model)


@pytest.mark.parametrize("kind", quantized.KINDS)
def test_gradients_equal_those_over_the_decoded_base(kind, saved):
    config = fq.LoraConfig(rank=2, dora=kind == "bitsandbytes")
    plain = fq.load(saved[kind], config, quantize="none", device="cpu")
    assert not any(map(formats.is_quantized, fq.tree.leaves(plain[1])))
    lora = helpers.trained_lora(*plain)
    expected = helpers.gradients(*plain, lora, BATCH)
    for options in {}, {"remat": True, "placement": fq.Placement(cpu_offload=True)}:
        model, base = fq.load(saved[kind], config, device="cpu", **options)
        assert_close(helpers.gradients(model, base, lora, BATCH), expected, 1e-4)
    model, base = fq.load(saved[kind], config, device="cpu")
    assert_close(torch.func.grad(lambda p: fq.loss(model, base, p, BATCH))(lora), expected[1], 1e-4)
    assert all(fq.tree.equal(copy, base) for copy in (base.clone(), base.to("cpu"), fq.tree.copy(base)))


@pytest.mark.parametrize("kind", quantized.KINDS)
def test_a_run_is_planned_resumed_and_merged(kind, saved, flags, tmp_path, cli):
    flags += ["--model", saved[kind], "--optim.schedule", "constant"]
    cli("train", *flags, "--max-steps", 2, "--out", tmp_path / "whole")
    cli("train", *flags, "--max-steps", 1, "--out", run := tmp_path / "run")
    cli("train", "--resume", "--out", run, "--max-steps", 2)
    assert fq.tree.equal(helpers.adapter_file(run), helpers.adapter_file(tmp_path / "whole"))

    model, base = fq.load(saved[kind], device="cpu")
    assert json.loads(cli("plan", "--model", saved[kind], "--json"))["memory_bytes"]["base"] == fq.tree.nbytes(base)
    model, lora = fq.load_adapter(run, model)
    expected = fq.apply(model, base, lora, BATCH)
    assert "quantised values" in cli("export", run, "--format", "merged", "--to", tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    assert_close(helpers.stock_logits(helpers.stock(tmp_path / "merged"), SEQUENCES), expected)
    if kind == "bitsandbytes":
        adapted = peft.PeftModel.from_pretrained(quantized.served(saved[kind]), run / "adapter", is_trainable=True)
        for module in adapted.modules():
            module.training = type(module).__name__ == "Linear4bit"
        assert_close(helpers.stock_logits(adapted, SEQUENCES), expected)


def compressed(*schemes):
    weights = [dict(zip(("type", "num_bits", "group_size"), scheme, strict=True)) for scheme in schemes]
    groups = {f"group_{number}": {"weights": each} for number, each in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "awq"}, "with awq,"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, "with gptq,"),
        ({"bits": 4, "group_size": 128, "desc_act": False}, "with gptq,"),
        ({"quant_method": "exl2", "bits": 4.25}, "with exl2,"),
        ({"quant_method": "hqq"}, "with hqq,"),
        ({"quant_method": "torchao"}, "torchao"),
        ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, "ModelOpt's FP8"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"mlp": {"quant_algo": "NVFP4"}}}, "NVFP4 in mixed"),
        (compressed(("int", 4, 128)), "compressed-tensors' INT4"),
        (compressed(("float", 8, None), ("float", 4, 16)), "compressed-tensors' FP8 and NVFP4"),
        ({"bits": 4, "group_size": 16, "mode": "nvfp4"}, "MLX's NVFP4"),
        ({"weights": "int4"}, "does not name"),
        ({"load_in_8bit": True}, "bitsandbytes' 8-bit"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes' FP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "FP8 of the type E5M2"),
    ],
)
def test_other_kinds_are_refused_by_name(settings, named, tiny, tmp_path):
    folder = quantized.rewritten(tiny, tmp_path / "other", lambda key, x: {key: x}, settings)
    with pytest.raises(fq.UserError, match=f"{named}.*Pass the original model"):
        fq.load(folder)


def test_dense_files_under_a_stale_config_are_an_ordinary_checkpoint(tiny, tmp_path):
    folder = quantized.rewritten(tiny, tmp_path / "stale", lambda key, x: {key: x}, {"quant_method": "fp8"})
    assert fq.tree.equal(fq.load(folder, device="cpu")[1], fq.load(tiny, device="cpu")[1])


@pytest.mark.parametrize(
    ("kind", "ending", "change", "message"),
    [
        ("bitsandbytes", ".nested_absmax", None, "lacks .*nested_absmax"),
        ("bitsandbytes", ".absmax", lambda x: x[:-1], "absmax in .* does not fit"),
        ("bitsandbytes", "up_proj.weight", lambda x: x[:-1], "up_proj.weight in .* does not fit"),
        ("bitsandbytes", "__nf4", lambda x: x[:-1], "cannot be read"),
        ("bitsandbytes", ".nested_absmax", lambda x: x / 0, "not finite"),
        ("fp8", "scale_inv", None, "lacks .*scale_inv"),
        ("fp8", "scale_inv", lambda x: x.repeat(2, 3), "does not fit"),
        ("fp8", "q_proj.weight", lambda x: torch.full_like(x, torch.nan), "not finite"),
        ("mxfp4", "_scales", lambda x: x[:, :-1], "does not fit"),
        ("mxfp4", "_scales", lambda x: torch.full_like(x, 255), "not finite"),
    ],
)
@pytest.mark.parametrize("quantize", ["nf4", "none"])
def test_a_damaged_tensor_is_named(kind, ending, change, message, quantize, saved, tmp_path):
    victim = next(key for key in safetensors.torch.load_file(saved[kind] / hub.SINGLE) if key.endswith(ending))

    def damaged(key, x):
        return {key: x} if key != victim else {key: change(x)} if change else {}

    with pytest.raises(fq.UserError, match=message):
        fq.load(quantized.rewritten(saved[kind], tmp_path / "damaged", damaged, None), quantize=quantize)
