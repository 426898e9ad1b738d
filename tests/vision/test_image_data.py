import base64
import errno
import io
import json
import os
import re
import shutil
import socket
import struct
import zlib

import datasets
import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fnqlora as fq
from fnqlora.core.batch import shared_length
from fnqlora.data import cache, loading, splitting
from fnqlora.data.images import decoding, pictures, placing
from fnqlora.data.messages import Chat
from fnqlora.data.messages import turn as chat_turn
from fnqlora.io.export import chat_template
from fnqlora.models.vision import image
from fnqlora.runs.trained import Trained
from tests.helpers import write_jsonl
from tests.vision import tiny
from tests.vision.tiny import picture, turn

Config = fq.data.DataConfig
TEMPLATES = {"prompt": "{question}", "completion": "{answer}"}


def encoded(pixels, kind="PNG", **options):
    pixels.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def as_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


PNG = encoded(picture(0))
ASKED = {"question": "What?", "answer": "red"}


@pytest.fixture(scope="module")
def tokenizer(seeing):
    return fq.load_tokenizer(seeing())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pics").mkdir()
    (tmp_path / "pics" / "a.png").write_bytes(PNG)
    (tmp_path / "pics" / "b.png").write_bytes(encoded(picture(1)))
    return tmp_path


def chat(*content):
    return {"messages": [{"role": "user", "content": list(content)}, {"role": "assistant", "content": "red"}]}


def marked(text, **columns):
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "red"}], **columns}


def seen(dataset):
    return [
        (x[0].input_ids.tolist(), x[0].mask.tolist(), [y.key for y in dataset.images(i)]) for i, x in enumerate(dataset)
    ]


@pytest.fixture(scope="module")
def expected(tokenizer):
    return seen(fq.data.load([chat({"type": "image", "image": PNG}, "What?")], tokenizer))


def test_the_tokens_are_the_processor_s_and_only_the_reply_is_learned(seeing, tokenizer, expected):
    ids, mask, _ = expected[0]
    stock = tiny.stock_inputs(seeing(), [turn("user", picture(0), "What?"), turn("assistant", "red")])
    assert ids == stock["input_ids"][0].tolist()
    assert tokenizer.decode(np.array(ids)[mask]) == "red</s>"
    ((_, everything),) = fq.data.load([marked("<image>What?", images=[PNG])], tokenizer, Config(train_on_all=True))[0]
    assert tokenizer.decode(np.array(ids)[everything]) == "user:What?</s><s>assistant:red</s>"


ROWS = {
    "a path": chat({"type": "image", "path": "pics/a.png"}, "What?"),
    "Qwen's": chat({"type": "image", "image": "pics/a.png"}, {"type": "text", "text": "What?"}),
    "OpenAI's": chat({"type": "image_url", "image_url": {"url": as_url(PNG), "detail": "high"}}, "What?"),
    "a response's": chat({"type": "input_image", "image_url": as_url(PNG)}, {"type": "input_text", "text": "What?"}),
    "Anthropic's": chat(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": as_url(PNG)[22:]}}, "What?"
    ),
    "TRL's": chat({"type": "image", "text": None}, "What?") | {"images": ["pics/a.png"]},
    "a part and its mark": chat({"type": "image", "url": "pics/a.png"}, "<image>What?"),
    "LLaMA-Factory's": marked("<image>What?", images=["pics/a.png"]),
    "no mark": marked("What?", image="pics/a.png"),
    "LLaVA's": {
        "id": 7,
        "image": "pics/a.png",
        "conversations": [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "red"}],
    },
    "Ollama's": {
        "messages": [{"role": "user", "content": "What?", "images": [as_url(PNG)[22:]]}, marked("")["messages"][1]]
    },
    "from Windows": ASKED | {"Image Path": " PICS\\A.PNG"},
}


