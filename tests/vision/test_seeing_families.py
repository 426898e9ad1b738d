import dataclasses
import pickle

import peft
import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.core import choosing
from fnqlora.models import families
from tests import helpers
from tests.helpers import assert_close, gradients, trained_lora
from tests.vision import tiny
from tests.vision.tiny import picture, turn

A, B, WIDE = picture(0), picture(1), picture(2, (40, 17))
CHATS = [
    [turn("user", "Look: ", A, "What?"), turn("assistant", "red")],
    [turn("user", "Look: ", B, "What?"), turn("assistant", "red")],  # the same tokens, and another image
    [turn("user", "Look: ", A, "Why?"), turn("assistant", "so")],  # which borrows the first one's image
    [turn("user", "No image"), turn("assistant", "none")],
    [turn("user", WIDE, B), turn("assistant", "two"), turn("user", A), turn("assistant", "three")],
]


def packed(dataset, **options):
    examples, images = [item[0] for item in dataset], map(dataset.images, range(len(dataset)))
    return fq.pack(*zip(*examples, strict=True), images=list(images), **options)


def stock_loss(model, folder, dataset):
    total = 0
    for chat, (example,) in zip(CHATS, dataset, strict=True):
        inputs = tiny.stock_inputs(folder, chat)
        assert inputs["input_ids"][0].tolist() == example.input_ids.tolist()
        logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(1)
        total -= logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0][example.mask[1:]].sum()
    return total / dataset.target_counts.sum()


def test_every_family_that_may_see_is_tested():
    assert {kind for kind, *_ in tiny.SEEING.values()} == set(families.SEEING)


@pytest.mark.parametrize("name", tiny.SEEING)
def test_loss_gradients_and_generation_equal_transformers_with_peft(name, seeing, tmp_path):
    folder = seeing(name)
    dataset = fq.data.load([{"messages": chat} for chat in CHATS], fq.load_tokenizer(folder))
    model, base = fq.load(folder, fq.LoraConfig(rank=2, vision=True), quantize="none", device="cpu")
    lora = trained_lora(model, base)
    theirs = helpers.in_peft(folder, model, base, lora, tmp_path)
    (loss := stock_loss(theirs, folder, dataset)).backward()
    ours = f"{model.skeleton.backbone_name}.layers"
    grads = {k.replace("model.language_model.layers", ours): x for k, x in helpers.peft_gradients(theirs).items()}
    assert sum(bool(grads[f"{module}.lora_B"].any()) for module in model.tower_targets) >= 6

    shared = packed(dataset, share_prefixes=True)
    assert [bool(each.inputs) for each in shared.images].count(False) == 1
    assert_close(gradients(model, base, lora, packed(dataset)), (loss, grads), 1e-4)
    assert_close(gradients(dataclasses.replace(model, remat=9), base, lora, shared), (loss, grads), 1e-4)
    theirs.save_pretrained(tmp_path / "theirs")
    assert fq.tree.equal(fq.load_adapter(tmp_path / "theirs", fq.with_lora(model, fq.LoraConfig()))[1], lora)

    asked = fq.data.load([{"messages": chat} for chat in CHATS], fq.load_tokenizer(folder), prompts=True)
    prompts, images = [item[0].input_ids for item in asked], [asked.images(i) for i in range(len(asked))]
    replies = fq.generate(model, base, lora, prompts, images=images, max_new_tokens=5, stop=[])
    chosen = []
    choosing.choose(model, base, lora, zip(prompts, images, strict=True), [[7, 8, 2], [9, 2]], chosen.append)
    for chat, reply, label in zip(CHATS, replies, chosen, strict=True):
        inputs = tiny.stock_inputs(folder, chat[:-1], prompt=True)
        assert reply == theirs.generate(**inputs, max_new_tokens=5, eos_token_id=None)[0, -5:].tolist()
        share = torch.stack([logprob_after(theirs, inputs, tokens) for tokens in ([7, 8, 2], [9, 2])]).softmax(0)
        assert label.confidence == pytest.approx(float(share[label.reply]), abs=1e-4)


@torch.no_grad()
def logprob_after(model, inputs, tokens):
    more = {"input_ids": tokens, "attention_mask": [1] * len(tokens)}
    more |= {name: [0] * len(tokens) for name in inputs if name.endswith("token_type_ids")}
    inputs = inputs | {name: torch.cat([inputs[name], torch.tensor([x])], 1) for name, x in more.items()}
    return model(**inputs).logits[0, -len(tokens) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens].sum()


@pytest.fixture
def dataset(seeing):
    return fq.data.load([{"messages": chat} for chat in CHATS], fq.load_tokenizer(seeing()))


