"""What the host does with a step's logits, for the sequences that ask: constraints, and log-probabilities.

It comes after the step, which is therefore recorded in one way for all.
"""

import numpy as np
import torch
from torch import Tensor

from fnqlora.core.generation.prompt_pass import upload
from fnqlora.core.generation.rows import Needs, Rows
from fnqlora.core.generation.sequence import Logprob, Sequence


def revised(rows: Rows, logits: Tensor, sequences: list[Sequence], tokens: list[int]) -> list[int]:
    """The step's `tokens`, with those of constrained sequences chosen again. Rows have to be loaded anew afterwards."""
    if masks := {i: s.allowed(s.new) for i, s in enumerate(sequences) if s.allowed}:
        constrained = [sequences[i] for i in masks]
        forbidden = torch.from_numpy(~np.stack(list(masks.values()))).to(logits.device)
        masked = logits[upload(list(masks), logits.device)].masked_fill_(forbidden, -torch.inf)
        rows.mark_seen(constrained)  # without the token that is taken back
        rows.load(constrained)
        again = dict(zip(masks, rows.choose(masked, Needs.of(constrained)).tolist(), strict=True))
        tokens = [again.get(i, token) for i, token in enumerate(tokens)]
    for i, sequence in enumerate(sequences):
        if sequence.alternatives is not None:
            logprobs = logits[i].float().log_softmax(0)
            values, likeliest = logprobs.topk(min(sequence.alternatives, len(logprobs)))
            pairs = list(zip(likeliest.tolist(), values.tolist(), strict=True))
            sequence.logprobs.append(Logprob(float(logprobs[tokens[i]]), pairs))
    return tokens
