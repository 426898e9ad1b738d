"""How far other bases' predictions are from the original's."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fnqlora.core import forward
from fnqlora.core.batch import Batch
from fnqlora.io.load.weights import Weights
from fnqlora.models import backbone, head, seam
from fnqlora.models.model import Model
from fnqlora.quantizer.streaming import StreamedBase

_LOGITS = 2**22  # at once


@torch.no_grad()
def kl_divergences(models: Sequence[tuple[Model, Weights]], batch: Batch, advance: Callable[[], None]) -> list[float]:
    """For each later model, the mean KL divergence of its predictions of the batch's targets. They share a head."""
    model, hidden = models[0][0], []
    tokens, positions, rows = (x.to(model.device) for x in (batch.tokens, batch.positions, batch.target_rows))
    bound_models = [seam.Values(variant, StreamedBase(variant, weights), {}, {}) for variant, weights in models]
    for values in bound_models:
        hidden.append(
            backbone.hidden_states(values, tokens, positions, forward.layout_of(model, batch), batch.images)[rows]
        )
        advance()

    def from_head(weights: Mapping[str, Tensor]) -> Tensor:
        tensors, sums = seam.bind(bound_models[0], model.skeleton.head, weights), []
        for piece in torch.stack(hidden).split(max(16, _LOGITS // model.vocab_size), 1):
            logprobs = head.logits(model, tensors, piece.flatten(0, 1)).log_softmax(1).unflatten(0, piece.shape[:2])
            sums.append((logprobs[0].exp() * (logprobs[0] - logprobs[1:])).sum((1, 2)))
        return torch.stack(sums).sum(0) / len(rows)

    return bound_models[0].base.use(model.skeleton.head.name, from_head).tolist()
