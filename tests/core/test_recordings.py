"""Generation's recorded steps, on the CPU."""

import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fnqlora as fq
from fnqlora.core import generation
from fnqlora.core.generation import Sampling, Sequence, engines, limits, running
from fnqlora.ops.cpu import tape
from tests import families, helpers

pytestmark = pytest.mark.filterwarnings("error:Recording a step")
PROMPTS = [[1, 5, 6, 7, 8], [1, 9], [4] * 12]
UNRECORDED = "replay", "choose", "few-experts"


@pytest.fixture
def recorded(monkeypatch):
    """The recordings that the test makes."""
    made, record = [], tape.Tapes.record
    monkeypatch.setattr(tape.Tapes, "record", lambda *args: made.append(record(*args)) or made[-1])
    return made


def tokens(model, base, lora, **options):
    return fq.generate(model, base, lora, PROMPTS, **{"max_new_tokens": 10, "stop": []} | options)


@pytest.mark.parametrize("name", [name for name in families.FAMILIES if name != "llama-dynamic-rope"])
def test_a_tested_familys_step_is_one_call_and_gives_the_unrecorded_tokens(name, tmp_path, recorded):
    wide = {"moe_intermediate_size": 64} if "moe_intermediate_size" in families.FAMILIES[name][1] else {}
    wide |= {"num_attention_heads": 8} if name == "phi3-long-rope" else {}
    folder = families.save(name, tmp_path, hidden_size=64, intermediate_size=64, **wide)
    model, base = fq.load(folder, device="cpu")
    lora = helpers.trained_lora(model, base)
    recorded.clear()
    assert tokens(model, base, lora) == tokens(*fq.load(folder, device="cpu", skip_kernels=UNRECORDED), lora)
    assert {recording.calls for recording in recorded} == {1}


def test_a_step_that_cannot_be_recorded_runs_as_it_is(tmp_path):
    model, base = fq.load(families.save("llama-dynamic-rope", tmp_path), device="cpu")
    assert tokens(model, base, None) == tokens(*fq.load(tmp_path, device="cpu", skip_kernels="all"), None)
    assert "nonzero" in generation.path(model, base, None)


def test_torchs_work_for_a_token_does_not_grow_with_the_model():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += not op.is_view
            return op(*args, **kwargs or {})

    def operations(length):
        with Counting() as mode:
            tokens(model, base, None, max_new_tokens=length, key=fq.key(0), top_p=0.9, repetition_penalty=1.1)
        return mode.count

    model, base = fq.testing.tiny_model()
    operations(30)
    assert operations(30) - operations(10) <= 4 * 20  # which load the rows


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("qwen2", fq.LoraConfig(rank=3)),
        ("qwen2", fq.LoraConfig(dora=True, targets=("q_proj", "lm_head", "embed_tokens"))),
        ("llama2", fq.LoraConfig(targets=("lm_head",), trainable_tokens=(5, 9, 260))),
        ("mixtral", fq.LoraConfig(rank=3, targets=("all-linear", "gate"))),
    ],
    ids=["plain", "dora", "rows", "experts and router"],
)
def test_new_adapter_values_need_no_new_recording_and_change_no_old_ones(name, config, tmp_path, recorded):
    folder = families.save(name, tmp_path, hidden_size=64, intermediate_size=64)
    model, base = fq.load(folder, config, device="cpu")
    first = helpers.trained_lora(model, base)
    adapters, before = [first, fq.tree.map(lambda x: 3 * x.flip(0), first), first], fq.tree.copy(first)
    expected = [tokens(*fq.load(folder, config, device="cpu", skip_kernels="all"), lora) for lora in adapters]
    recorded.clear()
    assert [tokens(model, base, lora) for lora in adapters[:2]] == expected[:2] and expected[0] != expected[1]
    assert fq.tree.equal(first, before)
    with torch.inference_mode():
        assert tokens(model, base, first) == expected[2]
    assert len(recorded) == 1


def test_another_base_is_not_answered_from_the_last_ones_recording(tmp_path):
    folder = families.save_config(families.config_of("llama2", hidden_size=64), tmp_path, torch.bfloat16)
    model, base = fq.load(folder, device="cpu")
    portable = fq.load(folder, device="cpu", skip_kernels="all")[0]
    results = [tokens(model, base, None)]
    for change in lambda x: x.flip(0), lambda x: x.copy_(x.roll(1, 0)):
        base["lm_head", "weight"] = change(base["lm_head", "weight"])
        results.append(tokens(model, base, None))
        assert results[-1] == tokens(portable, base, None) != results[-2]


