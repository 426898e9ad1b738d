import itertools

from hypothesis import given
from hypothesis import strategies as st

import fnqlora as fq

TOKENIZER = fq.testing.tiny_tokenizer()


@given(
    st.lists(st.integers(2, 40), min_size=1, max_size=20),
    st.integers(1, 7),
    st.integers(1, 90),
    st.integers(1, 3),
    st.booleans(),
)
def test_ranks_and_micro_batches_only_divide_a_step(lengths, batch_size, micro_tokens, ranks, share):
    dataset = fq.data.load([{"input_ids": [5] * (n - 1) + [6 + i]} for i, n in enumerate(lengths)], TOKENIZER)
    whole = [sorted(batch.groups.tolist()) for (batch,) in fq.data.batches(dataset, batch_size, micro_tokens=999)]
    assert sorted(itertools.chain(*whole)) == list(range(len(lengths)))

    options = {"micro_tokens": micro_tokens, "share_prefixes": share, "world_size": ranks}
    steps = zip(*(fq.data.batches(dataset, batch_size, rank=rank, **options) for rank in range(ranks)), strict=True)
    for items, by_rank in zip(whole, steps, strict=True):
        batches = list(itertools.chain(*by_rank))
        assert sorted(item for batch in batches for item in batch.groups.tolist()) == items
        assert all(len(batch.tokens) <= micro_tokens or len(batch.groups) == 1 for batch in batches)
        loads = [sum(int(batch.bounds[1, -1]) for batch in own) for own in by_rank]
        assert max(loads) - min(loads) <= max(lengths)


def test_epochs_are_shuffled_anew_and_start_skips_ahead():
    dataset = fq.data.load([{"input_ids": [5, 6 + i]} for i in range(20)], TOKENIZER)

    def order(**options):
        return [batch.groups.tolist() for (batch,) in fq.data.batches(dataset, 5, epochs=2, **options)]

    assert order()[:4] != order()[4:] and order(start=3) == order()[3:] and order(seed=1) != order()


def test_a_pair_stays_together_and_shares_its_prompt():
    rows = [{"prompt": f"{n} is a long question", "chosen": "yes", "rejected": "no"} for n in range(3)]
    dataset = fq.data.load(rows, TOKENIZER, preference=True)
    (step,) = fq.data.batches(dataset, 3, micro_tokens=1, share_prefixes=True)
    assert [batch.groups.tolist() for batch in step] == [[0, 0], [1, 1], [2, 2]]
    assert all(batch.bounds[0].diff()[1] == len("no") + 1 for batch in step)
