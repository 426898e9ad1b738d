"""Tiny checkpoints of each architecture, saved by transformers, with norm weights that are not the defaults."""

import json

import torch
import transformers

import fnqlora as fq

SMALL = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.5, 3.0, 6.0, 9.0]}
GEMMA = {"head_dim": 8, "sliding_window": 6}
ALTERNATING = ["sliding_attention", "full_attention"]

# Examples in the tests have 2 to 20 tokens: on both sides of the windows, and of long RoPE's switch.
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3.1": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "llama3.1-old-spelling": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}}),
    "llama-dynamic-rope": (
        "llama",
        {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 6}),
    "phi3": ("phi3", {"sliding_window": 6}),
    "phi3-long-rope": ("phi3", {"original_max_position_embeddings": 16, "rope_parameters": LONG}),
    "gemma": ("gemma", {"head_dim": 16, "num_key_value_heads": 1}),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    ),
    "gemma3": ("gemma3_text", GEMMA | {"layer_types": ALTERNATING}),
    "gemma4": (
        "gemma4_text",
        GEMMA
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING * 2, "num_kv_shared_layers": 2, "global_head_dim": 16}
        | {"vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 8, "final_logit_softcapping": 3.0},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3.5": (
        "qwen3_5_text",
        {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
        | {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "granite": (
        "granite",
        {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    ),
}
# These go through the check at load.
OTHERS = {
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {}),
    "olmo2": ("olmo2", {}),
    "bloom": ("bloom", {}),
}


def config_of(name, **changes):
    kind, settings = (FAMILIES | OTHERS)[name]
    return transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SMALL | settings | changes)))


def save(name, folder, **changes):
    save_config(config_of(name, **changes), folder)
    if name.endswith("old-spelling"):
        config = json.loads((folder / "config.json").read_text())
        rope = config.pop("rope_parameters")
        (folder / "config.json").write_text(
            json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
        )
    return folder


def save_config(config, folder, dtype=torch.float32, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for p in model.parameters():
            p.data = torch.randn_like(p) * p.shape[-1] ** -0.5 if p.ndim > 1 else p + 0.2 * torch.randn_like(p)
    model.to(dtype).save_pretrained(folder, **options)
    fq.testing.tiny_tokenizer().save_pretrained(folder)
    return folder


def multimodal(name):
    """The config of a text model inside a checkpoint that also sees."""
    vision = {"hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    if name == "smolvlm":
        return transformers.Idefics3Config(text_config=config_of("llama2"), vision_config=vision, pad_token_id=0)
    if name == "gemma3":
        return transformers.Gemma3Config(text_config=config_of(name), vision_config=vision, mm_tokens_per_image=4)
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
    return transformers.Qwen3_5Config(text_config=config_of(name).to_dict(), vision_config=vision)
