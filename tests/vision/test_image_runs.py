import base64
import csv
import errno
import io
import json
import pathlib
import re
import shutil

import peft
import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.data.images import features
from fnqlora.errors import escape
from fnqlora.models.vision import sight
from tests import helpers
from tests.helpers import assert_close, metrics
from tests.vision import tiny
from tests.vision.tiny import picture, turn

ONE_TILE = '{"do_image_splitting": false}'
LABELS = "red", "tan"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for n in range(8):
        picture(n).save(folder / f"{n}.png")
    (folder / "labels.csv").write_text("Scan,Colour\n" + "".join(f"{n}.png,{LABELS[n % 2]}\n" for n in range(8)))
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def flags(seeing, table):
    data = (
        "--data.path",
        table,
        "--data.image",
        "scan",
        "--data.prompt",
        "What? {scan}",
        "--data.completion",
        "{colour}",
    )
    run = "--model", seeing(), "--device", "cpu", "--quantize", "none", "--batch-size", 4, "--optim.lr", 1e-2
    return [*run, *data, "--data.processor-kwargs", ONE_TILE]


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    from fnqlora.cli import main

    out = tmp_path_factory.mktemp("runs") / "colours"
    more = "--epochs", 6, "--data.eval-fraction", 0.25, "--metric", "exact-match", "--lora.vision", "--out", out
    main(["train", *map(str, (*flags, *more))])
    return out


@pytest.fixture
def encodings(monkeypatch, tmp_path):
    """Each pass through the tower, over a cache that is empty."""
    monkeypatch.setenv("FNQLORA_CACHE", str(tmp_path / "cache"))
    calls, encode = [], sight.encode
    monkeypatch.setattr(sight, "encode", lambda *args: calls.append(1) or encode(*args))
    return calls


def test_each_image_is_encoded_once_and_a_full_or_damaged_cache_changes_no_bit(
    seeing, table, encodings, tmp_path, monkeypatch, capsys
):
    model, base = fq.load(seeing(), fq.LoraConfig(dropout=0.1), device="cpu")
    dataset = fq.data.load(table, fq.load_tokenizer(seeing()), fq.data.DataConfig(image="scan"))

    def fit(name, **options):
        encodings.clear()
        return fq.fit(model, base, dataset, tmp_path / name, epochs=2, batch_size=4, **options).lora

    expected = fit("first")
    assert len(encodings) == 8 and not model.tower.in_memory
    assert fq.tree.equal(fit("second"), expected) and not encodings
    assert_close(fit("apart", micro_tokens=1, remat="all"), expected, 1e-4)

    stored = sorted((tmp_path / "cache" / "features").iterdir())
    stored[0].write_bytes(stored[0].read_bytes()[:-1] + b"x")
    stored[1].write_bytes(stored[2].read_bytes())
    assert fq.tree.equal(fit("damaged"), expected) and encodings

    def full(path, content, write=pathlib.Path.write_bytes):
        if path.parent.name == "features":
            write(path, content[:9])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    shutil.rmtree(tmp_path / "cache" / "features")
    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    assert fq.tree.equal(fit("full"), expected) and len(encodings) > 16
    assert "No space left" in capsys.readouterr().err and not list((tmp_path / "cache" / "features").iterdir())


def test_features_are_kept_by_tower_and_within_the_limit(seeing, table, encodings, tmp_path, monkeypatch):
    dataset = fq.data.load(table, fq.load_tokenizer(seeing()), fq.data.DataConfig(image="scan"))

    def fill(model, items):
        encodings.clear()
        features.FeatureCache().fill(model, [(dataset, items)], features.Console(quiet=True))
        return len(encodings)

    stock = helpers.stock(seeing())
    assert [fill(fq.load(stock, device="cpu")[0], [0, 1, 1]) for _ in range(2)] == [2, 0]
    stock.model.connector.modality_projection.proj.weight.data *= 2
    assert fill(model := fq.load(stock, device="cpu")[0], [0]) == 1
    size = next((tmp_path / "cache" / "features").iterdir()).stat().st_size
    monkeypatch.setenv("FNQLORA_CACHE_GB", str(3.5 * size / 2**30))
    monkeypatch.setattr(features, "_RECENT", 0.02)
    assert fill(model, range(3)) == 2 and fill(model, range(3)) == 0
    assert len(list((tmp_path / "cache" / "features").iterdir())) == 3


