"""A config that is small enough to run at every load, with its features in effect on a few tokens."""

import contextlib
import copy
from typing import Any

import transformers

from fnqlora.models import families

VOCABULARY = 96
# The most that a setting may be, for the names that families have given it.
_LIMITS = {
    VOCABULARY: ("vocab_size", "vocab_size_per_layer_input"),
    VOCABULARY - 6: ("unpadded_vocab_size",),
    4: ("sliding_window", "attention_chunk_size", "window_size", "index_topk", "indexer_budget"),
    8: ("chunk_size", "mamba_chunk_size", "mamba_d_state", "ssm_state_size", "state_size", *families.EXPERT_COUNTS),
    64: (
        *("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner", "q_lora_rank", "kv_lora_rank", "hc_lowrank"),
        *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
        *("expert_ffn_hidden_size", "moe_shared_expert_intermediate_size", "dense_intermediate_size"),
    ),
    2: (
        *("num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk", "n_group", "n_groups", "zero_expert_num"),
        *("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads", "mamba_num_heads"),
    ),
    1: ("topk_group",),
}


def of(config: Any, narrow: bool) -> Any:
    """With `narrow`, all the layers and two heads. Without, a few layers at their true width."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    changes = {name: _at_most(_setting(text, name), limit) for limit, names in _LIMITS.items() for name in names}
    changes["pad_token_id"] = 0
    if narrow:
        heads = text.num_attention_heads
        changes |= {"hidden_size": 2 * (text.hidden_size // heads), "num_attention_heads": 2}
        changes["num_key_value_heads"] = 2 if getattr(text, "num_key_value_heads", None) == heads else 1
        changes |= {"mamba_n_heads": 2, "mamba_d_head": changes["hidden_size"] * getattr(text, "mamba_expand", 0) // 2}
        changes["mamba_d_ssm"] = 2 * changes["mamba_d_head"]
    else:
        kinds = list(getattr(text, "layer_types", None) or [None, None])
        changes["num_hidden_layers"] = count = max(2, 1 + max(map(kinds.index, kinds)))
        changes["layer_types"] = kinds[:count]
    for name, value in changes.items():
        if _setting(text, name):
            with contextlib.suppress(AttributeError):  # derived from the others
                setattr(text, name, value)
    return text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else config


def _setting(config: Any, name: str) -> Any:
    try:
        return getattr(config, name, None)
    except Exception:  # transformers refuses to give one value of a setting that differs from layer to layer.
        return None


def _at_most(value: Any, limit: int) -> Any:
    """Some settings are lists, with a value for each layer."""
    if isinstance(value, list):
        return [_at_most(each, limit) for each in value]
    return min(value, limit) if isinstance(value, int) else value
