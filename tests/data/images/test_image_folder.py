import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from pullback import InputError
from pullback.data.images import image_file
from pullback.data.images.augmentation import Augmentation
from pullback.data.images.dataset import Images, read_splits
from pullback.data.images.framing import Framing
from pullback.runs.tasks.cnn.config import DataConfig
from pullback.runs.tasks.cnn.setup import idle_keys

RAMP = np.add.outer(np.arange(40) * 4, np.arange(60)).astype(np.uint8)
COLOUR = Image.fromarray(np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], axis=-1))
GREY = Image.fromarray(RAMP)
STRETCH = Framing(side=20, channels=3, resize="stretch")


def save(root, *names, image=COLOUR, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, **options)
    return str(root / names[0])


def turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"image": COLOUR.rotate(90, expand=True), "exif": exif}


@pytest.mark.parametrize(
    ("name", "options", "same_as"),
    [
        ("a.JPG", {}, COLOUR),
        ("cmyk.jpg", {"image": COLOUR.convert("CMYK")}, COLOUR),
        ("exif.jpeg", turned_by_exif(), COLOUR),
        ("large.jpg", {"image": COLOUR.resize((1200, 800))}, COLOUR),
        ("progressive.jpg", {"progressive": True}, COLOUR),
        ("really-png.jpg", {"format": "PNG"}, COLOUR),
        ("alpha.png", {"image": COLOUR.convert("RGBA")}, COLOUR),
        ("palette.png", {"image": COLOUR.quantize()}, COLOUR),
        ("grey.jpg", {"image": GREY}, GREY),
        ("deep.png", {"image": Image.fromarray(RAMP.astype(np.uint16) * 257)}, GREY),
        ("clear.png", {"image": Image.new("LA", (9, 9))}, Image.new("L", (9, 9), 255)),
    ],
)
def test_every_kind_of_file_gives_the_picture(tmp_path, name, options, same_as):
    got = STRETCH.file(save(tmp_path, name, **options))
    wanted = same_as.convert("RGB").resize((20, 20), Image.Resampling.BILINEAR)
    assert np.abs(got - np.asarray(wanted, float)).mean() < 2


@pytest.mark.parametrize("orientation", range(10))
def test_every_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path, "a.png", exif=exif)
    with Image.open(path) as image:
        np.testing.assert_array_equal(image_file.read(path, 3, 60), ImageOps.exif_transpose(image))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_exif_does_not_spoil_a_good_picture(tmp_path):
    exif = turned_by_exif()["exif"]
    exif.update({0x010F: "Camera", 0x011A: 72.0})
    good = exif.tobytes()
    for place in range(6, len(good)):
        for value in b"\x02", b"\x05", b"\xff":
            path = save(tmp_path, "a.png", exif=good[:place] + value + good[place + 1 :])
            assert sorted(image_file.read(path, 3, 60).size) == [40, 60]


def test_crop_and_pad(tmp_path):
    path = save(tmp_path, "a.png", image=GREY)
    np.testing.assert_array_equal(Framing(side=40, channels=1).file(path)[..., 0], RAMP[:, 10:50])
    half = Framing(side=20, channels=1, crop=0.5)
    np.testing.assert_array_equal(half.file(path)[..., 0], RAMP[10:30, 20:40])
    np.testing.assert_array_equal(half.file(path, (0, 0.999))[..., 0], RAMP[:20, 40:])
    padded = Framing(side=60, channels=1, resize="pad").file(path)[..., 0]
    np.testing.assert_array_equal(padded, np.pad(RAMP, ((10, 10), (0, 0))))


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
def test_any_size_is_framed(tmp_path, resize):
    rng = np.random.default_rng(0)
    for size in [(1, 1), (1, 500), (500, 2), *rng.integers(1, 90, (12, 2)).tolist()]:
        path = save(tmp_path, "a.png", image=Image.new("L", size, 99))
        for shift in ((0, 0), (0.9999, 0.9999)):
            pixels = Framing(side=23, channels=3, resize=resize, crop=0.875).file(path, shift)
            assert pixels.shape == (23, 23, 3) and pixels.max() == 99


