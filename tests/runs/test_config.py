import re
from pathlib import Path

import numpy as np
import pytest

from pullback import InputError
from pullback.runs.config import config_text, load_config
from pullback.runs.config_sources import builtin_configs


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "unknown key 'train.step'. Did you mean 'train.steps'?"),
        ("trian.steps=3", "unknown key 'trian'. Did you mean 'train'?"),
        ("lr=3", "Did you mean 'train.lr'?"),
        ("train.zzz=3", "Valid keys there: steps, epochs"),
        ("train.steps=many", "train.steps = 'many': should be a valid integer"),
        ("train.steps=2.5", "train.steps = 2.5"),
        ("train.steps=-1", "greater than or equal to 0"),
        ("train.steps=true", "train.steps = true: should be a number"),
        ("train.lr=nan", "train.lr = nan: should be a finite number"),
        ("train=3", "train = 3: should be a table"),
        ("task=cnm", "Did you mean 'cnn'?"),
        ("steps", "an override is key=value"),
    ],
)
def test_a_bad_override_is_named(toy, override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(toy, [override])


def test_overrides_take_the_type_of_their_key(toy):
    overrides = ["label=1984", "train.lr=1e-3", "train.clip=none", "train.frozen=a,b"]
    config = load_config(toy, overrides)
    assert (config.label, config.train.lr, config.train.clip) == ("1984", 1e-3, None)
    assert (config.train.frozen, config.train.steps) == (("a", "b"), 3)
    assert load_config(toy, {"train": {"lr": np.float32(0.5)}, "seed": np.int64(2)}).seed == 2


def test_setting_one_alternative_unsets_the_other(toy):
    train = load_config(toy, ["train.epochs=2"]).train
    assert (train.steps, train.epochs) == (None, 2)
    assert load_config(toy, ["train.epochs=none"]).train.steps == 3


def test_paths_are_relative_to_where_they_were_written(toy, tmp_path):
    Path("a/b/local").mkdir(parents=True)
    Path("a/b/base.toml").write_text('task = "toy"\ndata = {path = "x.csv", weights = "local"}')
    Path("a/child.toml").write_text('extends = "b/base.toml"\nseed = 4')
    config = load_config("a/child.toml")
    assert (config.data.path, config.seed) == (tmp_path / "a/b/x.csv", 4)
    assert config.data.weights == str(tmp_path / "a/b/local")
    data = load_config("a/child.toml", ["data.path=2024", "data.weights=hub/name"]).data
    assert (data.path, data.weights) == (tmp_path / "2024", "hub/name")


def test_the_stored_text_loads_as_the_same_config(toy):
    config = load_config(toy, ["train.clip=none", 'label=é\n"', "data.path=x"])
    Path("again.toml").write_text(config_text(config))
    assert load_config("again.toml") == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows(toy, encoding):
    Path("w.toml").write_bytes('task = "toy"\r\nlabel = "é"\r\n'.encode(encoding))
    assert load_config("w.toml").label == "é"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task = toy", "line 1.*\n  task = toy\n.*straight quotes"),
        ('task\u00a0= "toy"', "\n  task<U.00A0>="),
        ('task = "toy"\ndata.path = "C:\\Users\\me"', "line 2.*\n.*Users.*\n.*single quotes"),
        ("seed = 1", "task is required"),
        ('extends = "bad.toml"', "itself"),
    ],
)
def test_a_broken_file_is_named(toy, text, message):
    Path("bad.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=f"bad.toml.*{message}"):
        load_config("bad.toml")


@pytest.mark.parametrize("name", builtin_configs())
def test_every_builtin_config_is_valid_and_survives_storing(name, tmp_path):
    config = load_config(name)
    (tmp_path / "stored.toml").write_text(config_text(config))
    assert load_config(tmp_path / "stored.toml") == config.model_copy(update={"sweep": None})
