"""Numeric columns that reach `batch.extras`."""

import pytest

import fnqlora as fq

CONFIG = fq.data.DataConfig(extras=("Score", "n"))


def test_each_example_keeps_its_own_row_s_values(tokenizer, write):
    rows = "".join(f"{'q' * n},{'a' * n},{n / 2},{n}\n" for n in range(7))  # The first is empty, and is dropped.
    path = write("rows.csv", "question,answer,score,n\n" + rows)
    for dataset in (fq.data.load(path, tokenizer, CONFIG) for _ in range(2)):  # the second from the cache
        seen = []
        for step in fq.data.batches(dataset, 4, micro_tokens=80, share_prefixes=True):
            for batch in step:
                for example, n in enumerate(batch.extras["n"].int().tolist()):
                    targets = batch.target_tokens[batch.target_examples == example]
                    assert tokenizer.decode(targets, skip_special_tokens=True) == "a" * n
                    seen.append(float(batch.extras["Score"][example]))
        assert sorted(seen) == [n / 2 for n in range(1, 7)]


def test_both_examples_of_a_pair_get_the_row_s_value(tokenizer):
    row = {"prompt": "q", "chosen": "a", "rejected": "b", "score": 2, "n": True}
    ((batch,),) = fq.data.batches(fq.data.load([row], tokenizer, CONFIG, preference=True), 1)
    assert {name: x.tolist() for name, x in batch.extras.items()} == {"Score": [2, 2], "n": [1, 1]}


@pytest.mark.parametrize("bad", [{"score": "high"}, {"score": None}, {"score": 1e39}, {"score": [1]}, {}], ids=str)
def test_a_row_without_a_number_is_named(bad, tokenizer):
    good = {"question": "q", "answer": "a", "n": 1}
    with pytest.raises(fq.UserError, match=r"(?i)2.*score"):
        fq.data.load([good | {"score": 1}, good | bad], tokenizer, CONFIG)
