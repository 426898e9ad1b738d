import pytest
import torch

import fnqlora as fq
from fnqlora.core import flat, views
from fnqlora.planner.plan import Plan
from fnqlora.runs import checkpoint
from fnqlora.runs.scores import Scores
from tests import families, helpers

BATCHES = [fq.pack(*helpers.examples(seed=seed)) for seed in range(2)]
CLIP, ADAM = fq.optim.clip_by_global_norm(0.1), fq.optim.adamw(1e-2, weight_decay=0.1)


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    monkeypatch.setattr(flat, "PART", 2000)
    model, base = fq.load(families.save("mixtral", tmp_path), fq.LoraConfig(rank=2), device="cpu")
    return model, base, helpers.trained_lora(model, base)


def addresses(state):
    return [x.data_ptr() for x in fq.tree.leaves(state) if x.ndim > 1]


@pytest.mark.parametrize(
    ("pieces", "in_place"), [((CLIP, ADAM, fq.optim.lora_plus(4)), True), ((ADAM,), True), ((ADAM, CLIP), False)]
)
def test_a_donated_state_gives_the_same_bits_in_its_own_memory(mixture, pieces, in_place):
    model, base, lora = mixture
    optimizer = fq.optim.chain(*pieces)
    pure, donated = (fq.init_state(fq.tree.copy(lora), optimizer, fq.key(0)) for _ in range(2))
    first = addresses(donated)
    for _ in range(3):
        pure, expected = fq.train_step(model, optimizer, base, pure, BATCHES)
        donated, metrics = fq.train_step(model, optimizer, base, donated, BATCHES, donate=True)
        assert fq.tree.equal((donated, metrics), (pure, expected))
    assert (addresses(donated) == first) == in_place


def test_a_donated_adapter_cannot_go_on_as_a_reference(mixture):
    model, base, lora = mixture
    pair, loss_fn = [fq.pack([[5, 6, 7], [5, 8, 9]], groups=[0, 0])], fq.dpo_loss(0.1, lora)
    state, _ = fq.train_step(
        model, ADAM, base, fq.init_state(lora, ADAM, fq.key(0)), pair, loss_fn=loss_fn, donate=True
    )
    with pytest.raises(fq.UserError, match="donated"):
        fq.train_step(model, ADAM, base, state, pair, loss_fn=loss_fn, donate=True)


def test_an_update_that_is_not_finite_in_one_part_changes_no_part(mixture):
    model, base, lora = mixture
    state = fq.init_state(lora, ADAM, fq.key(0))
    fq.tree.leaves(state.opt_state[0].mu)[-1][0] = torch.inf
    before = fq.tree.copy(state)
    after, metrics = fq.train_step(model, ADAM, base, state, BATCHES, donate=True)
    assert metrics["skipped"] and fq.tree.equal(after[:2], before[:2])


def test_a_run_that_donates_equals_one_that_does_not(flags, cli, tmp_path, monkeypatch):
    """Its checkpoints, its starting adapter and its saved step 0 must not be overwritten."""
    cli("train", *flags, "--max-steps", 1, "--out", tmp_path / "start")
    flags += ["--lora.init-from", tmp_path / "start", "--data.eval-fraction", 0.3, "--eval-every", 1]
    flags += ["--checkpoint.every", 1, "--checkpoint.keep", 9]
    monkeypatch.setattr(Scores, "best", lambda *_: 0)
    cli("train", *flags, "--out", tmp_path / "pure")
    monkeypatch.setattr(Plan, "donates", True)
    cli("train", *flags, "--out", tmp_path / "donated")
    steps = sorted(path.name for path in (tmp_path / "pure" / "checkpoints").iterdir())
    assert steps == ["0", "1", "2"]
    for step in map(int, steps):
        read = (checkpoint.read(tmp_path / name / "checkpoints", step) for name in ("pure", "donated"))
        assert fq.tree.equal(*read)


def test_a_half_written_state_is_not_saved(tiny, sums, tmp_path, monkeypatch):
    def failing_later(view, new, write=views._Donated.write):
        if new[1][1][0].steps > 1:
            raise torch.OutOfMemoryError
        write(view, new)

    monkeypatch.setattr(Plan, "donates", True)
    monkeypatch.setattr(views._Donated, "write", failing_later)
    model, base = fq.load(tiny, device="cpu")
    with pytest.raises(views.StateLost):
        fq.fit(model, base, fq.data.load(sums, fq.load_tokenizer(tiny)), tmp_path, batch_size=4)
    assert len(helpers.metrics(tmp_path)) == 1 and not list(tmp_path.glob("checkpoints/*"))
