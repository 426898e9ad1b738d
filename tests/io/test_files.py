"""An output is whole or absent, wherever it goes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fnqlora.errors import UserError
from fnqlora.io import files
from tests.helpers import ROOT

WRITER = """
import sys
from pathlib import Path
from fnqlora.io import files

with files.new_folder(Path(sys.argv[1])) as folder:
    (folder / "weights").write_text("half")
    print(folder, flush=True)
    input()
"""
# Rights do not bind root, so the writer is a user without any, once it has imported what it needs.
AS_A_USER = """
import os, sys
from pathlib import Path
from fnqlora.errors import UserError
from fnqlora.io import files

os.chdir(sys.argv[1])
if os.geteuid() == 0:
    os.setuid(65534)
for name in sys.argv[2:]:
    try:
        files.require_new_folder(Path(name), "--to")
    except UserError as error:
        print(error)
        continue
    with files.new_folder(Path(name)) as folder:
        (folder / "config.json").write_text("{}")
"""


def write(path):
    files.require_new_folder(path, "--to")
    with files.new_folder(path) as folder:
        (folder / "config.json").write_text("{}")
        (folder / "inner").mkdir()
        (folder / "inner" / "weights").write_text("whole")


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("name", ["new", "missing/parents/new", "../empty", ".", "../link", "../dangling", "../disk"])
def test_every_kind_of_destination_is_written(name, tmp_path, monkeypatch):
    for folder in "here", "empty", "disk/lost+found":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "link").symlink_to("empty")
    (tmp_path / "dangling").symlink_to("not/yet")
    monkeypatch.chdir(tmp_path / "here")
    path = Path(name)
    before = path.exists() and path.stat().st_ino

    write(path)
    assert set(names(path)) - {"lost+found"} == {"config.json", "inner", "inner/weights"}
    assert not before or path.stat().st_ino == before  # A mount point cannot be replaced.
    assert (tmp_path / "link").is_symlink() and (tmp_path / "dangling").is_symlink()
    assert not list(tmp_path.rglob(f"{files.PARTIAL}*"))


def test_rights_are_those_of_the_folder_itself():
    with tempfile.TemporaryDirectory() as name:  # pytest's own cannot be entered by another user
        parent = Path(name)
        for folder, mode in ("mine", 0o777), ("theirs", 0o555):
            (parent / folder).mkdir()
            (parent / folder).chmod(mode)
        parent.chmod(0o555)
        command = [sys.executable, "-c", AS_A_USER, parent, "mine", "theirs", "new/deeper"]
        output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
        refusal = "cannot be written: Permission denied. Pass another --to."
        assert output.splitlines() == [f"theirs {refusal}", f"new/deeper {refusal}"]
        assert names(parent) == ["mine", "mine/config.json", "theirs"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("file", "not empty"),
        (".", "not empty"),
        ("file/new", "no folder"),
        ("loop", "links"),
        ("a/" + "b" * 300, "long"),
    ],
)
def test_any_other_is_refused(name, cause, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UserError, match=f"{cause}.* Pass another --to"):
        files.require_new_folder(tmp_path / name, "--to")
    files.require_writable(tmp_path / "file", "--to")
    assert names(tmp_path) == ["file", "loop"] and (tmp_path / "file").read_text() == "mine"


def test_a_failure_leaves_nothing(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="No space"), files.new_folder(tmp_path / "missing" / "new"):
        raise OSError(28, "No space left on device")

    def interrupted(source, target, replace=os.replace):
        if target == tmp_path / "config.json":
            assert (tmp_path / "inner" / "weights").exists()
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path)
    assert names(tmp_path) == []


def test_what_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="meanwhile"), files.new_folder(tmp_path) as folder:
        (folder / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("theirs")
    assert (tmp_path / "config.json").read_text() == "theirs"


def test_a_killed_process_s_scratch_is_cleared_and_a_live_one_s_is_not(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        scratch = Path(process.stdout.readline().strip())
        with files.staging(tmp_path, tmp_path):
            assert (scratch / "weights").exists()
        process.kill()
    (tmp_path / ".partial-0123abcd" / "of a release without locks").mkdir(parents=True)
    write(tmp_path)
    assert names(tmp_path) == ["config.json", "inner", "inner/weights"]


def test_only_our_own_scratch_is_cleared(tmp_path):
    for name in ".partial-results", ".partial-0000000a", ".partial-0000000b":
        (tmp_path / name).mkdir()
        (tmp_path / name / "host").write_text("another machine")
    os.utime(tmp_path / ".partial-0000000b" / "host", (0, 0))
    (tmp_path / "link").symlink_to("file")
    files.write_text(tmp_path / "link", "text")
    assert sorted(os.listdir(tmp_path)) == [".partial-0000000a", ".partial-results", "file", "link"]
    assert (tmp_path / "file").read_text() == "text"
