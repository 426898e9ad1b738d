"""`fnqlora quantize`."""

import random
import re
import shutil
import signal
import time
import weakref

import numpy as np
import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.io import files
from fnqlora.io.load.weights import Weights
from fnqlora.ops import formats
from fnqlora.quantizer import calibration, examples, rounding
from tests import families, helpers, quantized
from tests.helpers import assert_close

SEQUENCES, MASKS = helpers.examples()
BATCH = fq.pack(SEQUENCES, MASKS)


def rows(count, seed):
    draw = random.Random(seed).randrange
    pairs = [(draw(1000), draw(1000)) for _ in range(count)]
    return [{"question": f"What is {a} + {b}?", "answer": f"It is {a + b}" + "!" * draw(5)} for a, b in pairs]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Flags for training rows and held-out ones."""
    folder = tmp_path_factory.mktemp("rows")
    train, held = (helpers.write_jsonl(folder / f"{n}.jsonl", rows(n, n)) for n in (60, 8))
    return "--data.path", train, "--data.eval-path", held, "--device", "cpu"


def printed_kl(output):
    return [float(re.search(rf"^  {label} +(\S+)$", output, re.MULTILINE)[1]) for label in ("plain NF4", "calibrated")]


def weights_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize(
    "family",
    ["llama2", "phi3", "gemma4", "qwen3.5", "gpt2", "bloom", "qwen3-moe", "granite-moe", "gpt-oss", "smolvlm"]
    + ["qwen4"] * ("qwen4" in families.OTHERS),
)
def test_calibration_helps_and_transformers_serves_the_same_base(family, data, tmp_path, cli):
    source, folder = tmp_path / "source", tmp_path / "nf4"
    if family == "smolvlm":
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(families.multimodal(family)).save_pretrained(source)
        fq.testing.tiny_tokenizer().save_pretrained(source)
    else:
        families.save(family, source)
    output = cli("quantize", "--model", source, "--to", folder, *data)
    plain, calibrated = printed_kl(output)
    assert calibrated < 0.7 * plain and "never reached" not in output
    assert ("fused experts" in output) == (family in families.MIXTURES)

    model, base = fq.load(folder, device="cpu")
    kept = {name for name, leaf in fq.tree.named(base).items() if formats.of(leaf).NAME == "bitsandbytes"}
    assert kept == {f"{name}.weight" for name in model.skeleton.block_linears}
    assert_close(fq.apply(model, base, None, BATCH), helpers.stock_logits(quantized.served(folder), SEQUENCES))


def test_the_printed_kl_is_that_of_the_held_out_targets(tiny, data, tmp_path, cli):
    found = printed_kl(cli("quantize", "--model", tiny, "--to", tmp_path / "nf4", *data))
    held_out = [example for (example,) in fq.data.load(data[3], fq.load_tokenizer(tiny))]
    targets = torch.cat([torch.tensor(np.roll(example.mask, -1)) for example in held_out])
    original, *others = (
        helpers.stock_logits(model, [example.input_ids.tolist() for example in held_out])[targets].log_softmax(1)
        for model in (helpers.stock(tiny), helpers.stock(tiny, fq.load(tiny)[1]), quantized.served(tmp_path / "nf4"))
    )
    expected = [torch.nn.functional.kl_div(x, original, reduction="batchmean", log_target=True).item() for x in others]
    assert found == pytest.approx(expected, rel=2e-3)


def test_the_bits_depend_on_the_seed_and_the_training_rows_alone(tiny, data, tmp_path, cli):
    def written(name, *more):
        cli("quantize", "--model", tiny, "--to", tmp_path / name, *data, "--tokens", 500, *more)
        return weights_of(tmp_path / name)

    other = helpers.write_jsonl(tmp_path / "other.jsonl", rows(5, 1))
    assert written("a") == written("b", "--data.eval-path", other) != written("c", "--seed", 1)


@pytest.mark.parametrize("copies", [1, 30])
def test_no_row_is_both_calibrated_and_measured_on(copies):
    dataset = fq.data.load(rows(10, 0) * copies, fq.testing.tiny_tokenizer())
    batches = examples.choose(dataset, None, 10**6, 0, share=False)
    calibrated, measured = ({tuple(x.tolist()) for x in b.tokens.split(b.bounds[0].diff().tolist())} for b in batches)
    assert (len(calibrated), len(measured)) == (8, 2) and not calibrated & measured


def test_bare_prompts_calibrate_too(tiny, tmp_path, cli):
    prompts = helpers.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["question"]} for row in rows(60, 0)])
    plain, calibrated = printed_kl(cli("quantize", "--model", tiny, "--to", tmp_path / "nf4", "--data.path", prompts))
    assert calibrated < 0.7 * plain


def test_without_data_it_is_plain_nf4(tiny, tmp_path, cli):
    assert "KL" not in cli("quantize", "--model", tiny, "--to", tmp_path / "nf4")
    model, base = fq.load(tmp_path / "nf4", device="cpu")
    logits = fq.apply(model, base, None, BATCH)
    assert_close(logits, fq.apply(*fq.load(tiny, device="cpu"), None, BATCH), 1e-3)
    assert_close(logits, helpers.stock_logits(quantized.served(tmp_path / "nf4"), SEQUENCES))


def test_one_dense_block_is_held_at_a_time(data, tmp_path, cli, monkeypatch):
    source, alive, read = families.save("llama2", tmp_path / "source", num_hidden_layers=4), [], Weights.read_leaf

    def recording(self, model, name, *rest):
        alive.append((name, weakref.ref(leaf := read(self, model, name, *rest))))
        assert len({name.split(".")[2] for name, ref in alive if ".layers." in name and ref() is not None}) <= 1
        return leaf

    monkeypatch.setattr(Weights, "read_leaf", recording)
    cli("quantize", "--model", source, "--to", tmp_path / "nf4", *data)
    assert len(alive) > 4 * 4 * 9


def test_a_merge_goes_into_the_recorded_source(tiny, data, flags, tmp_path, cli):
    source, folder, run = shutil.copytree(tiny, tmp_path / "source"), tmp_path / "nf4", tmp_path / "run"
    cli("quantize", "--model", source, "--to", folder, *data)
    cli("train", *flags, "--model", folder, "--max-steps", 2, "--out", run)

    def assert_merges_as(name, quantize, *more):
        cli("export", run, "--format", "merged", "--to", to := tmp_path / f"merged into {name.name}", *more)
        model, base = fq.load(name, quantize=quantize, device="cpu")
        model, lora = fq.load_adapter(run, model)
        assert_close(helpers.stock_logits(helpers.stock(to), SEQUENCES), fq.apply(model, base, lora, BATCH))

    assert_merges_as(source, "none", "--base", "original")
    moved, export = source.rename(tmp_path / "moved"), ("export", run, "--format", "merged", "--to", tmp_path / "no")
    assert "with --original, or" in cli(*export, "--base", "original", fails=True)
    assert_merges_as(moved, "none", "--original", moved)
    assert_merges_as(folder, "nf4")
    other = quantized.rewritten(moved, tmp_path / "other", lambda key, x: {key: 2 * x}, None)
    assert "not those that" in cli(*export, "--original", other, fails=True)
    assert "architecture" in cli(*export, "--original", families.save("gemma", tmp_path / "gemma"), fails=True)


def test_a_failure_leaves_nothing(tiny, data, tmp_path, cli, monkeypatch):
    def failing(*args, real=calibration.calibrate):
        real(*args)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(calibration, "calibrate", failing)
    assert "No space" in cli("quantize", "--model", tiny, "--to", tmp_path / "nf4", *data, fails=True)
    assert not list(tmp_path.iterdir())


def test_a_signal_leaves_nothing(data, tmp_path):
    source = families.save("llama2", tmp_path / "source", num_hidden_layers=60)
    process = helpers.start("-m", "fnqlora", "quantize", "--model", source, "--to", tmp_path / "nf4", *data)
    while not list(tmp_path.glob(f"{files.PARTIAL}*/*")) and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    helpers.finish(process, fails=True)
    assert list(tmp_path.iterdir()) == [source]


def test_what_is_refused(tiny, tmp_path, cli):
    def refusal(*more):
        return cli("quantize", "--model", tiny, "--to", tmp_path / "new", *more, fails=True)

    cli("quantize", "--model", tiny, "--to", tmp_path / "nf4", "--dtype", "bfloat16")
    assert (
        files.read_json(tmp_path / "nf4" / "config.json")["quantization_config"]["bnb_4bit_compute_dtype"] == "bfloat16"
    )
    assert "never overwritten" in refusal("--to", tmp_path / "nf4")
    assert "quantised already" in refusal("--model", tmp_path / "nf4")
    assert "needs --data.path" in refusal("--tokens", 100)
    assert "no row to measure on" in refusal("--data.path", helpers.write_jsonl(tmp_path / "one.jsonl", rows(1, 0) * 3))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(("count", "out", "columns"), [(1, 48, 320), (1, 7, 33), (40, 32, 48)])
def test_rounding_beats_plain_nf4_on_its_inputs_and_keeps_zeros(count, out, columns, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    weights, mixing = (
        torch.randn(count, out, columns, generator=generator),
        torch.randn(8, columns, generator=generator),
    )
    x = torch.randn(500, 8, generator=generator) @ mixing
    weights[1:2] = 0

    def rounded():
        leaf = rounding.round_to_nf4(weights, lambda i: (rounding.factor_hessian(x.T @ x), torch.zeros(columns, out)))
        assert formats.nbytes([leaf]) == formats.nbytes([formats.bitsandbytes.abstract(weights.flatten(0, 1))])
        return formats.dequantize(leaf).view(weights.shape)

    whole, plain = rounded(), formats.dequantize(formats.nf4.encode(weights.flatten(0, 1))).view(weights.shape)
    assert ((whole - weights) @ x.T).norm() < 0.6 * ((plain - weights) @ x.T).norm() and not whole[1:2].any()
    monkeypatch.setattr(rounding, "_AT_ONCE", 1)
    assert_close(rounded(), whole, 1e-2)
