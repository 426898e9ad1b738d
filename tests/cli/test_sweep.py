import shutil
from unittest import mock

import fnqlora as fq
from fnqlora.io.load import loader
from tests import helpers


def test_each_result_equals_its_own_run_and_a_sweep_resumes(flags, cli, tmp_path):
    flags = [*flags[: flags.index("--optim.lr")], "--data.eval-fraction", 0.2]
    sweep, alone = tmp_path / "sweep", tmp_path / "alone"
    with mock.patch.object(loader, "place", wraps=loader.place) as read:
        output = cli("sweep", *flags, "--lrs", 1e-5, 1e-2, "--ranks", 2, 4, "--out", sweep)
    assert read.call_count == 1 and "lr0.01-rank2" in (sweep / "report.html").read_text()
    ranking = [line.split() for line in output.partition("the best first:\n")[2].splitlines()[:4]]
    assert ranking == sorted(ranking) and "lr0.01" in ranking[0][1]

    cli("train", *flags, "--optim.lr", 1e-2, "--lora.rank", 4, "--out", alone)
    shutil.rmtree(sweep / "lr0.01-rank4")
    assert "--batch-size was 4" in cli("sweep", "--resume", "--out", sweep, "--batch-size", 2, fails=True)
    assert cli("sweep", "--resume", "--out", sweep).count("step 1/") == 1
    assert fq.tree.equal(helpers.adapter_file(sweep / "lr0.01-rank4"), helpers.adapter_file(alone))


def test_a_sweep_needs_lists_and_a_held_out_set(flags, cli):
    assert "--data.eval-fraction" in cli("sweep", *flags, "--ranks", 2, fails=True)
    assert "--lrs" in cli("sweep", *flags, "--data.eval-fraction", 0.2, fails=True)
