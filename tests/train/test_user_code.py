"""A user's file behaves as a module that was imported."""

import pickle
import random
import sys

import pytest

from fnqlora import user_code
from fnqlora.errors import UserError
from fnqlora.evaluate import rewards

ASYNC = """
import asyncio
limit = asyncio.Semaphore(1)

async def one(text):
    async with limit:
        await asyncio.sleep(0)
        return len(text)

async def judged(completions):
    if "quit" in completions:
        raise SystemExit
    return await asyncio.gather(*map(one, completions))
"""
MODULE = """
import concurrent.futures, dataclasses, multiprocessing
from . import shared

@dataclasses.dataclass
class Verdict:
    score: "int"

def square(x):
    return x * x

def pooled(x):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(square, x).result() + shared.BONUS

if __name__ == "__main__":
    raise RuntimeError
"""


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_an_async_reward_keeps_its_semaphore_from_step_to_step(tmp_path):
    (tmp_path / "judge.py").write_text(ASYNC)
    (reward,) = rewards.resolve([f"{tmp_path / 'judge.py'}:judged"])
    for _ in range(2):
        assert rewards.score(reward, {"completions": ["a", "bb", "ccc"]}, ["row 1"]) == [1, 2, 3]
        with pytest.raises(UserError, match=r"(?s)row 1: the reward judged failed.*judge\.py.*SystemExit"):
            rewards.score(reward, {"completions": ["quit"]}, ["row 1"])


def test_it_has_its_name_its_package_and_one_copy(tmp_path):
    (package := tmp_path / "my_rewards").mkdir()
    for name, source in {"__init__": "", "shared": "BONUS = 1", "scoring": MODULE}.items():
        (package / f"{name}.py").write_text(source)
    (pooled, _), (verdict, _) = user_code.functions(package / "scoring.py", ["pooled", "Verdict"], "loss_fn")
    assert pooled(3) == 10 and pickle.loads(pickle.dumps(verdict(2))) == verdict(2)
    assert sys.modules["my_rewards.scoring"].pooled is pooled
    assert user_code.functions(package / "scoring.py", ["pooled"], "loss_fn")[0][0] is pooled


def test_it_takes_no_library_s_place_and_an_edit_is_seen(tmp_path):
    for name in "random", "edited":
        for value in 1, 2:
            (tmp_path / f"{name}.py").write_text(f"import random\ndef f(): return random.choice([{value}])")
            assert user_code.functions(tmp_path / f"{name}.py", ["f"], "loss_fn")[0][0]() == value
    assert sys.modules["random"] is random
