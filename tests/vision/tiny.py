"""Tiny checkpoints that see, each with transformers' processor for its family, and pictures to show them."""

import json

import numpy as np
import PIL.Image
import torch
import transformers

import fnqlora as fq
from fnqlora.data.images.processor import Processor
from tests import families

TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}:{% for part in turn.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text | trim }}{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4}
QWEN_TOWER |= {"out_hidden_size": 32}
QWEN = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"
QWEN_PIXELS = "Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}
SQUARE = {"height": 16, "width": 16}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
SMOL = "<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", "<video>"
IMAGE = 260  # Each family's second added token is its placeholder.


def _text(kind, **settings):
    return families.SMALL | settings | {"model_type": kind, "vocab_size": 272}


def _axes(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections), **more}}


def _like(name, **changes):
    kind, settings = families.FAMILIES[name]
    return _text(kind, **settings | changes)


def _qwen(kind, processor, text, **tower):
    config = {"text_config": text, "vision_config": QWEN_TOWER | tower, "vision_start_token_id": 259}
    return kind, config | {"video_token_id": 262}, QWEN, "".join(QWEN[:3]), *QWEN_PIXELS, processor, {}


def _smol(kind, name):
    config = {"text_config": _text("llama"), "vision_config": TOWER | {"image_size": 16}, "pad_token_id": 0}
    return kind, config, SMOL, "<image>", name, TILES, name, {"image_seq_len": 4}


def _gemma4(two_way):
    text = _like("gemma4", use_bidirectional_attention=two_way, vocab_size_per_layer_input=272)
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 160}
    config = {"text_config": text, "vision_config": tower | {"use_clipped_linears": True, "standardize": True}}
    pixels = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return "gemma4", config, ("<|image>", "<|image|>", "<image|>"), "<|image|>", "Gemma4", pixels, "Gemma4", {}


DEEP = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
# The type, its config, the added tokens, what a template writes, and both processors with their settings.
SEEING = {
    "idefics3": _smol("idefics3", "Idefics3"),
    "smolvlm": _smol("smolvlm", "SmolVLM"),
    "llava": (
        "llava",
        {"text_config": _text("llama"), "vision_config": TOWER | {"model_type": "clip_vision_model", "image_size": 16}},
        ("<unused>", "<image>"),
        "<image>\n",
        *("CLIP", {"size": {"shortest_edge": 16}, "crop_size": SQUARE}),
        *("Llava", {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}),
    ),
    "mistral3": (
        "mistral3",
        {"text_config": _text("mistral"), "vision_config": TOWER | {"model_type": "pixtral", "image_size": 32}},
        ("[IMG_BREAK]", "[IMG]", "[IMG_END]"),
        "[IMG]",
        *("Pixtral", {"size": {"longest_edge": 32}, "patch_size": {"height": 4, "width": 4}}),
        *("Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    ),
    "gemma3": (
        "gemma3",
        {"text_config": _like("gemma3"), "vision_config": TOWER | {"image_size": 16, "vision_use_head": False}}
        | {"mm_tokens_per_image": 16},
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        "<start_of_image>",
        *("Gemma3", {"size": SQUARE}, "Gemma3", {"image_seq_length": 16}),
    ),
    "gemma4": _gemma4("vision"),
    "gemma4-causal": _gemma4(None),
    "qwen2-vl": _qwen("qwen2_vl", "Qwen2VL", _text("qwen2_vl_text", **_axes(2, 1, 1)), embed_dim=16, hidden_size=32),
    "qwen2.5-vl": _qwen(
        "qwen2_5_vl",
        "Qwen2_5_VL",
        _text("qwen2_5_vl_text", **_axes(2, 1, 1)),
        window_size=16,
        fullatt_block_indexes=[1],
    ),
    "qwen3-vl": _qwen("qwen3_vl", "Qwen3VL", _text("qwen3_vl_text", head_dim=16, **_axes(4, 2, 2)), **DEEP),
    "qwen3-vl-moe": _qwen(
        "qwen3_vl_moe", "Qwen3VL", _text("qwen3_vl_moe_text", head_dim=16, **families.EXPERTS, **_axes(4, 2, 2)), **DEEP
    ),
    "qwen3.5": _qwen("qwen3_5", "Qwen3VL", _like("qwen3.5", **_axes(2, 1, 1)), num_position_embeddings=16),
    "qwen3.5-moe": _qwen("qwen3_5_moe", "Qwen3VL", _like("qwen3.5-moe", **_axes(2, 1, 1)), num_position_embeddings=16),
}


def save(name, folder):
    kind, settings, tokens, mark, for_images, pixels, processor, own = SEEING[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    config.image_token_id = IMAGE
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for p in model.parameters():
            p.data = torch.randn_like(p) * p[0].numel() ** -0.5 if p.ndim > 1 else p + 0.2 * torch.randn_like(p)
        for key, buffer in model.named_buffers():
            if key.endswith(("put_max", "std_scale", "std_bias")):
                buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)

    tokenizer = fq.testing.tiny_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", mark)
    tokenizer.save_pretrained(folder)
    if kind.startswith("gemma"):
        stored = json.loads((folder / "tokenizer_config.json").read_text())
        stored["extra_special_tokens"] = dict(zip(("boi_token", "image_token", "eoi_token"), tokens, strict=True))
        stored["extra_special_tokens"] |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<pad>")
        (folder / "tokenizer_config.json").write_text(json.dumps(stored))
    pixels = pixels | {"image_processor_type": f"{for_images}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(own | {"processor_class": f"{processor}Processor"}))
    return folder


def picture(seed, size=(24, 24)):
    pixels = np.random.RandomState(seed).randint(0, 256, (3, 3, 3), np.uint8)
    return PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BILINEAR)


def turn(role, *content):
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content]
    return {"role": role, "content": parts}


def stock_inputs(folder, messages, prompt=False, **keywords):
    """What transformers' processor makes of a whole conversation."""
    processor = Processor(fq.load_tokenizer(folder), {})._stock
    images = [part["image"] for each in messages for part in each["content"] if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
    return dict(processor(text=[text], images=[images] if images else None, return_tensors="pt", **keywords))