def test_a_run_resumes_bit_for_bit_and_only_on_the_same_pictures(cli, flags, table, tmp_path):
    copy = shutil.copytree(table.parent, tmp_path / "data") / table.name
    flags = (
        *flags,
        "--data.path",
        copy,
        "--optim.schedule",
        "constant",
        "--optim.warmup-steps",
        0,
        "--lora.dropout",
        0.1,
    )
    cli("train", *flags, "--max-steps", 3, "--out", tmp_path / "whole")
    cli("train", *flags, "--max-steps", 1, "--out", tmp_path / "parts")
    cli("train", "--max-steps", 3, "--out", tmp_path / "parts", "--resume")
    assert fq.tree.equal(*(helpers.adapter_file(tmp_path / name) for name in ("whole", "parts")))
    picture(99).save(copy.with_name("0.png"))
    assert "differ" in cli("train", "--max-steps", 4, "--out", tmp_path / "parts", "--resume", fails=True)


def test_sharded_ranks_train_a_tower_as_one_process_does(cli, seeing, table, tmp_path):
    """One rank has no image in its step."""
    rows = [
        {"question": "What?", "answer": "red", "image": str(table.with_name("0.png"))},
        {"question": "a", "answer": "b"},
    ]
    flags = "--model", seeing("gemma4"), "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags += "--device", "cpu", "--lora.vision", "--epochs", 2, "--optim.lr", 1e-2
    two = helpers.start("-m", "fnqlora", "train", *flags, "--placement.shard", 2, "--out", tmp_path / "two", ranks=2)
    cli("train", *flags, "--out", tmp_path / "one")
    helpers.finish(two)
    one, two = ([[row["loss"], row["grad_norm"]] for row in metrics(tmp_path / name)] for name in ("one", "two"))
    assert_close(torch.tensor(two), torch.tensor(one), 1e-4)


def test_data_shows_image_tokens_and_its_dump_reads_back(cli, flags, seeing, tmp_path):
    output = cli("data", *flags, "--dump", tmp_path / "dump.jsonl")
    assert "8 images in 32 tokens" in output and re.search(r"4 image tokens for the image \S+0\.png", output)
    assert "What?<fake_token_around_image><global-img><image>(x4)" in output
    dumped = "--model", seeing(), "--data.path", tmp_path / "dump.jsonl"
    assert "8 images in 32 tokens" in cli("data", *dumped, "--data.processor-kwargs", ONE_TILE)
    assert "its images need 20" in cli("data", *dumped, fails=True)


def test_the_plan_counts_the_tower(cli, flags):
    frozen, trained = (json.loads(cli("plan", *flags, *more, "--json")) for more in ((), ["--lora.vision"]))
    assert "encoding" in frozen["phase_bytes"] and "encoding" not in trained["phase_bytes"]
    assert trained["phase_bytes"]["backward"] > frozen["phase_bytes"]["backward"]


def in_peft(run, seeing):
    return peft.PeftModel.from_pretrained(helpers.stock(seeing()), run / "adapter")


def stock_reply(model, seeing, *messages):
    inputs = tiny.stock_inputs(seeing(), messages, prompt=True, do_image_splitting=False)
    tokens = model.generate(**inputs, max_new_tokens=4, eos_token_id=2)[0, inputs["input_ids"].shape[1] :]
    return fq.load_tokenizer(seeing()).decode(tokens, skip_special_tokens=True).strip()


def test_generate_chat_and_eval_see_as_peft_does(cli, run, seeing, table, tmp_path, monkeypatch):
    theirs = in_peft(run, seeing)
    expected = [stock_reply(theirs, seeing, turn("user", "What?", picture(n))) for n in range(8)]
    assert len(set(expected)) > 1
    one = "--image", table.with_name("1.png"), "--max-new-tokens", 4
    assert cli("generate", run, *one).strip() == escape(expected[1])
    other = stock_reply(theirs, seeing, turn("user", "Why?", picture(1)))
    assert cli("generate", run, *one, "--prompt", "Why?").strip() == escape(other)

    bare = shutil.copytree(table.parent, tmp_path / "new", ignore=shutil.ignore_patterns("*.csv"))
    for name, path in ("table", table), ("folder", bare):
        cli("generate", run, "--data.path", path, "--max-new-tokens", 4, "--to", tmp_path / f"{name}.jsonl")
        assert [json.loads(row)["prediction"] for row in (tmp_path / f"{name}.jsonl").open()] == expected

    (bare / "rows.csv").write_text("id,pic\n1,1.png\n2,\n")
    renamed = "--data.path", bare / "rows.csv", "--data.image", "pic", "--max-new-tokens", 4
    assert "the row has no image" in cli("generate", run, *renamed, "--to", tmp_path / "some.jsonl")
    assert [json.loads(row)["prediction"] or None for row in (tmp_path / "some.jsonl").open()] == [expected[1], None]
    (bare / "rows.csv").unlink()

    cli("generate", run, "--data.path", bare, "--choices", "auto", "--to", tmp_path / "labels.csv")
    labelled = list(csv.DictReader((tmp_path / "labels.csv").open(encoding="utf-8-sig")))
    assert len({row["confidence"] for row in labelled}) == 8
    scored = json.loads(cli("eval", run, "--data.path", table, "--choices", "auto", "--json"))
    right = [row["prediction"] == LABELS[n % 2] for n, row in enumerate(labelled)]
    assert scored["classification"]["accuracy"] == sum(right) / 8
    for n in range(8):
        (bare / LABELS[n % 2]).mkdir(exist_ok=True)
        (bare / f"{n}.png").rename(bare / LABELS[n % 2] / f"{n}.png")
    for more in (), ("--data.completion", "{label}"):
        by_class = json.loads(cli("eval", run, "--data.path", bare, *more, "--json"))
        assert by_class["adapter"]["loss"] == pytest.approx(scored["adapter"]["loss"], rel=1e-5)
    assert "no image for it" in cli("generate", run, "--prompt", "<image>What?", fails=True)

    turns = (
        f"/image nothing.png\n/image {table.with_name('1.png')}\n\n/reset\n/image '{table.with_name('0.png')}'\nWhat?\n"
    )
    monkeypatch.setattr("sys.stdin", io.StringIO(turns))
    output = cli("chat", run, "--max-new-tokens", 4)
    assert output.startswith(escape(f"{expected[1]}\n{expected[0]}\n")) and "nothing.png is missing" in output


