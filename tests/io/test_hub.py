"""Downloads from a mock hub into a real cache: mirrors, revisions, half-filled caches, and why a download failed."""

import errno
import json
import re
import shutil
import time
import warnings

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

import fnqlora as fq
from fnqlora.errors import Notice
from fnqlora.io.load import hub
from tests import families, helpers
from tests.cli.reference import expected_output
from tests.io import mock_hub
from tests.io.mock_hub import REPO

OLD, NEW = "a" * 40, "b" * 40
SHARD = "model-00002-of-*.safetensors"


@pytest.fixture(scope="module")
def sharded(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("hub") / "sharded")
    (folder / hub.SINGLE).unlink()
    transformers.AutoModelForCausalLM.from_pretrained(tiny).save_pretrained(folder, max_shard_size="100KB")
    (folder / hub.TEMPLATE).write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}")
    (folder / hub.GENERATION_CONFIG).write_text('{"eos_token_id": [2, 77]}')
    (folder / "training_args.bin").write_text("of no use")
    return folder


@pytest.fixture
def server(sharded, tmp_path, monkeypatch):
    """With an empty cache. The library reads its environment once, so its constants are set in place of that."""
    with mock_hub.running() as server:
        server.commits[OLD], server.branches["main"] = sharded, OLD
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server


@pytest.fixture
def snapshot(tmp_path):
    return tmp_path / "hub" / "models--owner--model" / "snapshots" / OLD


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def loaded(name):
    """All that a model's files decide."""
    (model, _), tokenizer = fq.load(name, device="cpu"), fq.load_tokenizer(name)
    return model.fingerprint, model.stop_tokens, tokenizer.chat_template, tokenizer("Some text").input_ids


def as_another_program(folder, *left_out):
    """Fill the cache as `hf download` does."""
    for file in folder.iterdir():
        if not any(map(file.match, left_out)):
            huggingface_hub.hf_hub_download(REPO, file.name)


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("source", ["tiny", "sharded"])
def test_a_download_needs_no_listing_and_then_serves_offline(source, is_mirror, server, go_offline, request):
    folder = server.commits[OLD] = request.getfixturevalue(source)
    server.is_mirror = is_mirror
    assert loaded(REPO) == loaded(folder)
    assert sorted(server.downloads) == sorted(file.name for file in folder.iterdir() if file.suffix != ".bin")
    go_offline()
    with warnings.catch_warnings(action="error", category=Notice):
        assert loaded(REPO) == loaded(folder)


def test_the_first_command_trains_from_the_mirror_that_hf_endpoint_names(server, sums, tmp_path, monkeypatch, cli):
    server.is_mirror = True
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    for name in "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN":
        monkeypatch.delenv(name, raising=False)
    flags = "--data.path", sums, "--device", "cpu", "--data.template", "plain", "--out"
    helpers.finish(helpers.start("train.py", "--model", REPO, *flags, tmp_path / "mirror"))
    cli("train", "--model", server.commits[OLD], *flags, tmp_path / "folder")
    mirror, folder = ([row["loss"] for row in helpers.metrics(tmp_path / run)] for run in ("mirror", "folder"))
    assert mirror == pytest.approx(folder, rel=1e-6)


