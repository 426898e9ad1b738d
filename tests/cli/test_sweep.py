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


def test_a_metric_ranks_it_and_its_folder_means_the_winner(flags, cli, tmp_path):
    (file := tmp_path / "m.py").write_text(
        "import itertools\nCALLS = itertools.count()\n"
        "def score(completions):\n    return [[0, 1, 0, 0, 5, 2, 0, 3, 4][next(CALLS)]] * len(completions)\n"
    )
    flags = [
        *flags[: flags.index("--optim.lr")],
        "--data.eval-fraction",
        0.2,
        "--max-steps",
        2,
        "--metric",
        f"{file}:score",
    ]
    output = cli("sweep", *flags, "--lrs", 1e-2, 1e-3, 1e-4, "--out", sweep := tmp_path / "sweep")
    assert f"the best first:\n     5.0000  {sweep}/lr0.001\n     4.0000" in output and "edge" not in output
    assert "winner" in cli("export", sweep, "--to", tmp_path / "out" / "adapter")
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "out"), helpers.adapter_file(sweep / "lr0.001"))
    assert cli("eval", sweep).startswith(cli("eval", sweep / "lr0.001", "--step", 1).partition("Warning")[0])
    assert "--optim.lr 0.001 is the lowest tried" in cli("sweep", "--resume", "--out", sweep, "--lrs", 1e-2, 1e-3)
    assert "edge of the grid" in (sweep / "report.html").read_text()