def test_classes_come_from_folders_and_litter_is_skipped(tmp_path):
    save(tmp_path, "10/a.PNG", "10/deep/b.png", "2/a.jpg", "train/a.png", image=GREY)
    save(tmp_path, ".cache/a.png", "2/.thumbs/a.png", "2/.b.png", "__MACOSX/2/a.png")
    (tmp_path / "2/notes.txt").write_text("no picture")
    (tmp_path / "2/loop").symlink_to(tmp_path)
    splits = read_splits(tmp_path)
    assert (splits.classes, splits.channels) == (("2", "10", "train"), 1)
    part = splits.parts["train"]
    assert {part.name(i)[len(str(tmp_path)) + 1 :]: part.labels[i] for i in range(len(part))} == {
        "10/a.PNG": 1,
        "10/deep/b.png": 1,
        "2/a.jpg": 0,
        "train/a.png": 2,
    }
    save(tmp_path, "2/colour.png")
    assert read_splits(tmp_path).channels == 3


def test_given_splits_are_kept_and_share_the_training_labels(tmp_path):
    save(tmp_path, "train/ant/1.png", "train/ant/2.png", "train/bee/1.png", "Val/bee/1.png")
    parts = read_splits(tmp_path).with_validation(0.5, 0).parts
    assert (parts["train"].labels.tolist(), parts["validation"].labels.tolist()) == ([0, 0, 1], [1])
    save(tmp_path, "test/bees/1.png")
    with pytest.raises(InputError, match=r"'bees' is in the test split.*Did you mean 'bee'"):
        read_splits(tmp_path)


