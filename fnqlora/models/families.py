"""What is special about a family of models. No other module looks at a model's type or a class's name.

The tested families have a row in `FAMILIES`. Any other goes through the probe, and keeps transformers' own modules.
"""

import re
from collections.abc import Mapping, MutableMapping
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import GradientCheckpointingLayer
from transformers.activations import ACT2CLS
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from fnqlora.ops import rowwise


class Family(NamedTuple):
    float16: bool = False  # whether its released models' activations stay within float16's range
    norm_offset: float = 0.0  # what its RMS norms add to their weights
    plain_attention: bool = True  # projections, perhaps norms of q and k, RoPE, attention and a projection
    window_in_config: bool = False  # every layer slides by the config's window; otherwise each says if it does


FAMILIES = {  # by the model_type of the text model
    "llama": Family(float16=True),
    "mistral": Family(float16=True, window_in_config=True),
    "phi3": Family(float16=True, window_in_config=True),
    "qwen2": Family(float16=True),
    "qwen3": Family(float16=True),
    "granite": Family(float16=True),
    "gemma": Family(float16=True, norm_offset=1.0),
    "gemma2": Family(norm_offset=1.0),
    "gemma3_text": Family(norm_offset=1.0),
    "gemma4_text": Family(plain_attention=False),
    "qwen3_5_text": Family(norm_offset=1.0, plain_attention=False),
    "mixtral": Family(float16=True, window_in_config=True),
    "qwen3_moe": Family(),
    "qwen3_5_moe_text": Family(norm_offset=1.0, plain_attention=False),
    "granitemoe": Family(float16=True),
    "gpt_oss": Family(plain_attention=False),
    "deepseek_v3": Family(plain_attention=False),
    "ministral3": Family(plain_attention=False),
    "qwen2_vl_text": Family(plain_attention=False),
    "qwen2_5_vl_text": Family(plain_attention=False),
    "qwen3_vl_text": Family(),
    "qwen3_vl_moe_text": Family(),
}
# Those that are tested with images, by the whole model's type. Any other may treat an image's tokens in its own way.
_WITH_POSITION_AXES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
SEEING = ("idefics3", "smolvlm", "llava", "mistral3", "gemma3", "gemma4", *_WITH_POSITION_AXES)
# Where checkpoints put the text model and its head, a multimodal one's especially.
BACKBONE_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.", "")
HEAD_PREFIXES = ("language_model.lm_head.", "embed_out.")
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ROUTERS = ("gate", "router", "shared_expert_gate")  # the names that they have beside the experts


def of(config: Any) -> Family | None:
    return FAMILIES.get(config.get_text_config().model_type)


def tolerates_float16(config: Any) -> bool:
    return (of(config) or Family()).float16


def unsupported(config: Any) -> str | None:
    """Why the config alone rules the model out, if it does."""
    text = config.get_text_config()
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return "its attention is not causal" if bidirectional or getattr(text, "is_causal", True) is False else None


def why_blind(config: Any) -> str | None:
    """Why it cannot be given images, if it cannot."""
    if getattr(config, "vision_config", None) is None:
        return "it has no vision tower. Pass a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct"
    if config.model_type not in SEEING or of(config) is None:
        kinds = f"{config.model_type!r} around {config.get_text_config().model_type!r}"
        return f"how {kinds} treats them has not been tested. Pass one of the types {', '.join(SEEING)}"
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if has_position_axes(config) and rope.get("rope_type") in ("dynamic", "longrope"):
        return "its RoPE has several axes, and follows the length too. Pass a model with another rope_type"
    return None


def has_position_axes(config: Any) -> bool:
    """Whether an image's tokens have positions in time, height and width."""
    return config.model_type in _WITH_POSITION_AXES


def two_way_layers(config: Any) -> Literal["all", "sliding"] | None:
    """Those in which an image's tokens all see each other."""
    if config.model_type == "gemma4" and config.get_text_config().use_bidirectional_attention == "vision":
        return "sliding"
    return "all" if config.model_type == "gemma3" else None


def values_of_a_patch(config: Any) -> int:
    """Among the pixels that the processor gives. Qwen's repeats an image, as if it were frames."""
    return 3 * config.vision_config.patch_size**2 * getattr(config.vision_config, "temporal_patch_size", 1)


def is_for_sound(name: str) -> bool:
    return "audio" in name


def is_block(module: nn.Module) -> bool:
    return isinstance(module, GradientCheckpointingLayer)


def is_mixture(config: Any) -> bool:
    text = config.get_text_config()
    sections = text, getattr(text, "ffn_config", None)
    return any(getattr(section, name, None) not in (None, 0, 1) for section in sections for name in EXPERT_COUNTS)


def makes_keys(name: str) -> bool:
    """Whether a linear layer's outputs are a token's keys, or about as many."""
    return name.endswith((".k_proj", ".kv_b_proj"))


def may_have_a_draft(config: Any) -> bool:
    """Whether llama.cpp expects layers that draft further tokens. They are not adapted, and some copies lack them."""
    return config.get_text_config().model_type in ("qwen3_5_text", "qwen3_5_moe_text")


def selects_keys(config: Any) -> bool:
    """Whether an indexer chooses each query's keys, and keeps to the examples' bounds if it is told them."""
    return config.get_text_config().model_type in ("qwen4_text", "qwen4_moe_text")


