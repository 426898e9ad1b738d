"""ORPO (Hong et al., 2024): learn the chosen reply and raise its odds over the rejected one's, with no reference.

fnqlora train --data.path pairs.jsonl --loss examples/orpo.py:orpo --share-prefixes on
"""

import torch

import fnqlora as fq

BETA = 0.1


def orpo(model, base, lora, batch, key):
    assert torch.equal(batch.groups[::2], batch.groups[1::2]), "ORPO needs rows with chosen and rejected"
    sums = fq.example_logprobs(model, base, lora, batch, key)
    counts = torch.bincount(batch.target_examples).to(sums.device)
    logprobs = (sums / counts).clamp(max=-1e-6)  # a token's mean. Certainty would have infinite odds.
    log_odds = logprobs - torch.log(-torch.expm1(logprobs))

    chosen = logprobs[::2]  # each pair is its chosen reply, then its rejected one
    margins = log_odds[::2] - log_odds[1::2]
    losses = -chosen - BETA * torch.nn.functional.logsigmoid(margins)
    return losses.sum(), len(losses), {"nll": -chosen.sum(), "accuracy": (margins > 0).sum()}