@pytest.mark.parametrize("name", ROWS)
def test_every_way_to_write_an_image_gives_the_same_example(name, folder, tokenizer, expected):
    assert seen(fq.data.load(write_jsonl(folder / "rows.jsonl", [ROWS[name]]), tokenizer)) == expected


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("file_name,question,answer\npics/a.png,What?,red", {}),
        ("Our scans\n\nScan;Question;Answer\n;;\npics/a.png;What?;red", {"image": "scan"}),
        ('images,q,a\n"[""pics/a.png""]",What?,red', {"prompt": "{q}", "completion": "{a}"}),
        ("scan,colour\npics/a.png,red", {"image": "Scan", "prompt": "What?", "completion": "{colour}"}),
        ("scan,colour\npics/a.png,red", {"prompt": "{scan}What?", "completion": "{colour}"}),
        ("file_name,q,a\npics/a.png,What?,red", {"prompt": "{file_name}{q}", "completion": "{a}"}),
        ("images,question,answer\n['pics/a.png'],What?,red", {}),
        ("image,question,answer\npics/bare,What?,red", {}),
        ("image,colour\npics/a.png,red", {"prompt": "{image}What?", "completion": "{colour}"}),
    ],
)
def test_a_table_of_images(text, settings, folder, tokenizer, expected):
    (folder / "metadata.csv").write_text(text)
    (folder / "pics" / "bare").write_bytes(PNG)
    dataset = fq.data.load(folder, tokenizer, Config(**settings))
    assert seen(dataset) == expected and not any("not read" in note for note in dataset.stats.file_notes)


def test_hugging_face_image_columns(folder, tokenizer, expected):
    table = datasets.Dataset.from_list([ASKED | {"jpg": {"bytes": PNG, "path": "x.png"}}])
    (table := table.cast_column("jpg", datasets.Image())).to_parquet(folder / "rows.parquet")
    assert seen(fq.data.load(table, tokenizer)) == expected
    dataset = fq.data.load(folder / "rows.parquet", tokenizer)
    assert seen(dataset) == expected and dataset.images(0)[0].picture.read() == PNG
    assert dataset.with_rows().row(0).columns["jpg"]["bytes"] == "(an image)"
    ((decoded,),) = [fq.data.load([table[0]], tokenizer).images(0)]
    assert fq.tree.equal(decoded.read(), dataset.images(0)[0].read())


def test_pictures_without_a_table_and_captions(folder, tokenizer):
    wanted = seen(fq.data.load([marked("<image>", image=PNG)], tokenizer))
    write_jsonl(folder / "pics" / "metadata.jsonl", [{"file_name": "a.png", "text": "red"}])
    assert seen(fq.data.load(folder / "pics", tokenizer)) == wanted
    assert seen(fq.data.load(folder / "pics", tokenizer, Config(completion="{text}"))) == wanted
    write_jsonl(folder / "pics" / "metadata.jsonl", [{"file_name": "a.png", "width": 24, "label": "red"}])
    assert seen(fq.data.load(folder / "pics", tokenizer)) == wanted
    (folder / "pics" / "metadata.jsonl").unlink()
    (folder / "pics" / "a.txt").write_text("red\n")
    with pytest.warns(UserWarning, match="an empty assistant turn .first at b.png"):
        assert seen(fq.data.load(folder / "pics", tokenizer)) == wanted
    for label in "red", "tan":
        (folder / "classes" / label).mkdir(parents=True)
        (folder / "classes" / label / "0.PNG").write_bytes(PNG)
    assert seen(fq.data.load(folder / "classes", tokenizer))[:1] == wanted


def test_several_images_or_none(folder, tokenizer):
    rows = [
        {"old": "pics/a.png", "new": "pics/b.png", "answer": "x"},
        {"old": None, "new": "pics/a.png", "answer": "y"},
    ]
    config = Config(image=("old", "new"), prompt="Now {new} and then {old}", completion="{answer}")
    dataset = fq.data.load(write_jsonl(folder / "rows.jsonl", rows), tokenizer, config)
    assert [[x.picture.path.name for x in dataset.images(i)] for i in (0, 1)] == [["b.png", "a.png"], ["a.png"]]
    indexed = chat({"type": "image", "index": 1}, {"type": "image", "index": 0}) | {"images": [PNG, picture(1)]}
    dataset = fq.data.load([marked("Hello", images=[]), indexed], tokenizer)
    assert dataset.images(0) == () and dataset.images(1)[1].picture.read() == PNG


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


