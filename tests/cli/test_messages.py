"""A setting is used or refused, and a fault gets a message."""

import json
import shutil

import pytest
import safetensors.torch
import transformers

import fnqlora as fq
from fnqlora.train import inputs, untrained
from tests import families, helpers


@pytest.mark.parametrize(
    ("idle", "message"),
    [
        (["--eval-every", 2], "--eval-every has no effect"),
        (["--offload", "activations", "--remat", "none"], "--offload activations has no effect"),
        (["--placement.adapters", "shard"], "--placement.adapters has no effect"),
        (["--placement.units", "lm_head"], "--placement.units has no effect"),
        (["--placement.no-reshard-after-forward"], "--placement.reshard-after-forward has no effect"),
        (["--optim.warmup-steps", 5], "never reach its peak"),
        (["--optim.lr", 3e4], "--optim.lr is 30000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_flag_with_no_effect_is_refused_unless_a_run_has_stored_it(idle, message, flags, cli, tmp_path, monkeypatch):
    command = "train", *flags, *idle, "--max-steps", 1, "--out", (run := tmp_path / "run")
    assert cli(*command, fails=True).count(message) == 1 and not run.exists()
    with monkeypatch.context() as as_a_release_did:
        as_a_release_did.setattr(inputs, "refuse_new", lambda *_: [])
        cli(*command)
    assert "checkpoint of step 1" in cli(*command, "--resume")
    assert cli("train", "--config", run / "config.json", "--out", tmp_path / "again").count(message) == 1
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "again"), helpers.adapter_file(run))


def test_flags_that_have_an_effect_are_accepted(flags, cli, tmp_path):
    used = ["--offload", "activations", "embedding", "--remat", 1, "--eval-every", 1, "--data.eval-fraction", 0.1]
    used += ["--placement.cpu-offload", "--placement.units", "lm_head"]
    assert "Warning" not in cli("train", *flags, *used, "--out", tmp_path)


def test_python_is_told_in_its_own_words(tmp_path):
    with pytest.raises(fq.UserError, match="`offload='embedding'` has no effect"):
        fq.load(families.save("qwen2", tmp_path), offload="embedding", device="cpu")
    with pytest.warns(UserWarning, match="Did you mean 3e-4"):
        fq.optim.adamw(3e4)


def test_a_flag_at_its_default_still_contradicts_an_adapter(flags, cli, tmp_path):
    cli("train", *flags, "--lora.rank", 16, "--lora.dora", "--lora.targets", "q_proj", "--out", tmp_path / "first")
    (tmp_path / "a.yaml").write_text("lora: {rank: 8}")
    onward = "train", *flags, "--lora.init-from", tmp_path / "first", "--out", tmp_path / "second"
    for contradiction in (
        ["--lora.rank=8"],
        ["--lora.no-dora"],
        ["--lora.targets", "all-linear"],
        ["--config", tmp_path / "a.yaml"],
    ):
        assert "but the adapter in" in cli(*onward, *contradiction, fails=True)
    cli(*onward, "--lora.rank", 16)
    cli("train", "--resume", "--out", tmp_path / "second", "--epochs", 2)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gptj"])
def test_a_model_with_a_table_of_positions_says_when_it_runs_out(family, flags, cli, tmp_path):
    sizes = families.SMALL | {"max_position_embeddings": 48, "word_embed_proj_dim": 32, "ffn_dim": 48, "rotary_dim": 4}
    folder = families.save_config(transformers.AutoConfig.for_model(family, **sizes), tmp_path / "model")
    run = tmp_path / "run"
    train = "train", *flags, "--model", folder, "--out", run
    assert "--data.max-length 48" in cli(*train, "--data.max-length", 99, fails=True)
    assert "Dropped 1 row: over the model's context of 48 tokens" in cli(*train)
    assert "Shorten --prompt" in cli("generate", run, "--prompt", "a" * 48, fails=True)

    model, base = fq.load(folder, device="cpu")
    with pytest.raises(fq.UserError, match="49 tokens"):
        fq.loss(model, base, None, fq.pack([[5] * 49]))
    with pytest.warns(UserWarning, match="cut short"):
        assert len(fq.generate(model, base, None, [[5] * 45], stop=[])[0]) == 4


def test_an_unknown_rope_type(tiny, flags, cli, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_type"] = "spiral"
    (folder / "config.json").write_text(json.dumps(config))
    assert "RoPE type 'spiral'" in cli("train", *flags, "--model", folder, "--out", tmp_path / "run", fails=True)


@pytest.mark.parametrize("fill", ["zeros", "a spare row", "the mean"])
def test_a_template_s_untrained_tokens_are_trained(fill, tiny, flags, cli, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    head = weights["lm_head.weight"]
    head[2] = {"zeros": 0, "a spare row": head[0], "the mean": head[3:].mean(0)}[fill]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    train = "train", *flags, "--model", folder, "--max-steps", 1
    output = cli(*train, "--placement.cpu-offload", "--out", tmp_path / "frozen")
    assert "has not learned '</s>'" in output and "Warning" not in output
    model, base = fq.load(folder, device="cpu")
    assert fq.load_adapter(tmp_path / "frozen", model)[0].lora.trainable_tokens == (2,)
    assert "from 1 to 2 steps" in cli(*train, "--out", tmp_path / "frozen", "--resume", "--max-steps", 2)
    assert "`trainable_tokens=[2]`" in untrained.warning(model, base, fq.data.load(flags[3], fq.load_tokenizer(folder)))
    assert "Warning" not in cli(*train, "--lora.targets", "lm_head", "--out", tmp_path / "adapted")


EARLY = """
import sys
from fnqlora import cli
for words in sys.argv[1:]:
    try:
        cli.main(words.split())
    except SystemExit:
        pass
print({"torch", "transformers"} & set(sys.modules))
"""


def test_a_missing_column_or_step_does_not_wait_for_torch(flags, sums, cli, tmp_path):
    cli("train", *flags, "--out", (run := tmp_path / "run"))
    other = helpers.write_jsonl(tmp_path / "other.jsonl", [{"question": "a"}])
    commands = [f"train --data.path {sums} --data.prompt {{q}} --data.completion {{answer}} --data.skip-bad-rows"]
    commands += [f"train --data.path {sums} --data.eval-path {other}", f"eval {run} --data.path {sums} {other}"]
    output = helpers.finish(helpers.start("-c", EARLY, *commands, f"generate {run} --step 2 --prompt a"))
    assert output.count("is missing") == 3 and "no checkpoint of step 2" in output and output.endswith("set()\n")


def test_no_control_code_reaches_the_terminal(tiny, cli, tmp_path):
    code = "\x1b]0;x\x07\x9b"
    (rows := tmp_path / f"{code}.csv").write_text(f"question,answer,{code}\n{code},b,c\n{code},d,c\n")
    (tmp_path / "a.yaml").write_text(f"model: {json.dumps(code)}")
    run = tmp_path / f"run{code}"
    outputs = [
        cli("train", "--model", tiny, "--data.path", rows, "--data.eval-fraction", 0.5, "--out", run),
        cli("eval", run),
        cli("data", "--model", tiny, "--data.path", rows),
        cli("train", "--config", tmp_path / "a.yaml", "--help"),
        cli("train", "--config", tmp_path / "a.yaml", fails=True),
        cli("train", f"--{code}", fails=True),
        cli("train", "--data.path", rows, "--data.prompt", f"{{q{code}}}", "--data.completion", "{answer}", fails=True),
    ]
    with pytest.raises(fq.UserError) as caught:
        fq.load_adapter(f"no{code}", fq.testing.tiny_model()[0])
    outputs.append(str(caught.value))
    assert not set("".join(outputs)) & set("\x1b\x07\x9b")


BARS = """
import sys
from fnqlora.cli import startup
startup.start()
import datasets, huggingface_hub, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
datasets.Dataset.from_dict({"a": [1]}).map(dict)
list(huggingface_hub.utils.tqdm(range(1)))
"""


def test_off_a_terminal_other_libraries_draw_no_bars(tiny):
    assert "%|" not in helpers.finish(helpers.start("-c", BARS, tiny))