@pytest.mark.parametrize("lost", [SHARD, hub.INDEX, "tokenizer.json", "config.json", hub.TEMPLATE, "generation*"])
def test_a_file_that_the_cache_has_lost_is_named_offline_and_fetched_online(
    lost, server, sharded, snapshot, monkeypatch
):
    loaded(REPO)
    (file,) = snapshot.glob(lost)
    file.unlink()
    with monkeypatch.context() as offline, pytest.raises(fq.UserError, match=f"lacks {file.name} .*Unset that"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        loaded(REPO)
    assert loaded(REPO) == loaded(sharded)


@pytest.mark.parametrize(
    ("left_out", "named"),
    [
        (SHARD, "model-00002-of"),
        ("model*", f"{hub.SINGLE} or {hub.INDEX}"),
        ("tokenizer.json", "tokenizer.json"),
        ("tokenizer_config.json", "tokenizer_config.json"),
        ("config.json", "config.json"),
    ],
)
def test_so_is_one_that_another_program_left_out(left_out, named, server, sharded):
    as_another_program(sharded, left_out)
    server.refusals["*"] = 503, None
    with pytest.raises(fq.UserError, match=f"cache lacks {named}.*503.*try again"):
        loaded(REPO)
    server.refusals.clear()
    assert loaded(REPO) == loaded(sharded)


@pytest.mark.parametrize("left_out", [hub.TEMPLATE, hub.GENERATION_CONFIG])
def test_offline_a_file_that_may_never_have_existed_is_warned_of(left_out, server, sharded, go_offline):
    as_another_program(sharded, left_out)
    go_offline()
    with pytest.warns(Notice, match=f"lacks {left_out} .*once with the hub"):
        loaded(REPO)


@pytest.mark.skipif(not hasattr(huggingface_hub, "get_cached_repo_tree"), reason="needs a newer huggingface_hub")
def test_offline_a_recorded_listing_tells_a_lost_file_from_one_that_never_was(server, sharded, snapshot, go_offline):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    def record(names):
        write_tree_cache(str(snapshot.parents[1]), OLD, dict.fromkeys(names, TreeCacheEntry(size=1, blob_id="0")))

    as_another_program(sharded, hub.TEMPLATE)
    go_offline()
    record(file.name for file in sharded.iterdir())
    with pytest.raises(fq.UserError, match=f"lacks {hub.TEMPLATE} .*Unset that"):
        fq.load_tokenizer(REPO)
    record(file.name for file in snapshot.iterdir())
    with warnings.catch_warnings(action="error", category=Notice):
        assert fq.load_tokenizer(REPO).chat_template is None


def test_a_cache_that_transformers_filled_serves_offline(server, tiny, sharded, go_offline, tmp_path):
    folder = server.commits[OLD] = shutil.copytree(tiny, tmp_path / "model")
    for name in hub.GENERATION_CONFIG, hub.TEMPLATE:
        shutil.copy(sharded / name, folder)
    transformers.AutoModelForCausalLM.from_pretrained(REPO)
    transformers.AutoTokenizer.from_pretrained(REPO)
    go_offline()
    with warnings.catch_warnings(action="error", category=Notice):
        assert loaded(REPO) == loaded(folder)


def test_a_merged_export_has_the_small_files_of_a_base_that_was_cached_without_them(server, flags, cli, tmp_path):
    folder = server.commits[OLD] = shutil.copytree(server.commits[OLD], tmp_path / "base")
    (folder / "preprocessor_config.json").write_text('{"size": 7}')
    as_another_program(folder, "preprocessor_config.json", hub.GENERATION_CONFIG)
    model, base = fq.load(folder, device="cpu")
    fq.save_adapter(tmp_path / "adapter", model, helpers.trained_lora(model, base))
    cli("export", tmp_path / "adapter", "--model", REPO, "--format", "merged", "--to", tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "preprocessor_config.json").read_text()) == {"size": 7}
    assert 77 in hub.generation_stops(tmp_path / "merged")


def test_a_run_keeps_to_its_commit_when_the_branch_moves(server, tiny, flags, cli, tmp_path):
    run = tmp_path / "run"
    server.commits = {OLD: tiny, NEW: families.save("llama2", tmp_path / "new")}
    cli("train", *flags, "--model", REPO, "--data.eval-fraction", 0.2, "--out", run)
    server.branches |= {"main": NEW, "v2": NEW}
    assert "Resuming" in cli("train", "--resume", "--epochs", 2, "--out", run)
    scores = json.loads(cli("eval", run, "--json"))
    assert scores["adapter"]["loss"] == pytest.approx(helpers.metrics(run, "eval_loss")[-1]["eval_loss"], rel=1e-5)
    answer = cli("generate", run / "adapter", "--prompt", "a", "--max-new-tokens", 8)
    assert answer == expected_output(tiny, run / "adapter", "a", 8)
    assert json.loads((run / "adapter" / "adapter_config.json").read_text())["revision"] == OLD
    assert "--revision was None, now v2" in cli("train", "--resume", "--revision", "v2", "--out", run, fails=True)


def test_a_revision_can_be_chosen(server, tiny, flags, cli, tmp_path):
    server.commits[NEW], server.branches["v2"] = families.save("llama2", tmp_path / "new"), NEW
    model, _ = fq.load(REPO, revision="v2", device="cpu")
    assert (model.revision, model.config.hidden_size) == (NEW, 32)
    cli("train", *flags, "--model", REPO, "--revision", "v2", "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run" / "config.json").read_text())["revision"] == NEW
    assert "Resuming" in cli("train", "--resume", "--model", tmp_path / "new", "--out", tmp_path / "run")
    with pytest.raises(fq.UserError, match="branches, tags or commits"):
        fq.load(REPO, revision="v3")
    with pytest.raises(fq.UserError, match="a folder, which has no `revision`"):
        fq.load(tiny, revision="v2")