def test_all_bad_files_are_listed_and_skipped_only_on_request(tmp_path, capsys):
    save(tmp_path, "a/good.jpg", "b/good.png")
    clean = read_splits(tmp_path)
    for good, bad in (("a/good.jpg", "a/cut.jpg"), ("b/good.png", "b/cut.png")):
        whole = (tmp_path / good).read_bytes()
        (tmp_path / bad).write_bytes(whole[: len(whole) * 4 // 5])
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "b/page.jpg").write_text("<html>")
    (tmp_path / "b/link.jpg").symlink_to("gone.jpg")
    with pytest.raises(InputError, match="5 of 7") as caught:
        read_splits(tmp_path)
    for cause in ("cut.jpg is trunc", "cut.png is trunc", "empty.jpg is empty", "page.jpg is not"):
        assert cause in str(caught.value)
    assert read_splits(tmp_path, skip_bad=True).digest == clean.digest
    assert "link.jpg cannot be read" in capsys.readouterr().err


def test_the_pixel_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(image_file, "MOST_PIXELS", 2000)
    with pytest.raises(InputError, match=r"a\.png is over the limit of 2,000 pixels"):
        image_file.check(save(tmp_path, "a.png"))


def test_the_digest_follows_content_and_class_but_not_place(tmp_path):
    save(tmp_path / "x", "a/1.png", "a/2.png", "b/3.png")
    digest = read_splits(tmp_path / "x").digest
    moved = shutil.move(tmp_path / "x", tmp_path / "y")
    assert read_splits(moved).digest == digest
    shutil.move(moved / "a/2.png", moved / "b/2.png")
    assert read_splits(moved).digest != digest


def test_flips_are_seeded_and_off_in_evaluation(tmp_path):
    upright = STRETCH.file(save(tmp_path, *(f"a/{i}.png" for i in range(40))))
    data = Images(read_splits(tmp_path).parts["train"], STRETCH, Augmentation(flip=True))
    assert (data.load(np.arange(40), None)["image"] == upright).all()
    images = data.load(np.arange(40), 1)["image"]
    flipped = (images == upright[:, ::-1]).all(axis=(1, 2, 3))
    assert 10 < flipped.sum() < 30 and (images[~flipped] == upright).all()


def test_folders_that_are_no_data_set(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_splits(tmp_path / "none")
    save(tmp_path, "loose.png")
    with pytest.raises(InputError, match=r"neither IDX files.*nor a folder per class"):
        read_splits(tmp_path)
    save(tmp_path, "a/1.png")
    (tmp_path / "b").mkdir()
    with pytest.raises(InputError, match="class 'b' has no image"):
        read_splits(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainData", "test"),
        ("archive/train2017", "archive/TEST-2017"),
        ("trainset", "Testing Images"),
    ],
)
def test_splits_under_other_names_do_not_become_classes(tmp_path, train, test):
    save(tmp_path, f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/dog/1.png")
    splits = read_splits(tmp_path)
    assert splits.classes == ("cat", "dog")
    assert {k: p.labels.tolist() for k, p in splits.parts.items()} == {"train": [0, 1], "test": [1]}


def test_splits_without_classes_are_refused(tmp_path):
    save(tmp_path, "train/cat.1.png", "test1/1.png")
    with pytest.raises(InputError, match="test1, train look like splits"):
        read_splits(tmp_path)


@pytest.mark.parametrize(
    "classes", [("bullet_train", "bus", "test_tube", "van"), ("goods_train", "steam_train")]
)
def test_a_class_may_have_a_splits_word_in_its_name(tmp_path, capsys, classes):
    save(tmp_path, *(f"{name}/{name}_2020/1.png" for name in classes))
    assert read_splits(tmp_path).classes == classes and not capsys.readouterr().err


@pytest.mark.parametrize("inner", [("cat", "dog"), ("train", "test")])
def test_classes_with_the_same_folders_inside_are_pointed_out(tmp_path, capsys, inner):
    save(tmp_path, *(f"{outer}/{name}/1.png" for outer in "ab" for name in inner))
    assert read_splits(tmp_path).classes == ("a", "b")
    assert "For splits, lay them out" in capsys.readouterr().err


@pytest.mark.parametrize(("gain", "floor"), [(1, 0), (16, 0), (2, 30_000), (257, 0)])
def test_16_bit_files_keep_their_contrast_in_any_part_of_the_range(tmp_path, gain, floor):
    picture = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for name, values in (("a/1.png", picture), ("b/1.png", picture // 2)):
        save(tmp_path, name, image=Image.fromarray(values * gain + floor))
    splits = read_splits(tmp_path)
    framing = Framing(side=16, channels=1, range_16_bit=splits.range_16_bit)
    pixels = Images(splits.parts["train"], framing).load(np.arange(2), None)["image"]
    np.testing.assert_array_equal(pixels[..., 0], [picture, picture // 2])


def test_depth_lost_to_a_hot_pixel_is_reported(tmp_path, capsys):
    values = RAMP.astype(np.uint16)
    values[3, 3] = 65535
    save(tmp_path, "a/1.png", image=Image.fromarray(values))
    read_splits(tmp_path)
    assert "falls on 1 of the 256 levels" in capsys.readouterr().err


def test_dim_16_bit_colour_is_refused(tmp_path):
    rows = np.asarray(COLOUR).astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 60, 40, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    with pytest.raises(InputError, match=r"1\.png has 16-bit colour.*range 0 to 255"):
        read_splits(tmp_path)


def test_a_transparent_16_bit_value_goes_on_white(tmp_path):
    image = Image.fromarray(np.array([[300, 301, 30000]], np.uint16))
    path = save(tmp_path, "a.png", image=image, transparency=300)
    assert np.asarray(image_file.read(path, 1, 32)).tolist() == [[255, 1, 117]]


@pytest.mark.parametrize("size", [(500, 375), (375, 500), (333, 500), (259, 256), (100, 77)])
def test_the_centre_crop_is_torchvisions(tmp_path, size):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8))
    got = Framing(side=224, channels=1, crop=0.875).file(save(tmp_path, "a.png", image=photo))
    resized = photo.resize([int(256 * n / min(size)) for n in size], Image.Resampling.BILINEAR)
    left, top = (round((n - 224) / 2) for n in resized.size)
    expected = np.asarray(resized, int)[top : top + 224, left : left + 224]
    np.testing.assert_allclose(got[..., 0], expected, atol=1)


@pytest.mark.parametrize(
    ("size", "keys", "idle"),
    [
        ((40, 40), {"offset": True}, ["offset"]),
        ((40, 40), {"offset": True, "crop": 0.8}, []),
        ((60, 40), {"offset": True}, []),
        ((60, 40), {"offset": True, "resize": "stretch", "crop": 0.8}, ["crop", "offset"]),
        (None, {"offset": True, "resize": "pad", "skip_bad": True}, ["resize", "skip_bad"]),
    ],
)
def test_keys_that_can_do_nothing_are_named(tmp_path, size, keys, idle):
    if size:
        save(tmp_path, "a/1.png", image=COLOUR.resize(size))
    part = read_splits(tmp_path if size else None).parts["train"]
    chosen = {key: keys[key] for key in keys.keys() & {"resize", "crop"}}
    framing = Framing(side=32, channels=1, content=None if size else (28, 28), **chosen)
    notes = idle_keys(DataConfig(**keys), Images(part, framing))
    assert [note.split()[0] for note in notes] == [f"data.{key}" for key in idle]