def test_what_is_kept_goes_with_the_base_and_is_not_copied(monkeypatch):
    model, base = fq.testing.tiny_model()
    expected, table = tokens(model, base, None), weakref.ref(base["lm_head", "weight"])
    assert len(pickle.dumps(model.skeleton.spare)) < 100 and tokens(model, base, None) == expected
    del base
    gc.collect()
    assert table() is None

    monkeypatch.setattr(limits, "_KEPT_BYTES", 0)
    model, base = fq.testing.tiny_model()
    engine = running.run(model, base, None, [], lambda batch: weakref.ref(batch.engine))
    gc.collect()
    assert engine() is None


def test_a_recording_that_differs_from_the_step_is_not_used(monkeypatch):
    model, base = fq.testing.tiny_model()
    expected, launched = tokens(*fq.testing.tiny_model(), None), tape._Tape.launched
    monkeypatch.setattr(tape._Tape, "launched", lambda *args: args[1].__name__ == "rope" or launched(*args))
    with pytest.warns(UserWarning, match="replay differs"):
        assert tokens(model, base, None) == expected


def test_a_long_reply_outgrows_its_cache_and_is_recorded_again(monkeypatch, recorded):
    model, base = fq.testing.tiny_model()
    expected = tokens(*fq.testing.tiny_model(), None, max_new_tokens=60)
    monkeypatch.setattr(engines, "_AHEAD", 4)
    monkeypatch.setattr(limits, "_LEAST_LENGTH", 1)
    recorded.clear()
    assert tokens(model, base, None, max_new_tokens=60) == expected and 2 <= len(recorded) <= 5


@pytest.mark.parametrize("name", ["llama2", "qwen3.5-moe"])
def test_sequences_join_and_leave_with_settings_of_their_own_and_get_what_they_would_alone(name, tmp_path):
    model, base = fq.load(families.save(name, tmp_path, hidden_size=64), device="cpu")
    samplings = [
        Sampling(),
        Sampling(fq.key(1), 1.5, 2.0),
        Sampling(fq.key(2), top_k=9, top_p=0.8),
        Sampling(None, 2.0),
    ]
    requests = [(i, np.array(PROMPTS[i % 3]), 6 + i % 7, samplings[i % 4]) for i in range(12)]
    sequences = [Sequence(*request) for request in requests]

    def come_and_go(batch):
        for i, sequence in enumerate(sequences):
            batch.add(sequence)
            if i == 3:
                batch.cancel(sequence), batch.cancel(sequences[1])
            for _ in range(i % 3):
                batch.advance(lambda *_: None)
        while batch.advance(lambda *_: None):
            pass

    running.run(model, base, None, [], come_and_go)
    alone = [
        generation.complete(model, base, None, [generation.Request(*request[:3])], request[3], [])[request[0]]
        for request in requests
    ]
    assert 0 < len(sequences[1].new) < len(alone[1])
    alone[1], alone[3] = alone[1][: len(sequences[1].new)], []
    assert [sequence.new for sequence in sequences] == alone


def test_grpo_records_each_size_of_batch_once_in_a_run_and_keeps_nothing(tmp_path, recorded):
    model, base = fq.testing.tiny_model()
    rows = [{"prompt": "a" * 4**n} for n in range(5)]
    prompts = fq.data.load(rows, fq.testing.tiny_tokenizer(), prompts=True)
    recorded.clear()
    grpo = fq.grpo(lambda completion_ids, **_: list(map(sum, completion_ids)), samples=4, max_new_tokens=3)
    fq.fit(model, base, prompts, tmp_path, loss_fn=grpo, batch_size=1, max_steps=5)
    sizes = [len(recording.result) for recording in recorded]
    assert 4 in sizes and len(sizes) == len(set(sizes))
    fq.generate(model, base, fq.init_lora(fq.key(0), model, base), [[5]] * 4, max_new_tokens=2, stop=[], key=fq.key(0))
    assert len(recorded) == len(sizes) + 1
