"""The manual's examples and the notebooks, run on a tiny model."""

import io
import re
import runpy
import shlex
import sys

import nbclient
import nbformat
import pytest

import fnqlora as fq
from fnqlora.cli import parsing
from fnqlora.io.load.presets import PRESETS, Preset
from tests import helpers
from tests.helpers import ROOT
from tests.vision import tiny as seeing

LABELS = "lost", "stolen"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each fnqlora command in the page's shell examples."""
    for block in blocks(page, "sh"):
        for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
            if match := re.search(r"(train\.py|\bfnqlora )(.*)", line):
                yield ["train"] * (match[1] == "train.py") + shlex.split(match[2], comments=True)


@pytest.fixture
def workspace(tiny, sums, tmp_path, monkeypatch):
    """A directory with the files that the manual names, where the default model is the tiny one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    monkeypatch.setitem(PRESETS, "smollm2-135m", Preset(str(tiny), {}))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "train.jsonl").write_text(sums.read_text())
    (tmp_path / "tickets.csv").write_text("text,category\n" + "".join(f"card {n},{LABELS[n % 2]}\n" for n in range(20)))
    helpers.write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello.", "rejected": "No."}])
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, workspace, cli):
    """Commands are run, and then the Python. Those that need more than this process are only parsed."""
    if "draw_charts.py charts" in page.read_text():
        runpy.run_path(ROOT / "examples" / "draw_charts.py")["main"](workspace / "charts", labelled=12, new=2)
        seeing.save("idefics3", workspace / "HuggingFaceTB" / "SmolVLM-256M-Instruct")  # A folder wins over the hub.
    if "warehouse.py >" in page.read_text():
        row = runpy.run_path(ROOT / "examples" / "warehouse.py")["row"]
        helpers.write_jsonl(workspace / "bins.jsonl", map(row, range(4)))
    if "--distill.teacher" in page.read_text():
        fq.testing.save_tiny_model(workspace / "HuggingFaceTB" / "SmolLM2-360M-Instruct")
    for name, *flags in commands(page):
        if "examples/warehouse.yaml" in flags:  # A tiny model has no ChatML, and learns no call.
            flags += ["--data.template", "plain", "--max-steps", "1", "--grpo.samples", "2"]
        flags += ["--max-steps", "1"] * bool({"kto", "distill"} & set(flags))
        config = parsing.parse(name, flags)
        files = config.data.path if hasattr(config, "data") else ()
        model = getattr(config, "model", None) or "smollm2-135m"
        small = (model == "smollm2-135m" or (workspace / model).is_dir()) and all(
            (workspace / f).exists() for f in files
        )
        small = small and (page.name != "server.md")  # whose run is the README's
        if name == "plan" or (
            small and not {"check", "serve", "--placement.shard", "gguf", "--tasks"} & {name, *flags}
        ):
            cli(name, *flags)
    namespace = {}
    for block in blocks(page, "python"):
        exec(block, namespace) if "OpenAI(" not in block else compile(block, page, "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], anchor


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_are_committed_with_their_plots(path, monkeypatch):
    def plots():
        return sum(
            "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
        )

    monkeypatch.setenv("FNQLORA_TOY", "1")
    notebook = nbformat.read(path, as_version=4)
    committed = plots()
    nbclient.execute(notebook, cwd=ROOT, timeout=600)
    assert plots() == committed and (committed or "has not been tried" in notebook.cells[0].source)