def test_over_nf4_and_with_dora_it_equals_peft(seeing, dataset, tmp_path):
    model, base = fq.load(seeing(), fq.LoraConfig(rank=2, vision=True, dora=True), quantize="none", device="cpu")
    assert_close(*(fq.loss(model, base, x, packed(dataset)) for x in (fq.init_lora(fq.key(0), model, base), None)))
    lora = trained_lora(model, base)
    theirs = helpers.in_peft(seeing(), model, base, lora, tmp_path / "dora")
    assert_close(fq.loss(model, base, lora, packed(dataset)), stock_loss(theirs, seeing(), dataset))

    model, base = fq.load(seeing(), fq.LoraConfig(rank=2), device="cpu")
    assert not any("vision" in name for name in (*fq.tree.named(base), *model.targets))
    lora = trained_lora(model, base)
    theirs = helpers.in_peft(seeing(), model, base, lora, tmp_path / "nf4")
    assert_close(fq.loss(model, base, lora, packed(dataset)), stock_loss(theirs, seeing(), dataset))
    expected = gradients(model, base, lora, packed(dataset))[1]
    asked = fq.data.load([{"messages": CHATS[0]}], fq.load_tokenizer(seeing()), prompts=True)
    chosen, prompt = [], (asked[0][0].input_ids, asked.images(0))
    choosing.choose(model, base, lora, [prompt], [[7, 8, 2], [9, 2]], chosen.append)
    inputs = tiny.stock_inputs(seeing(), CHATS[0][:1], prompt=True)
    share = torch.stack([logprob_after(theirs, inputs, tokens) for tokens in ([7, 8, 2], [9, 2])]).softmax(0)
    assert chosen[0].confidence == pytest.approx(float(share.max()), abs=1e-4)
    assert_close(torch.func.grad(lambda x: fq.loss(model, base, x, packed(dataset)))(lora), expected)


def test_dropout_in_the_tower_does_not_depend_on_the_layout(seeing, dataset):
    model, base = fq.load(seeing(), fq.LoraConfig(rank=2, targets="fc1", dropout=0.5), device="cpu")
    assert model.tower_targets == model.targets
    state = fq.init_state(trained_lora(model, base), optimizer := fq.optim.adamw(0.1), fq.key(1))
    together, apart = (next(fq.data.batches(dataset, 5, micro_tokens=size)) for size in (9999, 1))
    results = [fq.train_step(model, optimizer, base, state, batches)[1] for batches in (together, apart)]
    assert_close(*results)
    assert abs(results[0]["loss"] - fq.loss(model, base, state.lora, together[0])) > 1e-4


@pytest.mark.parametrize("name", ["llava", "gemma4"])
def test_an_adapter_whose_targets_also_matched_the_tower_loads(name, seeing, tmp_path):
    folder, targets = seeing(name), {"llava": ["q_proj", "v_proj"], "gemma4": "all-linear"}[name]
    torch.manual_seed(0)
    theirs = peft.get_peft_model(
        helpers.stock(folder), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    theirs.save_pretrained(tmp_path)
    model, base = fq.load(folder, quantize="none", device="cpu")
    model, lora = fq.load_adapter(tmp_path, model)
    dataset = fq.data.load([{"messages": chat} for chat in CHATS], fq.load_tokenizer(folder))
    assert model.tower_targets
    assert_close(fq.loss(model, base, lora, packed(dataset)), stock_loss(theirs.eval(), folder, dataset), 1e-4)


def test_a_model_in_memory_and_a_copy_see_as_its_files_do(seeing, dataset):
    model, base = fq.load(seeing(), device="cpu")
    expected = fq.loss(model, base, None, packed(dataset))
    assert fq.loss(pickle.loads(pickle.dumps(model)), base, None, packed(dataset)) == expected
    model, base = fq.load(stock := helpers.stock(seeing()), device="cpu")
    stock.model.connector.modality_projection.proj.weight.data.zero_()
    assert fq.loss(model, base, None, packed(dataset)) == expected


def test_image_tokens_without_their_images_are_refused(seeing, dataset, tiny):
    model, base = fq.load(seeing(), device="cpu")
    ids = dataset[0][0].input_ids
    with pytest.raises(fq.UserError, match="but no image"):
        fq.loss(model, base, None, fq.pack([ids]))
    with pytest.raises(fq.UserError, match="but no image"):
        fq.generate(model, base, None, [ids])
    with pytest.raises(fq.UserError, match="its images need"):
        fq.pack([ids], images=[dataset.images(4)])
    with pytest.raises(fq.UserError, match="has none"):
        fq.load(tiny, fq.LoraConfig(vision=True))


def test_a_family_that_was_not_tested_with_images_is_refused():
    config = transformers.AutoConfig.for_model("paligemma")
    assert "'paligemma' around 'gemma' treats them has not been tested" in families.why_blind(config)
