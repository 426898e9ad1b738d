"""Short names for models, with their shapes, so that plans and dry runs need no download."""

from typing import Any, NamedTuple


class Preset(NamedTuple):
    hub_id: str
    config: dict[str, Any]


def _preset(hub_id: str, model_type: str, shape: tuple[int, ...], **settings: Any) -> Preset:
    names = (
        *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
        *("num_key_value_heads", "vocab_size", "max_position_embeddings"),
    )
    usual = {"model_type": model_type, "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
    return Preset(hub_id, usual | dict(zip(names, shape, strict=True)) | settings)


_LLAMA3 = {"rope_theta": 500_000.0, "bos_token_id": 128_000, "eos_token_id": 128_009}
_LLAMA31 = _LLAMA3 | {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
}
_TIED = {"tie_word_embeddings": True}

# fmt: off
PRESETS = {  # layers, width, MLP width, heads, key heads, vocabulary, context
    "smollm2-135m": _preset("HuggingFaceTB/SmolLM2-135M-Instruct", "llama",
                            (30, 576, 1536, 9, 3, 49_152, 8192), rope_theta=100_000.0, **_TIED),
    "llama2-7b": _preset("meta-llama/Llama-2-7b-hf", "llama", (32, 4096, 11_008, 32, 32, 32_000, 4096)),
    "llama2-13b": _preset("meta-llama/Llama-2-13b-hf", "llama", (40, 5120, 13_824, 40, 40, 32_000, 4096)),
    "llama3-8b": _preset("meta-llama/Meta-Llama-3-8B-Instruct", "llama",
                         (32, 4096, 14_336, 32, 8, 128_256, 8192), **_LLAMA3),
    "llama3.1-8b": _preset("meta-llama/Llama-3.1-8B-Instruct", "llama",
                           (32, 4096, 14_336, 32, 8, 128_256, 131_072), **_LLAMA31),
    "llama3.1-70b": _preset("meta-llama/Llama-3.1-70B-Instruct", "llama",
                            (80, 8192, 28_672, 64, 8, 128_256, 131_072), **_LLAMA31),
    "mistral-7b": _preset("mistralai/Mistral-7B-v0.1", "mistral",
                          (32, 4096, 14_336, 32, 8, 32_000, 32_768), sliding_window=4096),
    "gemma-2b": _preset("google/gemma-2b", "gemma",
                        (18, 2048, 16_384, 8, 1, 256_000, 8192), head_dim=256, rms_norm_eps=1e-6, **_TIED),
    "phi3-mini": _preset("microsoft/Phi-3-mini-4k-instruct", "phi3",
                         (32, 3072, 8192, 32, 32, 32_064, 4096), sliding_window=2047),
    "qwen2-0.5b": _preset("Qwen/Qwen2-0.5B", "qwen2",
                          (24, 896, 4864, 14, 2, 151_936, 131_072), rope_theta=1e6, rms_norm_eps=1e-6, **_TIED),
}
# fmt: on
