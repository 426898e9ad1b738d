import warnings

import pytest

from tests.data.tiny import make_tokenizer


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FNQLORA_CACHE", str(folder))
    return folder / "data"


@pytest.fixture(autouse=True)
def _drops_are_expected():
    warnings.filterwarnings("ignore", "Dropped ")


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
