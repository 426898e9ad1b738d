"""Deciding how an architecture can be run correctly.

One that the tests do not cover is built in miniature, with random weights and a random adapter, and our
forward pass is compared with transformers' own. That shows an unknown head, state that leaks between
packed examples, attention that we do not reproduce, and a weight that is read past its adapter.
"""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from fnqlora.core import attend, families, skeleton, tree
from fnqlora.core.batch import pack
from fnqlora.core.forward import apply
from fnqlora.core.layers import Linear
from fnqlora.core.lora_config import LoraConfig
from fnqlora.core.model import Model
from fnqlora.ops import formats

_VOCABULARY, _LENGTHS = 96, (11, 7)
_ALWAYS = {"vocab_size": _VOCABULARY, "vocab_size_per_layer_input": _VOCABULARY, "pad_token_id": 0}
_ALWAYS |= dict.fromkeys(("sliding_window", "attention_chunk_size", "window_size"), 4)
_ALWAYS |= dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner"), 64)


def choose_attention(config: Any) -> str:
    """Our packed attention if that gives transformers' logits, else one of its own, an example a row."""
    skeleton.check_dense(config)
    text = config.get_text_config()
    bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or getattr(text, "is_causal", True) is False:
        raise skeleton.refusal(config, "its attention is not causal")
    if family := families.of(config):
        return attend.NAME if family.packed else "sdpa"

    reason = ""
    for narrow in True, False:
        try:
            small = _miniature(config, narrow)
            with torch.no_grad():
                return _compare(small)
        except skeleton.UserError:
            raise
        except Exception as error:  # transformers' code, on a config that we changed blindly
            reason = f"it could not be checked against transformers' forward pass ({error!r:.200})"
    raise skeleton.refusal(config, reason)


def _miniature(config: Any, narrow: bool) -> Any:
    """With `narrow`, all the layers and two heads. Without, a few layers at their true width."""
    text = copy.deepcopy(config.get_text_config())
    changes = dict(_ALWAYS)
    if narrow:
        heads = text.num_attention_heads
        changes |= {"hidden_size": 2 * (text.hidden_size // heads), "num_attention_heads": 2}
        changes["num_key_value_heads"] = 2 if getattr(text, "num_key_value_heads", None) == heads else 1
    else:
        kinds = list(getattr(text, "layer_types", None) or [None, None])
        changes["num_hidden_layers"] = count = max(2, 1 + max(map(kinds.index, kinds)))
        changes["layer_types"] = kinds[:count]  # type: ignore[assignment]
    for name, value in changes.items():
        if getattr(text, name, None):
            with contextlib.suppress(AttributeError):  # derived from the others
                setattr(text, name, value)
    return text


def _compare(config: Any) -> str:
    generator = torch.Generator().manual_seed(0)
    stock: Any = skeleton.stock_model(config, "eager", torch.float32)
    for p in stock.parameters():
        noise = torch.randn(p.shape, generator=generator)
        p.copy_(noise * p.shape[-1] ** -0.5 if p.ndim > 1 else 0.5 + 0.1 * noise)
    stock.get_output_embeddings().weight.mul_(8)  # large logits, so that a soft cap shows
    weights = {name: x.clone() for name, x in stock.state_dict().items()}
    examples = [torch.randint(1, _VOCABULARY, (n,), generator=generator) for n in _LENGTHS]
    stock(examples[0][None], use_cache=False)  # a miniature that cannot run is no verdict on the architecture

    failure = "its logits differ from transformers' own"
    for attention in attend.NAME, "sdpa", "eager":
        try:
            bones = skeleton.build(config, attention, torch.float32, torch.device("cpu"))
            model = Model("miniature", bones, LoraConfig(rank=2), "nf4", torch.device("cpu"), torch.float32)
            base, lora = _trees(model, weights, stock, generator)
            ours = apply(model, tree.nest(base), tree.nest(lora), pack(examples))
        except Exception as error:  # transformers' code, around modules that it was not written for
            failure = f"it does not run with quantised layers ({error!r:.200})"
            continue
        theirs = torch.cat([stock(example[None], use_cache=False).logits[0] for example in examples])
        if (ours - theirs).norm() <= 1e-3 * theirs.norm():
            return attention
        failure = "its head or its layers give other logits here than in transformers"
    raise skeleton.refusal(config, failure)


def _trees(
    model: Model, weights: dict[str, Tensor], stock: Any, generator: torch.Generator
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A base and an adapter for `model`. `stock` is given the weights that they amount to."""
    base = {name: weights[name] for name in model.skeleton.shapes}
    lora = {name: 0.05 * torch.randn(x.shape, generator=generator) for name, x in model.lora_shapes.items()}
    modules = model.skeleton.adaptable
    for name in model.targets:
        leaf, module = f"{name}.weight", modules[name]
        flip = isinstance(module, Linear) and module.transposed
        base[leaf] = formats.of(model.base_shapes[leaf]).encode(base[leaf].T if flip else base[leaf], model.dtype)
        merged = formats.dequantize(base[leaf]) + model.lora.scale * lora[f"{name}.lora_B"] @ lora[f"{name}.lora_A"]
        stock.get_parameter(leaf).copy_(merged.T if flip else merged)
    return base, lora
