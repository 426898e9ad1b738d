import functools

import pytest

from tests.vision import tiny


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a family's tiny checkpoint."""
    return functools.cache(lambda name="idefics3": tiny.save(name, tmp_path_factory.mktemp(name)))
