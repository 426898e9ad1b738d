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
LINEAR = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
LINEAR |= {"linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Twelve experts, since files number them past 9, and a width of which two do not make the hidden size.
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 2}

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
    "gemma4-moe": (
        "gemma4_text",
        GEMMA
        | {"layer_types": ALTERNATING, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3.5": ("qwen3_5_text", LINEAR),
    "granite": (
        "granite",
        {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    ),
}
MIXTURES = {
    "mixtral": ("mixtral", LOCAL_EXPERTS | {"sliding_window": 6}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 40}),
    "granite-moe": ("granitemoe", LOCAL_EXPERTS | FAMILIES["granite"][1] | {"tie_word_embeddings": True}),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | GEMMA | {"swiglu_limit": 1.0}),
    "deepseek-v3": (
        "deepseek_v3",
        {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_group": 3, "topk_group": 2}
        | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 16}
        | {"q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
    ),
}
FAMILIES |= MIXTURES
# These go through the check at load.
OTHERS = {
    "cohere": ("cohere", {"logit_scale": 0.25}),
    "gpt2": ("gpt2", {}),
    "phi": ("phi", {}),
    "olmo2": ("olmo2", {}),
    "bloom": ("bloom", {}),
    "qwen3-next": ("qwen3_next", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 40}),
    "gemma3n": (
        "gemma3n_text",
        GEMMA
        | {"num_hidden_layers": 4, "layer_types": ALTERNATING * 2, "num_kv_shared_layers": 2, "laurel_rank": 4}
        | {
            "vocab_size_per_layer_input": 259,
            "hidden_size_per_layer_input": 8,
            "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
        },
    ),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
}
if "qwen4_text" in transformers.CONFIG_MAPPING:
    INDEXED = {"layer_types": ["linear_attention", "indexed_attention"], "indexer_budget": 8, "indexer_head_dim": 32}
    OTHERS["qwen4"] = "qwen4_text", LINEAR | INDEXED | {"hc_lowrank": 8}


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
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.normal_(0, 0.1)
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
    kind = transformers.Qwen3_5MoeConfig if name in MIXTURES else transformers.Qwen3_5Config
    return kind(text_config=config_of(name).to_dict(), vision_config=vision)
