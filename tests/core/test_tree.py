import pytest
import torch
from tensordict import TensorDict

import fnqlora as fq


def test_copy_and_equal_are_exact_on_nf4():
    _, base = fq.testing.tiny_model()
    copy = fq.tree.copy(base)
    assert isinstance(copy, TensorDict) and fq.tree.equal(base, copy)
    copy["model", "layers", "0", "mlp", "up_proj", "weight"].quantized_data[5] ^= 1
    assert not fq.tree.equal(base, copy)


def test_partition_and_combine():
    _, base = fq.testing.tiny_model()
    mlp, rest = fq.tree.partition(base, lambda name, leaf: ".mlp." in name)
    assert len(fq.tree.leaves(mlp)) == 6 and fq.tree.equal(fq.tree.combine(rest, mlp), base)
    with pytest.raises(fq.UserError, match="down_proj"):
        fq.tree.combine(base, mlp)


def test_map_pairs_leaves_by_name():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    assert fq.tree.map(torch.sub, TensorDict(a=one, b=two), TensorDict(b=two, a=one)).to_dict() == {"a": 0, "b": 0}
    with pytest.raises(fq.UserError, match="leaf b"):
        fq.tree.map(torch.sub, TensorDict(a=one, b=two), TensorDict(a=one))


def test_trees_and_models_print_with_dtype_and_bytes():
    model, base = fq.testing.tiny_model()
    (line,) = (line for line in repr(base).splitlines() if "up_proj" in line)
    assert line.split() == ["model.layers.*.mlp.up_proj.weight", "2", "x", "(128,", "64)", "nf4", "8.3", "KiB"]
    assert "107,200 parameters" in repr(model) and "float32" in repr(model)
