"""The examples' readers, on files as people make them."""

import argparse
import importlib
import sys
from unittest import mock

import datasets
import numpy as np
import pytest
from PIL import Image

from tests.integration.examples.support import EXAMPLES, write_stripes

with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
    inputs, tables, texts, images = (
        importlib.import_module(f"inputs{name}") for name in ("", ".tables", ".texts", ".images")
    )

PLAIN = 'text,label\n"Café, ""the"" best\never",007\nNA,None\n'
COLUMNS = [['Café, "the" best\never', "NA"], ["007", "None"]]


def table(folder, content):
    (folder / "data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / "data.csv"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN + '\ufeff"text","label"\n',
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        "My reviews,\n\n" + PLAIN + ",\n\ntext,label\n",
        'sep=;\nid; Label ;TEXT;\n1;007;"Café, ""the"" best\never";\n2; None ;NA',
        'text\tlabel\n"Café, ""the"" best\never"\t007\nNA\tNone\n',
    ],
    ids=["plain", "BOM", "joined files", "CRLF", "CR", "title and empty rows", "semicolons", "tabs"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content):
    assert tables.read_csv(table(tmp_path, content), ["text", "label"]) == COLUMNS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        ("review,stars\ngood,5\n", "no header with the columns .* starts with 'review,stars'"),
        ("text,label\n", "no rows"),
        ("text,label,Label\na,b,c\n", "line 1: .* heads two columns"),
        ('text,label\n"two\nlines",a\ngood, really,b\n', "line 4 has more cells than the header"),
        ("text,label,\ngood, really,b\n", "line 2 has more cells than the header"),
        ("text,label,note\na,b,c\ngood, really,b,\n", "line 3 has more cells than the header"),
        ("text,label\ngood,a\nbad\n", "line 3 has nothing in the column 'label'"),
        ('text,label\n"open,a\nbad,b\n', "line 2: unexpected end of data"),
        ("text,label\ngood,a\nCafé,b\n".encode("cp1252"), "line 3: this is not UTF-8"),
        (PLAIN.encode("utf-16"), "line 1: this is not UTF-8"),
        (b"PK\x03\x04\0\0", "not a text file"),
        ("text,label\ngood,a\nfine,a\n", "at least two classes"),
        ("text,label\nv,spam\nw,spam\nx,ham\ny,ham\nz,sapm\n", "only one sample of the class 'sapm'"),
    ],
)
def test_a_bad_table_is_refused_with_its_place_and_cause(tmp_path, content, message):
    with pytest.raises(inputs.InputError, match=message):
        texts.load_texts(table(tmp_path, content))


def test_a_missing_table_is_refused(tmp_path):
    with pytest.raises(inputs.InputError, match=r"Cannot read .*absent\.csv"):
        texts.load_texts(tmp_path / "absent.csv")
    with pytest.raises(inputs.InputError, match="Pass --csv too"):
        texts.load_texts(text_column="review")


def test_spellings_of_a_label_are_one_class():
    assert tables.unify_labels(["Spam", "spam", "1", "1.0", "1.5", "10"]) == ["Spam", "Spam", "1", "1", "1.5", "10"]


def test_each_class_is_in_both_splits_and_each_sample_in_one():
    labels = ["rare"] * 2 + ["common"] * 50
    training, held_out = inputs.split(labels)
    assert sorted(training + held_out) == list(range(52))
    assert sorted(labels[index] for index in held_out) == ["common"] * 10 + ["rare"]


def test_mrpc_gets_the_columns_of_a_table_of_pairs(monkeypatch):
    """With a double for the hub, which has the columns of MRPC."""
    part = datasets.Dataset.from_dict({"sentence1": ["a"], "sentence2": ["b"], "label": [1], "idx": [0]})
    hub = mock.Mock(return_value=datasets.DatasetDict(train=part, validation=part, test=part))
    monkeypatch.setattr(datasets, "load_dataset", hub)
    rows = [{"text": "a", "pair": "b", "label": 1}]
    assert {name: each.to_list() for name, each in texts.load_texts().items()} == {"train": rows, "validation": rows}
    hub.side_effect = ConnectionError("no route")
    with pytest.raises(inputs.InputError, match=r"no route\nPass your own data with --csv"):
        texts.load_texts()


def test_an_image_folder_is_read_without_its_clutter(tmp_path):
    write_stripes(tmp_path, 5)
    for name in (".DS_Store", "down/Thumbs.db", "down/._0.png", ".ipynb_checkpoints/0.png", "down/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("clutter")
    (tmp_path / "down" / "more").mkdir()
    (tmp_path / "down" / "1.png").rename(tmp_path / "down" / "more" / "1.PNG")
    with pytest.warns(UserWarning, match=r"left out: 1, such as .*notes\.txt"):
        training, held_out, classes = images.load_images(tmp_path, 16)
    assert (len(training), len(held_out), classes) == (8, 2, ["across", "down"])
    for pixels, label in [*training, *held_out]:
        assert pixels.shape == (3, 16, 16) and (pixels[0, 0].max() > 0.5) == label


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    dark_left = np.tile(np.repeat(np.uint8([51, 255]), 2), (4, 1))
    turned, exif = Image.fromarray(dark_left).rotate(90), Image.Exif()
    exif[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(dark_left.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([dark_left * (dark_left < 255), np.uint8(dark_left < 255) * 255])).save(
        tmp_path / "clear.png"
    )
    for pixels, _ in images.Images(sorted(tmp_path.iterdir()), [0, 0, 0], 4):
        np.testing.assert_allclose(pixels, np.stack([dark_left / 255] * 3), atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: folder / "absent", "is not a folder"),
        (lambda folder: folder / "down", "has no subfolders"),
        (lambda folder: (folder / "empty").mkdir(), "empty has no images"),
        (lambda folder: (folder / "down" / "0.png").unlink(), "only one sample of the class 'down'"),
        (lambda folder: (folder / "down" / "2.jpg").touch(), r"Cannot read the image .*2\.jpg"),
        (lambda folder: write_stripes(folder / "down" / "train").parent, "are splits, and not classes"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, damage, message):
    folder = damage(write_stripes(tmp_path, 2)) or tmp_path
    with pytest.raises(inputs.InputError, match=message):
        images.load_images(folder)


def test_bad_flags_are_refused_before_training(tmp_path):
    for text in ("0", "-1", "nan", "inf"):
        with pytest.raises(argparse.ArgumentTypeError, match="above 0"):
            inputs.positive(float)(text)
    with pytest.raises(argparse.ArgumentTypeError, match="is a file"):
        inputs.output_folder(table(tmp_path, "") / "model")
