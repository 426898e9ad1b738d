import json

import pytest

from tests import helpers


def test_the_gpu_benchmark_runs_at_toy_size(tmp_path):
    pytest.importorskip("bitsandbytes")
    output = helpers.finish(helpers.start("benchmarks/gpu.py", "--toy", "--cases", "short", "--json", tmp_path / "out"))
    results = json.loads((tmp_path / "out").read_text())
    assert results.keys() == {"short: fnqlora", "short: PEFT"}
    assert all(row.get("tokens/s", 0) > 0 and row["peak GiB"] > 0 for row in results.values()), output
