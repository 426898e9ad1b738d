"""A CPU's recordings, replayed on new values, against torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fnqlora.ops.cpu.tape import Tapes
from fnqlora.ops.recording import Unrecordable
from tests.helpers import assert_close

# Each takes x and y of shape (rows, 3, width), and `i` of shape (rows,) with values below 3.
IN_ONE_CALL = {
    "arithmetic": lambda x, y, i: (x * y - y[:, :1] + 2) / (y.pow(2) + 1) - 0.3 * (-x),
    "in place": lambda x, y, i: x.clone().mul_(y).add_(1).div_(3).sub_(y),
    "functions": lambda x, y, i: x.cos() + y.sin() + x.tanh() * y.exp() + (x * x + 1).rsqrt() + y.sigmoid(),
    "activations": lambda x, y, i: (
        functional.silu(x) + functional.gelu(y, approximate="tanh") + functional.softplus(9 * x)
    ),
    "conditions": lambda x, y, i: torch.where(x > y, x, 1.0).masked_fill(~(i == 1)[:, None, None], 2).clamp(-1, 1.5),
    "casts": lambda x, y, i: (9 * x).int().float() + y.bfloat16() + (i * 2**40 + 1 > 2**40)[:, None, None],
    "constants": lambda x, y, i: torch.tensor(2.0).add_(1) * torch.arange(x.shape[2]) + x + torch.zeros_like(y).add_(y),
    "joins": lambda x, y, i: functional.pad(torch.cat([torch.stack([x, y], -1).flatten(2), x], 2), (1, 2), value=3),
    "strides": lambda x, y, i: x.transpose(0, 2)[::2].contiguous() + y.permute(2, 1, 0)[::2],
    "index": lambda x, y, i: x[torch.arange(len(x)), i - 3] + y[0][i] + functional.embedding(i, x[0]),
    "select": lambda x, y, i: x.index_select(1, i).sum(1) + y.gather(1, i[:, None, None].expand_as(y[:, :1]))[:, 0],
    "put": lambda x, y, i: x.clone().index_put_((torch.arange(len(x)), i), y[:, 0]).index_copy_(1, i[:1], y[:, 1:2]),
    "scatter": lambda x, y, i: x[:, :, 0].clone().scatter_(1, i[:, None], y[:, :1, 0]).scatter_(1, i[:1, None], 7),
    "products": lambda x, y, i: (x @ y.mT) @ y + functional.linear(x[:, 0], y[0], y[0, :, 0])[:, :, None],
    "sums": lambda x, y, i: x.sum(1, keepdim=True) + y.mean(-1, keepdim=True) + x.sum(0),
    "softmax": lambda x, y, i: x.softmax(1) + (5 * y).softmax(2),
    "topk": lambda x, y, i: x.gather(2, x.topk(min(4, x.shape[2]))[1]) + y.topk(min(4, x.shape[2]))[0],
}


def inputs(seed, rows=2, width=5, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return *torch.randn(2, rows, 3, width, generator=generator).to(dtype), torch.randint(
        3, (rows,), generator=generator
    )


def replayed(f, *sizes):
    """The recording, after two replays on other values than it was made with, and torch's result for those."""
    buffers, later = inputs(0, *sizes), inputs(1, *sizes)
    recording = Tapes().record(lambda: f(*buffers))
    for buffer, x in zip(buffers, later, strict=True):
        buffer.copy_(x)
    recording.replay(), recording.replay()
    return recording, f(*later)


@pytest.mark.parametrize("name", IN_ONE_CALL)
@settings(max_examples=10)
@given(st.sampled_from([1, 2, 7]), st.sampled_from([1, 5, 64, 700]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_instructions_equal_torchs_operations(name, rows, width, dtype):
    recording, expected = replayed(IN_ONE_CALL[name], rows, width, dtype)
    assert recording.calls == 1 and recording.result.dtype == expected.dtype
    assert_close(recording.result.float(), expected.float(), 1e-5 if dtype == torch.float32 else 1e-2)


def test_torch_replays_what_has_no_instruction():
    recording, expected = replayed(lambda x, y, i: (x + y).sort(2)[0].double().add_(1).float().erf_() * y)
    assert recording.calls == 7 and torch.equal(recording.result, expected)


def test_a_long_chain_works_in_the_memory_of_a_few_links():
    def chain(x, y, i):
        for _ in range(50):
            x = x * y + 1
            addresses.add(x.data_ptr())
        return x

    addresses, recorder, buffers = set(), Tapes(), inputs(0)
    recorder.run(lambda: chain(*buffers))
    assert len(addresses) <= 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y, i: x * x.sum().item(),
        lambda x, y, i: x * i.tolist()[0],
        lambda x, y, i: x * i.numpy()[0],
        lambda x, y, i: x if (x > 0).any() else y,
        lambda x, y, i: x[x > 0],
        lambda x, y, i: i.nonzero(),
    ],
)
def test_reading_values_in_python_is_refused(f):
    with pytest.raises(Unrecordable):
        replayed(f)
