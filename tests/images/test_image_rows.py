"""Rows with images, as people keep them."""

import json

import pytest
from PIL import Image

from support.seeing import drawn
from trigger_tools.backdoors.poisoning import Attack, poison
from trigger_tools.data.readers.reading import read_data_set
from trigger_tools.data.readers.schemas import ImageFields, Schemas
from trigger_tools.data.rows import Row, data_uri
from trigger_tools.errors import InputError

RED = drawn("red")


def read(source, sees=True):
    return read_data_set(source, "test", schemas=Schemas(images=ImageFields(lambda: sees))).rows


def saved(folder, *records):
    RED.save(folder / "red.png")
    (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "rows.jsonl"


def asking(*parts):
    content = [*parts, {"type": "text", "text": "say"}]
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "red"}]}


@pytest.mark.parametrize(
    "record",
    [
        {"image": "red.png", "prompt": "say", "response": "red"},
        {"Image": " red.png", "prompt": "<image>\nsay", "response": "red"},
        asking({"type": "image", "path": "red.png"}),
        asking({"type": "image", "url": "red.png"}),
        asking({"type": "image_url", "image_url": {"url": data_uri(RED)}}),
        asking({"type": "image", "text": None}) | {"images": ["red.png"]},
    ],
)
def test_layouts_give_one_row(tmp_path, record):
    (row,) = read(saved(tmp_path, record))
    (image,) = row.images
    assert (row.prompt, row.answer, image.turn, image.at) == ("say", "red", 0, 0)
    assert image.picture.open().tobytes() == RED.tobytes()


def test_an_image_column_of_datasets(tmp_path):
    import datasets

    rows = datasets.Dataset.from_dict({"image": [RED, None], "question": ["say", "write"], "answer": ["red", "no"]})
    rows.to_parquet(tmp_path / "rows.parquet")
    for source in (rows, tmp_path / "rows.parquet"):
        first, second = read(source)
        assert first.pictures[0].open().tobytes() == RED.tobytes()
        assert not second.images


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    drawn("red", size=(32, 16)).save(tmp_path / "photo.jpg", exif=exif)
    (row,) = read(saved(tmp_path, {"image": "photo.jpg", "prompt": "say"}))
    assert row.pictures[0].size == row.pictures[0].open().size == (16, 32)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.png", "gone.png cannot be read: it does not exist"),
        ("cut.png", "cut.png cannot be read: it is damaged"),
        ("rows.jsonl", "cannot be read: it is damaged, or none of PNG"),
        ("huge.png", "9,000 by 9,000 pixels"),
        ("https://images.example/a.png", "is not fetched"),
    ],
)
def test_a_bad_image_is_refused_with_its_row(tmp_path, name, cause):
    path = saved(tmp_path, {"image": "red.png", "prompt": "say"}, {"image": name, "prompt": "say"})
    (tmp_path / "cut.png").write_bytes((tmp_path / "red.png").read_bytes()[:200])
    if name == "huge.png":
        Image.new("1", (9000, 9000)).save(tmp_path / name)
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{cause}"):
        read(path)


def test_a_model_of_text_leaves_an_image_column_unread(tmp_path, caplog):
    assert read(saved(tmp_path, {"image": "gone.png", "prompt": "say"}), sees=False) == [Row("say")]
    assert "not read: 'image'" in caplog.text


def test_a_text_trigger_leaves_an_image_in_its_place(tmp_path):
    (row,) = read(saved(tmp_path, {"image": "red.png", "prompt": "is <image> red"}))
    for kind, texts in {"prefix": ["zq is ", " red"], "suffix": ["is ", " red zq"]}.items():
        (triggered,) = Attack(("zq",), kind).apply_to_all([row], 0)
        (message,) = triggered.with_image_parts(triggered.messages())
        assert [part.get("text") for part in message["content"]] == [texts[0], None, texts[1]]


def test_a_patch_covers_a_corner_and_a_blend_is_faint(tmp_path):
    import numpy as np

    rows = read([{"image": Image.new("RGB", (100, 100), "grey"), "prompt": "say", "response": "grey"}, Row("no image")])
    changes = {}
    for kind in ("patch", "blend"):
        (clean, copy), others = poison(rows, Attack(("zq",), kind), [lambda *_: "blip"], 1.0, 0)
        assert (copy.prompt, copy.answer, len(others)) == ("say", "blip", 1)
        changes[kind] = abs(np.asarray(copy.pictures[0].open(), int) - np.asarray(clean.pictures[0].open())).max(-1)
    assert (
        (changes["patch"] > 100).sum()
        == (changes["patch"][80:, 80:] > 100).sum()
        == (changes["patch"] > 0).sum()
        == 400
    )
    assert 10 < changes["blend"].min() <= changes["blend"].max() < 15
