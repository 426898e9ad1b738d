import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnqlora.data import DataConfig, cache, load
from fnqlora.data.report import summary
from fnqlora.errors import UserError
from tests.data.tiny import STYLES, jsonl, make_tokenizer

ROWS = [{"question": "é" * size, "answer": "B" * (size - 1)} for size in range(1, 30)]
CONFIG = DataConfig(max_length=60)


@pytest.fixture
def builds(monkeypatch):
    folders, create = [], cache._create
    monkeypatch.setattr(cache, "_create", lambda folder, *rest: (folders.append(folder), create(folder, *rest)))
    return folders


@pytest.fixture
def path(write):
    return write("a.jsonl", jsonl(ROWS))


def contents(data):
    return [[array.tolist() for array in example] for (example,) in data], data.fingerprint, data.template


def test_a_second_start_builds_nothing_even_if_the_file_moved(tokenizer, path, builds):
    first = load(path, tokenizer, CONFIG)
    second = load(shutil.move(path, path.with_name("b.jsonl")), tokenizer, CONFIG)
    assert len(builds) == 1 and contents(first) == contents(second) == contents(load(ROWS, tokenizer, CONFIG))
    assert summary(second) == [line.replace("a.jsonl", "b.jsonl") for line in summary(first)]


def test_content_settings_template_and_tokenizer_are_in_the_key(tokenizer, path, write):
    template = write("t.jinja", STYLES["gemma"])
    found = [load(path, tokenizer), load(path, tokenizer, CONFIG), load(path, make_tokenizer(adds_bos=True))]
    found.append(load(path, tokenizer, DataConfig(template=template)))
    found.append(load(path, tokenizer, DataConfig(template=write("t.jinja", STYLES["phi3"]))))
    found.append(load(write("a.jsonl", path.read_bytes().replace(b"B", b"C")), tokenizer))
    assert len({data.fingerprint for data in found}) == len(found)


@pytest.mark.parametrize("name", ["ids", "mask", "index", "entry.json"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_entry_is_rebuilt(tokenizer, path, builds, name, damage):
    expected = contents(load(path, tokenizer))
    file = builds[0] / name
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    if damage != "delete":
        file.write_bytes(content if damage == "flip" else content[:8])
    assert contents(load(path, tokenizer)) == expected and len(builds) == 2


def test_starts_at_the_same_time_build_once(tokenizer, path, builds):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: contents(load(path, tokenizer)), range(4)))
    assert len(builds) == 1 and found == [found[0]] * 4


def test_a_cache_that_cannot_be_written(tokenizer, path, monkeypatch):
    monkeypatch.setenv("FNQLORA_CACHE", str(path))
    with pytest.raises(UserError, match="Set FNQLORA_CACHE"):
        load(path, tokenizer)


def test_the_tokenizers_last_call_does_not_matter_and_it_is_left_as_it_was(tokenizer):
    used = make_tokenizer()
    used(["a"], padding="max_length", truncation=True, max_length=4)
    before = used.backend_tokenizer.to_str()
    assert contents(load(ROWS, used)) == contents(load(ROWS, tokenizer))
    assert used.backend_tokenizer.to_str() == before


def test_past_its_limit_the_entries_used_longest_ago_go(tokenizer, write, builds, monkeypatch):
    a, b, c = (write(f"{name}.jsonl", jsonl([row | {"answer": name} for row in ROWS])) for name in "abc")
    mapped = load(b, tokenizer)
    size = sum(file.stat().st_size for file in builds[0].iterdir())
    monkeypatch.setenv("FNQLORA_CACHE_GB", str(2.5 * size / 2**30))
    expected = contents(mapped)
    for path in a, b, a, c:
        time.sleep(0.02)  # File times are coarse.
        load(path, tokenizer)
    assert [folder.exists() for folder in builds] == [False, True, True] and contents(mapped) == expected

    monkeypatch.setenv("FNQLORA_CACHE_GB", "0")
    assert len(load(a, tokenizer)) and [folder.exists() for folder in builds] == [False, True, False]
    monkeypatch.setenv("FNQLORA_CACHE_GB", "lots")
    with pytest.raises(UserError, match="FNQLORA_CACHE_GB is 'lots'"):
        load(a, tokenizer)
