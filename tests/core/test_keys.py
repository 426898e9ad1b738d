import pytest
import torch

import fnqlora as fq
from fnqlora.ops import hashing


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers that are published with Threefry
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry(key, counter, expected):
    assert tuple(map(int, hashing.threefry(torch.tensor(key), *torch.tensor(counter)))) == expected


def test_derived_keys_are_distinct_and_repeat():
    def derived():
        return [tuple(k.tolist()) for seed in range(5) for k in fq.split(fq.fold_in(fq.key(seed), 7), 50)]

    assert derived() == derived() and len(set(derived())) == 250
    with pytest.raises(fq.UserError, match=r"fq\.key"):
        fq.split(0)


def test_dropout_keeps_the_mean_and_is_uncorrelated():
    out = hashing.dropout(torch.ones(4000, 128), fq.split(fq.key(0), 4000)[:, 0], 0.25)
    assert abs(out.mean() - 1) < 0.005
    assert ((out == 0).float().mean(0) - 0.25).abs().max() < 0.03
    assert (torch.corrcoef(out.T) - torch.eye(128)).abs().max() < 0.08
