import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fnqlora as fq

# Few symbols, so that prefixes are often shared.
EXAMPLES = st.lists(
    st.lists(st.tuples(st.sampled_from([1, 1, 1, 2]), st.booleans()), min_size=1, max_size=12), min_size=1, max_size=6
)


@given(EXAMPLES, st.sampled_from([{}, {"share_prefixes": True}, {"pad_to": 80}]))
def test_packing_keeps_every_example_and_target(pairs, options):
    sequences, masks = ([[pair[i] for pair in example] for example in pairs] for i in (0, 1))
    batch = fq.pack(sequences, masks, **options)
    rows = batch.rows if len(batch.rows) else torch.arange(len(batch.tokens))
    paths = rows.split(batch.bounds[1].diff().tolist())
    expected = []
    for i, (sequence, mask) in enumerate(zip(sequences, masks, strict=True)):
        assert batch.tokens[paths[i]].tolist() == sequence
        assert batch.positions[paths[i]].tolist() == list(range(len(sequence)))
        expected += [(int(paths[i][j - 1]), sequence[j], i) for j in range(1, len(mask)) if mask[j]]
    found = torch.stack([batch.target_rows, batch.target_tokens, batch.target_examples], 1)
    assert list(map(tuple, found[batch.target_weights > 0].tolist())) == expected
    if "pad_to" in options:
        assert [x.shape for x in batch] == [x.shape for x in fq.pack([[1]], **options)]


def test_each_example_shares_with_its_nearest_relative():
    system, other = [1] * 10, [2] * 6
    batch = fq.pack([[*system, 3], [*system, *other, 4], [5, 5], [*system, *other, 6]], share_prefixes=True)
    assert batch.bounds[0].diff().tolist() == [11, 7, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sequences": []}, "nothing to pack"),
        ({"sequences": [[1], []]}, r"sequences\[1\]"),
        ({"sequences": [1, 2]}, r"sequences\[0\]"),
        ({"sequences": [[1, -100]]}, r"sequences\[0\]"),
        ({"sequences": [[1, 2]], "masks": [[1]]}, r"masks\[0\]"),
        ({"sequences": [[1, 2]], "ids": [1, 2]}, "2 ids for 1"),
        ({"sequences": [[1, 2]], "pad_to": 1}, "at least the 2"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(fq.UserError, match=message):
        fq.pack(**arguments)
