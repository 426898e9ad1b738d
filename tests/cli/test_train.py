import json
import shutil
import struct

import pytest

import fnqlora as fq
from tests import helpers


def test_a_run_learns_and_fills_its_folder(flags, cli, tmp_path):
    run = tmp_path / "<b>run"
    options = "--epochs", 4, "--data.eval-fraction", 0.3, "--eval-every", 3, "--profile", "--log-to", "tensorboard"
    output = cli(
        "train", *flags, *options, "--data.prompt", "<script>{question}", "--data.completion", "{answer}", "--out", run
    )
    assert "float32 on cpu" in output and "step 8/8" in output and "tokens/s" in output

    rows, held_out = helpers.metrics(run), helpers.metrics(run, "eval_loss")
    assert [row["step"] for row in rows] == list(range(1, 9)) and [row["step"] for row in held_out] == [0, 3, 6, 8]
    assert rows[0].keys() == {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "tokens",
        "target_tokens",
        "seconds",
        "peak_memory_bytes",
    }
    assert held_out[-1]["eval_loss"] < held_out[0]["eval_loss"] and rows[0]["lr"] == pytest.approx(3e-3)
    page = (run / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page and "Gradient norm" in page
    assert "_ProjectBackward" in (run / "profile.json").read_text()

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in rows])

    scores = json.loads(cli("eval", run, "--json", "--device", "cpu"))
    expected = held_out[0]["eval_loss"], held_out[-1]["eval_loss"]
    assert (scores["base"]["loss"], scores["adapter"]["loss"]) == pytest.approx(expected, rel=1e-5)


def test_the_command_equals_the_same_steps_by_hand(flags, tiny, sums, cli, tmp_path):
    cli("train", *flags, "--optim.schedule", "constant", "--seed", 3, "--out", tmp_path)
    model, base = fq.load(tiny, fq.LoraConfig(dropout=0.1), device="cpu")
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(3e-3))
    first, second = fq.split(fq.key(3))
    state = fq.init_state(fq.init_lora(first, model, base), optimizer, second)
    for batches in fq.data.batches(fq.data.load(sums, fq.load_tokenizer(tiny)), 4, seed=3):
        state, _ = fq.train_step(model, optimizer, base, state, batches)
    helpers.assert_close(fq.load_adapter(tmp_path, model)[1], state.lora)


