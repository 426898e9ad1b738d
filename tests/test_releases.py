"""The two promises: programs written against a release still work, and what it stored still opens."""

import json
import shutil

import pytest
import torch

import fnqlora as fq
from fnqlora.cli import parsing
from tests import helpers
from tests.cli.reference import expected_output
from tests.releases import record

RELEASES = sorted(path.parent for path in (helpers.ROOT / "tests" / "releases").glob("*/surface.json"))
WITHDRAWN = {("--compile", "auto")}  # CHANGELOG.md has the upgrade step for each.
NEW_DEFAULTS = {"max_length positional_or_keyword 2048": "max_length positional_or_keyword None"}  # Likewise.
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def offered(release, part):
    return json.loads((release / "surface.json").read_text())[part]


def test_every_name_takes_the_arguments_that_it_took(release):
    now = record.names()
    for name, old in offered(release, "names").items():
        assert name in now, f"fq.{name} is gone"
        old = [NEW_DEFAULTS.get(parameter, parameter) for parameter in old]
        new = record.parameters(now[name]) if old else []
        positional = [parameter for parameter in old if "keyword_only" not in parameter]
        assert new[: len(positional)] == positional and set(old) <= set(new), name
        assert not [p for p in set(new) - set(old) if p.endswith("required")], name
    assert issubclass(fq.UserError, ValueError)


def test_every_class_keeps_its_members(release):
    now = record.members()
    for name, old in offered(release, "members").items():
        assert set(old) <= set(now[name]), name
    assert len(fq.TrainState._fields) == 4  # Programs unpack it.


def test_every_flag_takes_the_values_that_it_took(release):
    required = {"eval": ["run"], "generate": ["run", "--prompt", "a"], "export": ["run", "--to", "b"]}
    required["quantize"] = ["--model", "a", "--to", "b", "--data.path", "c"]
    required["export"] += ["--format", "gguf"]
    for command, old in offered(release, "flags").items():
        assert len(old) >= 3, command  # The help was understood.
        assert old.keys() <= record.flags(command).keys(), command
        for flag, choices in old.items():
            for choice in (choice for choice in choices if (flag, choice) not in WITHDRAWN):
                parsing.parse(command, [*required.get(command, []), flag, choice])


@pytest.fixture
def stored(release, tmp_path):
    """The run, and the flags that say where its inputs are now."""
    folder = shutil.copytree(release, tmp_path / "stored")
    return folder / "run", ["--model", folder / "model"], ["--data.path", folder / "sums.jsonl"]


def test_its_run_resumes_to_the_same_end(stored, cli):
    run, model, data = stored
    adapter, rows = helpers.adapter_file(run), helpers.metrics(run)
    shutil.rmtree(run / "checkpoints" / "4")
    shutil.rmtree(run / "adapter")
    assert "checkpoint of step 2" in cli("train", "--resume", "--out", run, *model, *data)
    helpers.assert_close(helpers.adapter_file(run), adapter, 1e-4)
    assert [row["loss"] for row in helpers.metrics(run)] == pytest.approx([row["loss"] for row in rows], rel=1e-5)

    assert "--optim.lr was 0.01" in cli("train", "--resume", "--out", run, "--optim.lr", 0.1, fails=True)
    assert "from 4 to 6 steps" in cli("train", "--resume", "--out", run, "--max-steps", 6, "--patience", 3)


def test_its_config_repeats_the_run(stored, cli, tmp_path):
    run, model, data = stored
    cli("train", "--config", run / "config.json", *model, *data, "--out", tmp_path / "again")
    helpers.assert_close(helpers.adapter_file(tmp_path / "again"), helpers.adapter_file(run), 1e-4)


def test_its_split_is_kept_by_a_sweep_but_excuses_no_new_overlap(stored, cli, tmp_path):
    run, model, data = stored
    record = json.loads((run / "config.json").read_text())
    if record["format"] == 1:
        pytest.skip("It recorded nothing of the held-out set.")
    shutil.copytree(run, (sweep := tmp_path / "sweep") / "lr0.01")
    of_sweep = record | {"defining": {}, "held_out": None, "settings": record["settings"] | {"lrs": [0.01]}}
    (sweep / "sweep.json").write_text(json.dumps(of_sweep))
    assert "checkpoint of step 4" in cli("sweep", "--resume", "--out", sweep, *model, *data)
    again = "train", "--config", run / "config.json", *model, *data, "--data.eval-path", data[1]
    assert "is also held out" in cli(*again, "--out", tmp_path / "again", fails=True)


def test_its_run_opens_and_exports_unchanged(stored, cli, tmp_path):
    run, named, data = stored
    before, folder = helpers.contents(run), named[1]
    model, base = fq.load(folder, device="cpu")
    model, lora = fq.load_adapter(run, model)
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(0.01), fq.optim.chain())
    assert fq.tree.equal(fq.restore_state(run, fq.init_state(lora, optimizer, fq.key(0))).lora, lora)

    scores = json.loads(cli("eval", run, *named, *data, "--json"))
    assert scores["adapter"]["loss"] < scores["base"]["loss"]
    answer = cli("generate", run, *named, "--prompt", "1 + 1?", "--max-new-tokens", 8)
    assert answer == expected_output(folder, run / "adapter", "1 + 1?", 8)
    cli("export", run, *named, "--step", 2, "--to", tmp_path / "second")
    answer = cli("generate", run, *named, "--step", 2, "--prompt", "1 + 1?", "--max-new-tokens", 8)
    assert answer == expected_output(folder, tmp_path / "second", "1 + 1?", 8)
    cli("export", run, *named, "--step", "best", "--to", tmp_path / "adapter")
    assert fq.tree.equal(helpers.adapter_file(tmp_path), helpers.adapter_file(run))

    cli("export", run, *named, "--format", "merged", "--base", "dequantized", "--to", tmp_path / "merged")
    with torch.no_grad():
        merged = helpers.stock_logits(helpers.stock(tmp_path / "merged"), [[5, 6, 7]])
    assert helpers.relative(merged, fq.apply(model, base, lora, fq.pack([[5, 6, 7]]))) < 1e-5
    assert helpers.contents(run) == before


def test_its_quantised_base_opens_with_the_same_logits(release):
    if not (release / "quantized").exists():
        pytest.skip("This release wrote none.")
    expected = json.loads((release / "quantized.json").read_text())
    model, base = fq.load(release / "quantized", device="cpu")
    assert model.fingerprint == expected["fingerprint"]
    assert any("experts" in leaf for leaf in model.kept_leaves)
    logits = fq.apply(model, base, None, fq.pack([expected["tokens"]]))
    assert helpers.relative(logits[-1], torch.tensor(expected["logits"])) < 1e-5
