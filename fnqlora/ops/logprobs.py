"""Target log-probabilities under a frozen head, in tiles, without tokens x vocabulary logits.

Each log-probability depends on its own hidden state alone, so the forward pass also works out that
derivative, `W[target] - softmax @ W`. Backward only scales it: two matmuls in all, where recomputing
the logits would take three. The softmax is accumulated over tiles of the vocabulary.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fnqlora.ops import formats
from fnqlora.ops.backend import Backend, from_key
from fnqlora.ops.custom import in_backward, loop_over_batch, traced


def tile_shape(device: torch.device, tokens: int) -> tuple[int, int]:
    """The most tokens and vocabulary entries whose logits exist at once.

    A CPU's tile stays in cache. A GPU's is as wide as its memory allows, since each costs two dozen launches.
    """
    if device.type == "cpu":
        return 1024, 2048
    return 4096, 8192 * max(1, 4096 // max(tokens, 1))


def finish_logits(logits: Tensor, scale: float, softcap: float) -> Tensor:
    """What some heads do after the matmul."""
    logits = logits if scale == 1 else logits * scale
    return (logits / softcap).tanh() * softcap if softcap else logits


def target_logprobs(
    backend: Backend, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float, softcap: float
) -> Tensor:
    """`log_softmax(finish_logits(hidden @ weight.T + bias))` at `targets`, in float32."""
    op = _logprobs_op if traced(hidden) else _logprobs
    return _Logprobs.apply(op, hidden, weight, bias, targets, backend.key, scale, softcap, torch.is_grad_enabled())[0]


def _logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
    key: str, scale: float, softcap: float, derive: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    backend = from_key(key)
    logprobs, slopes = _allocate(hidden, derive)
    rows, columns = tile_shape(hidden.device, len(hidden))
    for i in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
        h, target, slope = hidden[i].to(weight.dtype), targets[i, None], slopes[i].zero_()
        running = Softmax.before(target)
        for start in range(0, len(weight), columns):
            w = weight[start : start + columns]
            tile = [(backend.as_multiplied(formats.frozen(w), len(w), w.shape[1], w.dtype), len(w))]
            logits = backend.matmul(h, tile)
            logits = logits if bias is None else logits.float() + bias[start : start + columns]
            odds, decay = advance(backend, running, logits, target, start, scale, softcap)
            if derive:  # `slope` is the sum of the odds times the head's rows.
                more = backend.matmul_backward(odds.to(w.dtype), tile, w.new_empty(h.shape), accumulate=False)
                torch.addcmul(more, slope, decay, out=slope)
        picked, peak, mass = running
        total = mass + (picked - peak).exp()
        logprobs[i] = (picked - peak - total.log())[:, 0]
        if derive:
            target_share = mass * (1 - (picked / softcap).square()) if softcap else mass
            slope.sub_(target_share * weight[target[:, 0]]).mul_(-scale / total)
    return logprobs, slopes


class Softmax(NamedTuple):
    """What is known of each token after some tiles of the vocabulary, as columns of float32."""

    picked: Tensor  # the target's logit, once its tile has come
    peak: Tensor  # the largest logit
    # The sum of exp(logit - peak) over all entries but the target. Leaving that out avoids cancellation when its
    # probability is near 1.
    mass: Tensor

    @classmethod
    def before(cls, targets: Tensor) -> "Softmax":
        return cls(*(torch.full_like(targets, first, dtype=torch.float32) for first in (0, -torch.inf, 0)))


def advance(
    backend: Backend, running: Softmax, logits: Tensor, targets: Tensor, start: int, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    """Add the tile of raw logits from the entry `start` to `running`, and use it up.

    Gives its terms of the mass, each times the cap's slope there, and the factor by which earlier terms have shrunk.
    """
    if backend.fuses("softmax", logits.dtype):
        decay, settings = torch.empty_like(running.peak), (logits.shape[1], start, float(scale), float(softcap))
        backend.launch_rowwise("softmax", len(logits), logits, targets.long().contiguous(), *running, decay, *settings)
        return logits, decay
    logits = finish_logits(logits.float(), scale, softcap)
    column = (targets - start).clamp(0, logits.shape[1] - 1)
    here, found = column == targets - start, logits.gather(1, column)
    cap_slope = 1 - (logits / softcap).square() if softcap else None
    peak = torch.maximum(running.peak, logits.amax(1, keepdim=True))
    decay = (running.peak - peak).exp()
    odds = logits.scatter_(1, column, found.masked_fill(here, -torch.inf)).sub_(peak).exp_()
    running.picked.copy_(torch.where(here, found, running.picked))
    running.peak.copy_(peak)
    running.mass.mul_(decay).add_(odds.sum(1, keepdim=True))
    return odds if cap_slope is None else odds.mul_(cap_slope), decay


def _allocate(hidden: Tensor, derive: bool) -> tuple[Tensor, Tensor]:
    tokens, width = hidden.shape
    logprobs = hidden.new_empty(tokens, dtype=torch.float32)
    return logprobs, logprobs.new_empty(tokens, width if derive else 0)


_logprobs_op = torch.library.custom_op("fnqlora::logprobs", _logprobs, mutates_args=())
_logprobs_op.register_fake(lambda hidden, *args: _allocate(hidden, args[-1]))
_logprobs_op.register_vmap(loop_over_batch(_logprobs_op))


class _Logprobs(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(op: Any, *args: Any) -> tuple[Tensor, Tensor]:
        return op(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[1])
        ctx.dtype = inputs[1].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        dhidden = in_backward(torch.mul, grad[:, None], ctx.saved_tensors[0])
        return None, dhidden.to(ctx.dtype), *[None] * 7