def test_the_report_has_thumbnails(run):
    import PIL.Image

    found = re.findall(r'<img [^>]*src="data:image/jpeg;base64,([^"]+)"', (run / "report.html").read_text())
    assert found and all(PIL.Image.open(io.BytesIO(base64.b64decode(x))).size == (24, 24) for x in found)


def test_a_merged_folder_has_its_tower_its_processor_and_its_prompt(cli, run, seeing, table, tmp_path):
    assert "overrides" not in cli("export", run, "--format", "merged", "--to", tmp_path / "merged")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "merged")
    expected = tiny.stock_inputs(seeing(), [turn("user", "What?", picture(1))], prompt=True, do_image_splitting=False)
    for asked in turn("user", picture(1)), turn("user", picture(1), "What?"):
        inputs = processor.apply_chat_template(
            [asked], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        assert fq.tree.equal(dict(inputs), expected)
    assert_close(helpers.stock(tmp_path / "merged")(**inputs).logits, in_peft(run, seeing)(**inputs).logits, 1e-4)
    one = "--image", table.with_name("1.png"), "--max-new-tokens", 4
    assert cli("generate", tmp_path / "merged", *one) == cli("generate", run, *one)
    cli("export", run, "--to", tmp_path / "adapter")
    assert cli("generate", tmp_path / "adapter", *one) == cli("generate", run, *one)
    assert not transformers.AutoProcessor.from_pretrained(tmp_path / "adapter").image_processor.do_image_splitting
    assert "--mmproj" in cli("export", run, "--format", "gguf", "--to", tmp_path / "gguf", fails=True)


def test_the_server_takes_data_urls_only(run, seeing, table):
    import openai

    server = helpers.start("-m", "fnqlora", "serve", run, "--port", 0, "--device", "cpu")
    try:
        client = openai.OpenAI(base_url=re.search(r"http://\S+", server.stdout.readline())[0], api_key="none")

        def ask(url):
            content = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
            reply = client.chat.completions.create(
                model="colours", messages=[{"role": "user", "content": content}], max_tokens=4
            )
            return reply.choices[0].message.content

        for n, padding in (0, 0), (1, 5_000_000):
            url = (
                "data:image/png;base64,"
                + base64.b64encode(table.with_name(f"{n}.png").read_bytes() + bytes(padding)).decode()
            )
            assert ask(url) == stock_reply(in_peft(run, seeing), seeing, turn("user", "What?", picture(n)))
        path = table.with_name("0.png")
        for url in str(path), path.as_uri(), str(client.base_url) + "models":
            with pytest.raises(openai.BadRequestError, match="no data URL"):
                ask(url)
        with pytest.raises(openai.BadRequestError, match="damaged"):
            ask("data:image/png;base64,AAAA")
    finally:
        server.terminate()
        server.communicate()


def test_dpo_compares_replies_to_the_same_image(seeing, table, tmp_path):
    folder, pictures = seeing("gemma3"), [picture(0), picture(1)]
    rows = [{"prompt": "What?", "chosen": "red", "rejected": "tan", "images": [x]} for x in pictures]
    pairs = fq.data.load(rows, fq.load_tokenizer(folder), preference=True)
    model, base = fq.load(folder, device="cpu")
    lora = helpers.trained_lora(model, base)
    theirs = helpers.in_peft(folder, model, base, lora, tmp_path)

    def logprob(pixels, reply):
        inputs = tiny.stock_inputs(folder, [turn("user", pixels, "What?"), turn("assistant", reply)])
        return theirs(**inputs).logits[0, -5:-1].log_softmax(1)[range(4), inputs["input_ids"][0, -4:]].sum()

    margins = torch.stack([logprob(x, "red") - logprob(x, "tan") for x in pictures])
    with theirs.disable_adapter():
        margins -= torch.stack([logprob(x, "red") - logprob(x, "tan") for x in pictures])
    (batch,) = next(fq.data.batches(pairs, 2, share_prefixes=True))
    assert_close(fq.dpo_loss()(model, base, lora, batch, None)[0], -torch.nn.functional.logsigmoid(0.1 * margins).sum())


def test_grpo_samples_and_trains_on_the_image(cli, seeing, encodings, tmp_path):
    folder = seeing("qwen3-vl")
    rows = [{"prompt": "What?", "image": picture(n), "answer": "red"} for n in range(3)]
    prompts = fq.data.load(rows, fq.load_tokenizer(folder), prompts=True)
    model, base = fq.load(folder, device="cpu")

    def length(completion_ids, **_):
        return [sum(tokens) / 999 for tokens in completion_ids]

    options = {"loss_fn": fq.grpo(length, samples=3, max_new_tokens=4), "held_out": prompts.select([2]), "epochs": 2}
    states = [fq.fit(model, base, prompts, tmp_path / x, share_prefixes=x, **options) for x in ("on", "off")]
    assert len(encodings) == 3 and all(row["grad_norm"] for row in metrics(tmp_path / "on"))
    assert_close(*(torch.tensor([row["grad_norm"] for row in metrics(tmp_path / x)]) for x in ("on", "off")), 1e-3)
    assert states[0].step == 2 and "<img " in (tmp_path / "on" / "report.html").read_text()
    assert json.loads(cli("eval", tmp_path / "on", "--json"))["examples"] == 1


def test_sources_with_and_without_images_mix(cli, seeing, table, sums, tmp_path):
    sources = [{"path": str(table), "image": "scan", "weight": 2}, {"path": str(sums)}]
    (tmp_path / "mix.yaml").write_text(json.dumps({"data": {"sources": sources, "processor_kwargs": ONE_TILE}}))
    output = cli(
        "train", "--config", tmp_path / "mix.yaml", "--model", seeing(), "--max-steps", 1, "--out", tmp_path / "run"
    )
    assert "26 examples" in output and "16 images in 64 tokens" in output


def test_a_base_is_calibrated_on_images_and_keeps_its_tower(cli, seeing, table, tmp_path):
    data = "--data.path", table, "--data.image", "scan"
    cli("quantize", "--model", seeing("gemma3"), *data, "--dtype", "float32", "--to", tmp_path / "nf4")
    dataset = fq.data.load(table, fq.load_tokenizer(tmp_path / "nf4"), fq.data.DataConfig(image="scan"))
    (batch,) = next(fq.data.batches(dataset, 8))
    exact = fq.token_logprobs(*fq.load(seeing("gemma3"), quantize="none", device="cpu"), None, batch)
    calibrated, plain = (
        fq.token_logprobs(*fq.load(x, device="cpu"), None, batch) for x in (tmp_path / "nf4", seeing("gemma3"))
    )
    assert helpers.relative(calibrated, exact) < helpers.relative(plain, exact)


def test_marks_teachers_and_tools_see_the_images(seeing, table, tmp_path):
    model, base = fq.load(seeing(), quantize="none", device="cpu")
    tokenizer, config = fq.load_tokenizer(seeing()), fq.data.DataConfig(processor_kwargs=ONE_TILE, template="plain")
    teacher = tmp_path / "teacher"
    fq.save_adapter(teacher, model, helpers.trained_lora(model, base))

    class Telling:
        def reset(self):
            return " Look."

    def varied(completion_ids):
        return list(map(sum, completion_ids))

    objectives = {
        "kto": (fq.kto(), {"marked": True}, {"completion": "red", "label": True}),
        "distill": (fq.distill(teacher, max_new_tokens=3), {"prompts": None}, {}),
        "grpo": (fq.grpo(varied, environment=Telling, samples=2, max_new_tokens=3), {"prompts": True}, {}),
    }
    for name, (loss_fn, reading, columns) in objectives.items():
        for n in 0, 1:
            rows = [{"prompt": "What?", "image": str(table.with_name(f"{n}.png"))} | columns]
            fq.fit(
                model, base, fq.data.load(rows, tokenizer, config, **reading), tmp_path / f"{name}{n}", loss_fn=loss_fn
            )
        first, second = (metrics(tmp_path / f"{name}{n}")[0]["grad_norm"] for n in (0, 1))
        assert first != second and first > 0, name