@pytest.mark.parametrize(
    ("refused", "refusal", "message"),
    [
        ("*", (403, "GatedRepo"), "It is gated: accept its terms .*hf auth login"),
        ("*", (401, "GatedRepo"), "It is gated"),
        ("*", (401, "RepoNotFound"), "Check its name. If it is private"),
        ("*", (403, None), "403.*refused access"),
        ("*", (404, None), "no config.json for owner/model. Check its name"),
        ("*", (500, None), "500.*try again"),
        (hub.TEMPLATE, (500, None), f"{hub.TEMPLATE} of owner/model .*500.*try again"),
        (hub.INDEX, (404, "EntryNotFound"), "has no model.safetensors on the hub. Pass .* in safetensors format"),
    ],
)
def test_a_failed_download_keeps_its_cause_and_only_a_gated_model_is_called_so(
    refused, refusal, message, server, monkeypatch
):
    server.refusals[refused] = refusal
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the library's attempts
    with pytest.raises(fq.UserError, match=message) as caught:
        fq.load(REPO)
    assert ("gated" in str(caught.value)) == (refusal[1] == "GatedRepo")


def test_no_network_and_a_full_disk_have_their_own_cures(server, monkeypatch):
    def fill_the_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fill_the_disk)
    with pytest.raises(fq.UserError, match=r"No space left.*set HF_HOME"):
        fq.load(REPO)
    server.shutdown()
    server.server_close()
    with pytest.raises(fq.UserError, match="Check the network and any proxy"):
        fq.load(REPO)


MLX = {"group_size": 64, "bits": 4}
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
UNSLOTHS = "Unsloth's 4-bit gpt-oss.*openai/gpt-oss-20b"
PER_EXPERT = {"weight_map": {"model.layers.0.mlp.experts.gate_up_projs.0.weight": "model-00001-of-00004.safetensors"}}
REFUSED = {  # what config.json gains, other files, and the message
    "mlx": ({"quantization": MLX, "quantization_config": MLX}, {}, "MLX's 4-bit type"),
    "older mlx": ({"quantization": MLX}, {}, "MLX's 4-bit type"),
    "mlx of fp8": ({"quantization": MLX, "quantization_config": {"quant_method": "fp8"}}, {}, "MLX's 4-bit type"),
    "modelopt": ({"quantization_config": NVFP4 | {"quant_method": "modelopt"}}, {}, "ModelOpt's NVFP4"),
    "modelopt's file": ({}, {hub.MODELOPT_CONFIG: {"quantization": NVFP4}}, "ModelOpt's NVFP4"),
    "compressed-tensors": (
        {"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}},
        {},
        "compressed-tensors' NVFP4",
    ),
    "unsloth": ({"model_type": "gpt_oss", "quantization_config": NF4}, {hub.INDEX: PER_EXPERT}, UNSLOTHS),
    "unsloth in one file": ({"model_type": "gpt_oss", "quantization_config": NF4, "unsloth_fixed": True}, {}, UNSLOTHS),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_kind_that_cannot_be_read_is_named_before_any_weight_is_asked_for(kind, server, tiny, sums, tmp_path, cli):
    changes, others, message = REFUSED[kind]
    folder = server.commits[OLD] = shutil.copytree(tiny, tmp_path / "quantised")
    config = {"model_type": "llama", "_name_or_path": "/where/it/was/made"} | changes
    for name, content in {"config.json": config, **others}.items():
        (folder / name).write_text(json.dumps(content))
    with pytest.raises(fq.UserError, match=message):
        fq.load(REPO)
    train = "train", "--data.path", sums, "--out", tmp_path / "run"
    for command in train, ("plan",), ("quantize", "--to", tmp_path / "nf4"):
        printed = " ".join(cli(*command, "--model", REPO, fails=True).split())
        assert re.search(message, printed) and "Pass the original model" in printed
    assert "config.json" in server.asked and not [name for name in server.asked if name.endswith(".safetensors")]


def test_a_gguf_repository_is_named_though_it_has_a_config(server, tiny, tmp_path):
    server.repo = "owner/model-GGUF"
    server.commits[OLD] = shutil.copytree(tiny, tmp_path / "gguf", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(fq.UserError, match="holds GGUF files"):
        fq.load(server.repo)
    server.commits[NEW], server.branches["main"] = tiny, NEW
    assert loaded(server.repo) == loaded(tiny)
