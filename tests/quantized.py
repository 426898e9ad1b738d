"""Tiny quantised checkpoints, written by bitsandbytes' and transformers' code, and their values by the same."""

import json
import shutil
import types

import safetensors.torch
import torch
import transformers

from tests import families

WIDE = {"hidden_size": 192, "intermediate_size": 320}  # so that a weight has several groups, and the last is short
EXPERTS = {"hidden_size": 64, "moe_intermediate_size": 32}


def by_bitsandbytes(source, to, **settings):
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | settings
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = auto_class(source).from_pretrained(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(to)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(to)
    return to


def auto_class(folder):
    sees = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def served(folder, **options):
    """By transformers. In training mode, since bitsandbytes otherwise changes to bfloat16 on some CPUs."""
    model = auto_class(folder).from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", attn_implementation="eager", **options
    )
    for module in model.modules():
        module.training = type(module).__name__ == "Linear4bit"
    return model


def rewritten(source, to, change, settings):
    """A copy in which `change(key, tensor)` gives each tensor's replacements."""
    shutil.copytree(source, to)
    old = safetensors.torch.load_file(source / "model.safetensors")
    new = {name: x.contiguous().clone() for key, tensor in old.items() for name, x in change(key, tensor).items()}
    safetensors.torch.save_file(new, to / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return to


def is_projection(key, tensor):
    return ".layers." in key and tensor.ndim > 1 and not key.endswith(("gate.weight", "router.weight", "bias"))


def tensor_by_tensor(source, to, dense=None, **options):
    """As transformers 4 wrote a mixture, with each expert quantised apart. `dense` gets the same values."""
    from bitsandbytes import functional

    def quantize(tensor):
        return functional.quantize_4bit(tensor, quant_type="nf4", **{"compress_statistics": True} | options)

    def packed(key, tensor):
        if not is_projection(key, tensor):
            return {key: tensor}
        codes, state = quantize(tensor)
        return {key: codes} | {f"{key}.{name}": x for name, x in state.as_dict(packed=True).items()}

    def decoded(key, tensor):
        return {key: functional.dequantize_4bit(*quantize(tensor)) if is_projection(key, tensor) else tensor}

    if dense:
        rewritten(source, dense, decoded, None)
    return rewritten(source, to, packed, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"})


def in_fp8(source, to, tile=(16, 8), **settings):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=tile, **settings)
    quantize = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    return rewritten(
        source, to, lambda key, x: quantize.convert({key: x}) if is_projection(key, x) else {key: x}, config.to_dict()
    )


def in_mxfp4(source, to):
    """With random codes: transformers' own encoder needs a GPU."""
    generator = torch.Generator().manual_seed(0)

    def change(key, tensor):
        if tensor.ndim != 3:
            return {key: tensor}
        grid = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, grid, generator=generator, dtype=torch.uint8)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}

    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return rewritten(source, to, change, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})


def save(kind, folder):
    """One checkpoint of each format."""
    source, to = folder / f"{kind} source", folder / kind
    if kind == "bitsandbytes":
        return by_bitsandbytes(families.save("llama2", source, **WIDE), to)
    if kind == "fp8":
        return in_fp8(families.save("qwen3-moe", source, **EXPERTS), to)
    return in_mxfp4(families.save("gpt-oss", source, hidden_size=64, intermediate_size=96), to)


KINDS = "bitsandbytes", "fp8", "mxfp4"