def logit_scale(config: Any) -> float:
    """Cohere multiplies its logits, and Granite divides them."""
    text = config.get_text_config()
    return (getattr(text, "logit_scale", None) or 1.0) / getattr(text, "logits_scaling", 1.0)


def logit_softcap(config: Any) -> float:
    text = config.get_text_config()
    return float(getattr(text, "final_logit_softcapping", None) or getattr(text, "logits_soft_cap", None) or 0)


def shared_between_blocks(kwargs: Mapping[str, Any]) -> dict[str, MutableMapping[Any, Any]]:
    """Those of a block's arguments that it changes for later blocks, as Gemma 4 does to hand on keys and values."""
    return {k: v for k, v in kwargs.items() if k.startswith("shared_") and isinstance(v, MutableMapping)}


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "FalconLinear"


def is_read_directly(name: str) -> bool:
    """Small linear layers whose weight transformers may use without calling them. They stay as they are."""
    return name.rpartition(".")[2] in ("dt_proj", "prediction_coefs", "correction_coefs")


def takes_the_models_dtype(leaf: str) -> bool:
    """MiniMax works these buffers out from integers, so transformers has them in the dtype that it loads in."""
    return leaf.rpartition(".")[2] in ("slope_rate", "query_decay", "key_decay", "diagonal_decay")


def is_refused_by_peft(config: Any, module: str) -> bool:
    mamba = config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
    return mamba and module.endswith(".out_proj")


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's, whose weight is (in, out)."""
    return type(module).__name__ == "Conv1D"


def is_embedding(module: nn.Module) -> bool:
    return type(module) is nn.Embedding or (isinstance(module, nn.Embedding) and "Scaled" in type(module).__name__)


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("RMSNorm") and hasattr(module, "weight")


def bitsandbytes_replaces(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed_linear(module)


def is_one_expert(name: str) -> bool:
    """Whether a linear layer belongs to an expert that is a module of its own."""
    return ".experts." in name


def is_tokenwise_mlp(module: Any) -> bool:
    plain = type(module).__name__.endswith("MLP") and module.forward.__code__.co_argcount == 2
    return plain and not hasattr(module, "experts")


def activation_name(mlp: Any) -> str | None:
    """The name of an MLP's or the experts' activation, if there is a kernel for it."""
    stock = getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)
    return next((name for name in rowwise.ACTIVATIONS if type(stock) is ACT2CLS[name]), None)


def is_experts(module: nn.Module) -> bool:
    """Whether it has transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def names_experts(leaf: str) -> bool:
    return bool(re.search(r"\.(experts|input_linear)\.", leaf))


def routers(module: nn.Module) -> dict[str, nn.Module]:
    """If the module has experts, the modules whose matrices choose and weigh them, by path."""
    if not isinstance(getattr(module, "experts", None), nn.Module):
        return {}
    named = [(name, child) for name, child in module.named_children() if name in _ROUTERS]
    inside = (pair for name, child in named for pair in child.named_modules(prefix=name))
    return {path: m for path, m in inside if getattr(getattr(m, "weight", None), "ndim", 0) == 2}


def chooses_experts(router: str) -> bool:
    """By the name of one of those, or of a layer that is read directly."""
    return not {"gate", "router"}.isdisjoint(router.split("."))


def load_balancing(text_config: Any) -> float:
    """The weight of that loss. Families that balance in another way, as DeepSeek-V3 does, name none."""
    has_the_loss = hasattr(text_config, "output_router_logits") and hasattr(text_config, "num_experts_per_tok")
    return float(getattr(text_config, "router_aux_loss_coef", None) or 0) if has_the_loss else 0.0


def is_gated_delta_net(module: nn.Module) -> bool:
    """Qwen3-Next's linear attention, as its successors have it too."""
    fused_inputs = hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")
    return type(module).__name__.endswith("GatedDeltaNet") and fused_inputs


def rope_follows_length(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))  # one kind, or one for each type of layer
    return "dynamic" in kinds or "longrope" in kinds


def rope_switch(config: Any) -> int | None:
    """The length at which long RoPE changes its frequencies."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] + 1 if rope.get("rope_type") == "longrope" else None


def unknown_rope(config: Any) -> str | None:
    """A kind of RoPE that transformers cannot compute. A config has one kind, or one for each type of layer."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = (section.get("rope_type", "default") for section in (rope, *rope.values()) if isinstance(section, dict))
    return next((kind for kind in kinds if kind != "default" and kind not in ROPE_INIT_FUNCTIONS), None)


def context(config: Any) -> int | None:
    """The most tokens that the model was made for. A recurrent one may name none."""
    text = config.get_text_config()
    tokens = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if tokens and rope.get("rope_type") == "yarn":  # Some configs leave it at the length before YaRN.
        return max(tokens, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or 0)))
    return tokens if tokens and tokens > 0 else None


def position_limit(config: Any, backbone: nn.Module) -> int | None:
    """How many positions the model has, if it looks them up in a table."""
    tables = (*backbone.named_parameters(), *backbone.named_buffers())
    looked_up = any(x.ndim == 2 and re.search(r"\bwpe\b|posit|pos_enc", name) for name, x in tables)
    return context(config) if looked_up or config.get_text_config().model_type == "mpt" else None
