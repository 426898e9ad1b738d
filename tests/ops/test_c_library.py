import subprocess

import pytest

from fnqlora.ops import c_library


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Loads a library of one function, and gives its result and whether it had to be built."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "value.h").write_text("#define VALUE 1\n")
    (tmp_path / "answer.c").write_text('#include "value.h"\nint answer(void) { return VALUE + MORE; }\n')
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **kw: commands.append(command) or run(command, **kw))

    def load(more=0):
        commands.clear()
        library = c_library.load(tmp_path / "answer.c", [f"-DMORE={more}"])
        return library.answer(), any("-shared" in command for command in commands)

    return load


def test_it_is_built_again_only_if_a_header_or_a_flag_has_changed(answer, tmp_path):
    assert [answer(), answer(), answer(10), answer()] == [(1, True), (1, False), (11, True), (1, False)]
    (tmp_path / "value.h").write_text("#define VALUE 2\n")
    assert answer() == (2, True)


def test_another_cpu_with_the_same_home_builds_its_own(answer, tmp_path, monkeypatch):
    """There the same flags, such as -march=native, define other macros."""
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\nexec cc "-D$INSTRUCTIONS" "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    for instructions, is_built in ("NEW", True), ("OLD", True), ("NEW", False):
        monkeypatch.setenv("INSTRUCTIONS", instructions)
        assert answer() == (1, is_built)


@pytest.mark.parametrize("length", [0, 65, 4000])
def test_a_damaged_one_is_replaced(length, answer, tmp_path):
    answer()
    (entry,) = (tmp_path / "cache" / "fnqlora" / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:length])
    assert [answer(), answer()] == [(1, True), (1, False)]


def test_it_works_where_no_cache_can_be_written(answer, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert [answer(), answer()] == [(1, True), (1, True)]


def test_the_compiler_s_complaint_is_the_reason(tmp_path):
    (tmp_path / "bad.c").write_text("int answer(void) { return unheard_of; }\n")
    assert "unheard_of" in c_library.load(tmp_path / "bad.c", [])