FAULTS = {
    "is missing": marked("<image>", images=["pics/c.png"]),
    "pics is missing": marked("<image><image>", images=["pics", "pics/a.png"]),
    "is damaged \\(": marked("<image>", images=[as_url(PNG[:-90])]),
    "of an unknown kind": marked("<image>", images=[as_url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")]),
    "million pixels": marked("<image>", images=[as_url(png_header(10_000, 9_000))]),
    "80 million": marked("<image>", images=[as_url(png_header(60_000, 60_000))]),
    "2 pages": marked("<image>", image=as_url(encoded(picture(0), "TIFF", save_all=True, append_images=[picture(1)]))),
    "the turns have 2 .* the row has 1": marked("<image><image>", images=["pics/a.png"]),
    "the turns have 1 .* the row has 2": marked("<image>", images=["pics/a.png", "pics/b.png"]),
    "the turns have 1 .* the row has 0": marked("<image>", images=[]),
    "no image for it": marked("Is <image> red?"),
    "nothing is fetched": marked("<image>", images=["https://127.0.0.1/a.png?size=2"]),
    "is a URL": chat({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a"}}),
    "in the assistant's turn": {"messages": [turn("user", "Draw"), turn("assistant", None)]},
    "Only text and images": chat({"type": "video", "path": "a.mp4"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_image_is_refused_by_its_row_or_skipped(fault, folder, tokenizer, expected, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    path = write_jsonl(folder / "rows.jsonl", [ROWS["a path"], FAULTS[fault]])
    with pytest.raises(fq.UserError, match=f"rows.jsonl, line 2: .*{fault}"):
        fq.data.load(path, tokenizer)
    with pytest.warns(UserWarning, match="Dropped 1 row"):
        assert seen(fq.data.load(path, tokenizer, Config(skip_bad_rows=True))) == expected


def test_what_would_go_unseen_is_refused(folder, tokenizer):
    def refused(row, message, tokenizer=tokenizer, **settings):
        with pytest.raises(fq.UserError, match=message):
            fq.data.load(write_jsonl(folder / "rows.jsonl", [row]), tokenizer, Config(**settings))

    refused(ASKED | {"scan": "pics/a.png"}, "Pass `image='scan'`")
    refused(ASKED | {"image": "pics/a.png", "photo": "pics/b.png"}, "`image=\\('image', 'photo'\\)`")
    refused(ASKED | {"image": "pics/a.png"}, "cannot see", fq.testing.tiny_tokenizer())
    refused(ASKED, "`image` names 'scan', in which no row has an image", image="scan")
    refused(ASKED, "`processor_kwargs` has no effect", processor_kwargs={"size": 3})
    refused(ROWS["a path"], "refuses `processor_kwargs`", processor_kwargs={"do_image_splitting": "false"})
    refused(marked("<image 2> or <image 1>", images=["pics/a.png"] * 2), "'<image 2>'")
    refused(marked("Picture: <img>pics/a.png</img>"), "no image for it")
    refused(ROWS["a path"], "has 'tiles'.* takes: .*do_image_splitting", processor_kwargs={"tiles": 1})
    table = datasets.Dataset.from_list([ASKED | {"image": "http://127.0.0.1:9/a.png"}]).cast_column(
        "image", datasets.Image()
    )
    with pytest.raises(fq.UserError, match="nothing is fetched"):
        fq.data.load(table, tokenizer)


def test_text_that_names_an_image_stays_text():
    rows = [{"image": "nginx:latest", "question": "Is <image> an SVG tag?", "answer": "<image>"}]
    dataset = fq.data.load(rows, tokenizer := fq.testing.tiny_tokenizer(), Config(ignore="image"))
    assert "Is <image> an SVG tag?" in tokenizer.decode(dataset[0][0].input_ids) and not dataset.has_images


def test_an_image_is_never_cut(tokenizer, expected):
    later = {"messages": [*marked("Hi" * 9)["messages"], *chat({"type": "image", "image": PNG})["messages"]]}
    long = {"messages": [turn("user", picture(0), "What?"), turn("assistant", "red" * 9)]}
    with pytest.warns(UserWarning, match="an image is never cut"):
        dataset = fq.data.load([later, long], tokenizer, Config(max_length=len(expected[0][0])))
    assert len(dataset) == 1 and len(dataset.images(0)) == 1 and dataset.stats.cut


@pytest.mark.parametrize(
    ("name", "keywords", "tokens"),
    [
        ("idefics3", {"do_image_splitting": False}, 4),
        ("idefics3", {"images_kwargs": {"size": {"longest_edge": 48}}}, 16),
        ("qwen2.5-vl", {"max_pixels": 256}, 3),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}, 48),
    ],
)
def test_the_processor_s_keywords_set_tiling_and_resolution(name, keywords, tokens, seeing):
    rows, tokenizer = [marked("<image>", image=picture(0, (48, 16)))], fq.load_tokenizer(seeing(name))
    usual, changed = (fq.data.load(rows, tokenizer, Config(processor_kwargs=x)).images(0)[0] for x in (None, keywords))
    assert usual.tokens != changed.tokens == tokens and usual.key != changed.key


def test_pixels_are_as_a_viewer_shows_them():
    def shown(pixels, kind="PNG", **options):
        return np.asarray(decoding.decode(encoded(pixels, kind, **options), "it"))

    upright, exif = picture(0, (8, 5)), PIL.Image.Exif()
    exif[0x0112] = 6
    assert (shown(upright.rotate(90, expand=True), exif=exif) == np.asarray(upright)).all()
    assert shown(PIL.Image.new("RGBA", (1, 1), (0, 0, 200, 0))).tolist() == [[[255, 255, 255]]]
    assert shown(PIL.Image.new("LA", (1, 1), (0, 128))).tolist() == [[[127, 127, 127]]]
    assert shown(PIL.Image.new("P", (1, 1), 0), "GIF", transparency=0).tolist() == [[[255, 255, 255]]]
    assert (
        np.abs(shown(PIL.Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")[0, 0] - np.array([0, 255, 255])).max() < 3
    )
    ramp = PIL.Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    for kind in "PNG", "TIFF", "PPM":
        assert shown(ramp, kind)[0, :, 0].tolist() == [0, 100, 255]


def test_the_cache_follows_the_image_files(folder, tokenizer, tmp_path_factory, monkeypatch):
    path = write_jsonl(folder / "rows.jsonl", [ASKED | {"image": f"pics/{name}.png"} for name in "ac"])

    def load(path=path):
        return loading.read(path, tokenizer, Config(skip_bad_rows=True), "examples")

    first = load()
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", None)
        assert load().fingerprint == first.fingerprint
    moved = load(shutil.copytree(folder, tmp_path_factory.mktemp("moved") / "data") / "rows.jsonl")
    assert moved.fingerprint == first.fingerprint and "moved" in str(moved.images(0)[0].picture.path)

    os.rename(folder / "pics" / "b.png", folder / "pics" / "c.png")
    both = load()
    assert len(both) == 2 and len(set(both.keys.flatten())) == 4
    shutil.copyfile(folder / "pics" / "c.png", folder / "pics" / "a.png")
    assert load().fingerprint != both.fingerprint
    with pytest.raises(fq.UserError, match=r"changed since it was read: .*a\.png"):
        both.images(0)[0].read()


def test_on_a_full_disk_the_examples_stay_in_memory(folder, tokenizer, expected, monkeypatch):
    def full(folder, entries, *_):
        next(iter(entries))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "_create", full)
    with pytest.warns(UserWarning, match="stay in memory"):
        dataset = fq.data.load(write_jsonl(folder / "rows.jsonl", [ROWS["OpenAI's"] | {"id": 1}]), tokenizer)
    assert seen(dataset) == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_a_data_url_may_be_longer_than_a_row_of_text(indent, folder, tokenizer):
    row = marked("<image>", image=as_url(PNG + bytes(7_000_000)))
    (folder / "rows.json").write_text(json.dumps([row, row] if indent else row, indent=indent))
    assert len(fq.data.load(folder / "rows.json", tokenizer)) == 1 + bool(indent)


@given(*[st.lists(st.sampled_from([5, 6, "a", "b"]), min_size=1, max_size=9)] * 2)
def test_a_shared_prefix_has_the_same_images_and_splits_none(first, second):
    def identity(pieces):
        tokens = [token for piece in pieces for token in ([piece] if isinstance(piece, int) else [9, 9, 7, 9])]
        return image.identity(
            np.array(tokens), [image.Image(x * 15, 9, 3, (), dict) for x in pieces if isinstance(x, str)]
        )

    same = next((i for i, pair in enumerate(zip(first, second, strict=False)) if len(set(pair)) > 1), len(second))
    length = sum(1 if isinstance(x, int) else 4 for x in first[: min(same, len(first) - 1)])
    assert shared_length(identity(first), identity(second)) == (length if length >= 4 else 0)


def test_questions_about_one_picture_are_held_out_together(tokenizer):
    rows = [marked(f"Is it {n}?", image=picture(seed)) for seed in range(6) for n in range(4)]
    sides = splitting.split(fq.data.load(rows, tokenizer), 0.5, seed=0)
    train, held_out = ({side.images(i)[0].key for i in range(len(side))} for side in sides)
    assert train and held_out and not train & held_out


def test_a_note_among_pictures_is_not_taken_for_the_data(folder, tokenizer):
    (folder / "pics" / "README.txt").write_text("Our pictures.")
    with pytest.raises(fq.UserError, match="text that is no caption"):
        fq.data.load(folder / "pics", tokenizer)


def test_a_column_of_images_is_one_in_every_row(folder, tokenizer):
    for names, fault in (("pics/a.png", "pics/a.pn"), "a.pn is missing"), (("a", "pics/a.png"), "none in a row above"):
        with pytest.raises(fq.UserError, match=f"line 2: .*{fault}"):
            fq.data.load(write_jsonl(folder / "rows.jsonl", [ASKED | {"image": name} for name in names]), tokenizer)


def test_a_file_s_name_in_a_prompt_is_text_to_a_model_that_cannot_see(folder):
    path, tokenizer = write_jsonl(folder / "rows.jsonl", [{"file_name": "pics/a.png"}]), fq.testing.tiny_tokenizer()
    dataset = fq.data.load(path, tokenizer, Config(prompt="Spell {file_name}", completion="{file_name}"))
    assert "Spell pics/a.png" in tokenizer.decode(dataset[0][0].input_ids)


def test_bare_bytes_are_an_image_and_a_path_beside_them_is_its_name(tokenizer, expected):
    for columns in {"jpg": PNG}, {"pages": [PNG]}, {"image": PNG, "image_path": "gone.png"}:
        assert seen(fq.data.load([ASKED | columns], tokenizer)) == expected


def test_pictures_pasted_into_a_workbook_are_refused(folder, tokenizer):
    import openpyxl
    from openpyxl.drawing.image import Image

    (book := openpyxl.Workbook()).active.append(["image", "question", "answer"])
    book.active.append([None, "What?", "red"])
    book.active.add_image(Image(folder / "pics" / "a.png"), "A2")
    book.save(folder / "rows.xlsx")
    with pytest.raises(fq.UserError, match=r"row 2: .*pasted pictures are not read"):
        fq.data.load(folder / "rows.xlsx", tokenizer)


def test_classes_are_the_first_subfolders_that_differ_and_may_be_links(folder, tokenizer):
    for name in "all/cat/2020/a.png", "all/cat/2021/b", "all/cat/notes.md":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(PNG)
    (folder / "all" / "dog").symlink_to(folder / "pics")
    dataset = fq.data.load(folder / "all", tokenizer)
    assert [tokenizer.decode(ids[mask][:-1]) for ((ids, mask),) in dataset] == ["cat", "cat", "dog", "dog"]
    assert "notes.md" in str(dataset.stats.file_notes)


def test_a_pair_may_have_its_image_in_both_conversations(tokenizer, expected):
    asked = chat({"type": "image"}, "What?")["messages"]
    row = {"chosen": asked, "rejected": [asked[0], {"role": "assistant", "content": "tan"}], "images": [PNG]}
    assert seen(fq.data.load([row], tokenizer, preference=True)) == expected


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_pillow_s_own(kind):
    from PIL import ImageOps

    for orientation in range(1, 9):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        content = encoded(picture(0, (8, 5)), kind, exif=exif)
        assert (
            decoding.decode(content, "it").tobytes()
            == ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(content))).tobytes()
        )


@pytest.mark.parametrize(
    "template", [None, "", "What?", "Q: {q}", "<image>\nQ: {q}", "{q} <image>", "See <image> and {q}"]
)
def test_an_exported_template_places_images_as_generate_does(template, tokenizer):
    trained_on = (template or "{q}").replace("{q}", "x")
    trained_on = trained_on if "<image>" in trained_on else f"<image>{trained_on}"
    shown = {"images": [pictures.of(PNG, "", None)]}
    notes = {"chat": True, "prompts": [template], "images": placing.of(Chat([chat_turn("user", trained_on, **shown)]))}
    trained, source = Trained(None, None, None, tokenizer, None, notes), chat_template.with_defaults(tokenizer, notes)
    for text in "<image>Why?", "Why?<image>", "<image>", "What?<image>", "Q: so<image>":
        ours = trained.prompter().text_of_chat(trained.filled(Chat([chat_turn("user", text, **shown)])))
        parts = turn("user", *(None if x == "<image>" else x for x in re.split("(<image>)", text) if x))
        theirs = tokenizer.apply_chat_template(
            [parts], chat_template=source, tokenize=False, add_generation_prompt=True
        )
        assert ours == theirs, text
    assert trained.filled(Chat([chat_turn("user", "x<image>", **shown)])).turns[0].message["content"] in (
        trained_on,
        "<image>x",
    )
