"""Distillation: move towards a larger model's whole distribution at each target. The two must share a tokenizer.

fnqlora train --data.path train.jsonl --loss examples/distill.py:distill
"""

import functools

import torch

import fnqlora as fq

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"


@functools.cache
def teacher(device):
    return fq.load(TEACHER, quantize="none", device=device)


def distill(model, base, lora, batch, key):
    assert not len(batch.rows), "target_rows index the logits only if no prefixes are shared"
    with torch.no_grad():
        wanted = fq.apply(*teacher(model.device), None, batch)[batch.target_rows].float().log_softmax(1)
    found = fq.apply(model, base, lora, batch, key)[batch.target_rows].float().log_softmax(1)

    divergence = torch.nn.functional.kl_div(found, wanted, reduction="sum", log_target=True)
    return divergence, len(found), {"agreement": (found.argmax(1) == wanted.argmax(1)).sum()}
