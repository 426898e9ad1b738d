import pytest

import fnqlora as fq


@pytest.mark.parametrize(
    ("settings", "ranks", "expected"),
    [
        ({}, 1, (1, 1)),
        ({}, 8, (8, 1)),
        ({"shard": 1}, 4, (1, 4)),
        ({"shard": 2}, 6, (2, 3)),
        ({"replicate": 2}, 8, (4, 2)),
    ],
)
def test_resolving(settings, ranks, expected):
    grid = fq.Placement(**settings).resolve(ranks)
    assert (grid.shard, grid.replicate) == expected


def test_a_spec_that_does_not_fit_names_those_that_do():
    with pytest.raises(fq.UserError, match=r"shard=2, replicate=3`; `shard=3"):
        fq.Placement(shard=4).resolve(6)
    with pytest.raises(fq.UserError, match="torchrun --nproc-per-node 4"):
        fq.Placement(shard=2, replicate=2).resolve(1)


def test_units():
    def units(*patterns, head="lm_head"):
        return fq.Placement(units=patterns).resolve(2).units(["m.layers.0"], {"m.embed": "m.embed", "lm_head": head})

    assert units() == {"m.layers.0": "m.layers.0", "m.embed": "rest", "lm_head": "rest"}
    assert units("emb*") == units() | {"m.embed": "m.embed"}
    assert units("lm_head", head="m.embed") == units() | {"m.embed": "m.embed", "lm_head": "m.embed"}
    for pattern in "head", "*lora_A":
        with pytest.raises(fq.UserError, match=r"m\.embed, lm_head"):
            units(pattern)


def test_a_grid_prints_what_it_does():
    assert "2 copies of the base, each sharded over 4 ranks" in str(fq.Placement(shard=4).resolve(8))