def test_the_built_in_task_and_a_new_folder_for_each_run(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = [cli("train", "--model", tiny, "--max-steps", 1, *extra) for extra in ([], ["--random-weights"])]
    assert "built-in task" in outputs[0] and outputs[0].count("before:") == 3 and "RANDOM" not in outputs[0]
    assert "RANDOM WEIGHTS" in outputs[1] and len(list((tmp_path / "runs").iterdir())) == 2


def test_generate_and_exact_match_after_learning_by_heart(tiny, cli, tmp_path):
    rows = helpers.write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "yes"}, {"prompt": "b", "completion": "no"}]
    )
    options = "--max-steps", 60, "--optim.lr", 0.02, "--lora.targets", "all-linear", "lm_head"
    cli("train", "--model", tiny, "--data.path", rows, *options, "--out", run := tmp_path / "run")
    assert cli("generate", run, "--prompt", "a") == "yes\n"
    assert cli("generate", run / "adapter", "--prompt", "b", "--compare", "--max-new-tokens", 9).endswith(
        "Adapter\nno\n"
    )
    scores = json.loads(cli("eval", run, "--data.path", rows, "--exact-match", "--json"))
    assert (scores["base"]["exact_match"], scores["adapter"]["exact_match"]) == (0, 1)
    assert "no held-out set" in cli("eval", run, fails=True)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (["--model", "smolm2-135m"], "Did you mean smollm2-135m"),
        (["--data.path", "missing.jsonl"], "missing.jsonl"),
        (["--lora.targets", "proj"], "q_proj, k_proj"),
        (["--lora.rank", 0], "--lora.rank is 0"),
        (["--optim.lr", -1], "--optim.lr is -1"),
        (["--optim.lr", "nan"], "--optim.lr is nan"),
        (["--lora.rnak", 4], "--lora.rank"),
        (["--remat", "some"], "--remat"),
        (["--device", "tpu"], "cpu, cuda"),
        (["--placement.shard", 2], "torchrun --nproc-per-node 2"),
        (["--placement.units", "nothing"], "lm_head"),
        (["--lora.init-from", "nowhere"], "adapter_config.json"),
        (["--loss", "dpo"], "--loss dpo"),
    ],
)
def test_bad_input_gets_a_message_before_weights_are_read(bad, message, flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("fnqlora.io.load.loader.open_weights", None)
    assert message in cli("train", *flags, *bad, "--out", tmp_path / "run", fails=True)
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_is_never_overwritten(flags, tiny, cli, tmp_path):
    run, model = tmp_path / "run", shutil.copytree(tiny, tmp_path / "model")
    cli("train", *flags, "--out", run)
    before = helpers.contents(tmp_path)
    assert "holds another run" in cli("train", *flags, "--out", run, fails=True)
    for other in tmp_path, model:
        assert "never overwritten" in cli("train", *flags, "--resume", "--out", other, fails=True)
    assert "has 8" in cli(
        "train", *flags, "--lora.init-from", run, "--lora.rank", 4, "--out", tmp_path / "new", fails=True
    )
    assert helpers.contents(tmp_path) == before


def test_a_diverging_run_stops_and_saves_no_adapter(flags, cli, tmp_path):
    assert "Lower --optim.lr" in cli(
        "train", *flags, "--optim.weight-decay", 1e30, "--max-steps", 20, "--out", tmp_path, fails=True
    )
    assert helpers.metrics(tmp_path)[-1]["skipped"] and "NaN" not in (tmp_path / "metrics.jsonl").read_text()
    assert not (tmp_path / "adapter").exists()


def test_without_a_compiler_the_run_says_so_and_goes_on(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    output = helpers.finish(helpers.start("train.py", *flags, "--compile", "on", "--out", tmp_path / "run"))
    assert output.count("goes on without it") == 1 and len(helpers.metrics(tmp_path / "run")) == 3
    assert [line for line in output.splitlines() if "torch" in line.lower() and "Compiling" not in line] == []


def test_weights_and_biases_gets_the_same_rows(flags, tmp_path, monkeypatch):
    """With the real client, offline. Its file holds protocol buffers, in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    own_folders = dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(tmp_path / "wandb"))
    for name, value in ({"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"} | own_folders).items():
        monkeypatch.setenv(name, value)
    run = tmp_path / "run"
    helpers.finish(helpers.start("train.py", *flags, "--data.eval-fraction", 0.2, "--log-to", "wandb", "--out", run))

    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(entry) for entry in log_entries(log.read_bytes())]

    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    rows = [values(record.history.item) for record in records if record.HasField("history")]
    assert [{k: v for k, v in row.items() if k[0] != "_"} for row in rows] == helpers.metrics(run, "step")
    assert values(next(r for r in records if r.HasField("run")).run.config.update)["batch_size"] == 4


def log_entries(data, header=7, block=2**15):
    position, entry = header, b""
    while position + header <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, position)
        entry += data[position + header : (position := position + header + size)]
        position += spare if (spare := -position % block) < header else 0
        if kind in (1, 4):  # a whole entry, or the last part of one
            yield entry
            entry = b""


def test_the_data_command(flags, cli, tmp_path):
    assert "10 examples" in cli("data", *flags, "--dump", tmp_path / "dump.jsonl")
    assert len((tmp_path / "dump.jsonl").read_text().splitlines()) == 10


LIGHT = """
import sys
from fnqlora import cli
for flags in ["--help"], ["--lora.rnak"]:
    try:
        cli.main(["train", *flags])
    except SystemExit:
        pass
print({"torch", "transformers", "jax"} & set(sys.modules))
"""


def test_help_and_a_mistyped_flag_load_no_large_library():
    assert helpers.finish(helpers.start("-c", LIGHT)).endswith("set()\n")


AT_EXIT = """
import atexit, gc, sys
atexit.register(lambda: print("Triton:", bool(sys.modules.get("triton")), "frozen:", gc.get_freeze_count() > 0))
if sys.argv[1] == "as on a GPU":
    import triton
from fnqlora import cli
cli.main(sys.argv[2:])
"""


@pytest.mark.parametrize("machine", ["as on a GPU", "without one"])
def test_a_run_ends_without_tritons_report_of_leaks(machine, flags, tmp_path, monkeypatch):
    """From Triton 3.9 on, that comes if its objects are frozen when Python exits."""
    pytest.importorskip("triton")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = helpers.finish(helpers.start("-c", AT_EXIT, machine, "train", *flags, "--max-steps", 1, "--out", tmp_path))
    loaded = machine == "as on a GPU"
    assert output.splitlines()[-1] == f"Triton: {loaded} frozen: {not loaded}"
