"""Images from a table of paths, and from .npz files as they are published."""

import numpy as np
import pytest
from PIL import Image

from pullback import InputError
from pullback.data.images.dataset import read_splits
from pullback.data.images.table_keys import TableKeys


@pytest.fixture
def table(tmp_path):
    for shade, name in enumerate(["cat/1", "cat/2", "dog/3"]):
        (path := tmp_path / "images" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(path)

    def read(text, **keys):
        (tmp_path / "labels.csv").write_text(text)
        return read_splits(
            tmp_path / "labels.csv", table=TableKeys(**{"image_dir": "images"} | keys)
        )

    return read


def test_a_table_gives_what_class_folders_do(table, tmp_path, capsys):
    text = "Id;Label;File\n1;dog;dog\\3.png\n2;cat;cat/2.png\n3;cat;./cat/1.png\n4;cat;cat/1.png\n"
    got, wanted = table(text + "5;;cat/9.png\n"), read_splits(tmp_path / "images")
    assert (got.digest, got.classes) == (wanted.digest, ("cat", "dog"))
    assert got.parts["train"].labels.tolist() == [0, 0, 1]
    said = capsys.readouterr().err
    assert "paths from column 'File'" in said and "Dropped 1 of 5" in said and "1 row(s)" in said


def test_named_columns_and_splits(table):
    text = "x,y,split\ncat/1.png,10,train\ncat/2.png,10,Val\ndog/3.png,9,train\n"
    got = table(text, path_column="x", label_column="y")
    assert got.classes == ("9", "10")
    assert got.parts["validation"].labels.tolist() == [1]
    assert got.parts["validation"].name(0).endswith("2.png")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,label\ncat/1.png,a\n", r"set data\.path_column .* among 'x', 'label'"),
        ("path,label,class\ncat/1.png,a,b\n", r"set data\.label_column .* 'label', 'class'"),
        ("path,label\n1.png,a\n", r"line 2: .*1\.png does not exist.*data\.image_dir"),
        ("path,label\ncat/1.png,a\ncat/7.png,b\n", r"7\.png cannot be read"),
        ("path,label\ncat/1.png,a\ncat/1.png,b\n", "line 3: cat/1.png is 'b' .* but 'a'"),
        ("path,label,split\ncat/1.png,a,train\ncat/1.png,a,test\n", "test split, but .* train"),
        ("path,label,split\ncat/1.png,a,0\n", "line 2: the split is '0'"),
    ],
)
def test_an_ambiguous_table_is_refused(table, text, message):
    with pytest.raises(InputError, match=message):
        table(text)


@pytest.mark.parametrize(
    "names", ["x_train y_train x_val y_val", "train_images train_labels val_images val_labels"]
)
def test_an_npz_file_keeps_its_validation_split(names, tmp_path, capsys):
    x, y, path = np.zeros((4, 3, 3), np.uint8), np.arange(4) % 2, tmp_path / "set.npz"
    named = dict(zip(names.split(), (x, y, x[:1], y[:1]), strict=True))
    np.savez(path, **named, ids=y)
    assert {k: len(v) for k, v in read_splits(path).parts.items()} == {"train": 4, "validation": 1}
    assert "Ignoring arrays" in capsys.readouterr().err
    np.savez(path, **dict(list(named.items())[:3]))
    with pytest.raises(InputError, match="no validation labels"):
        read_splits(path)
