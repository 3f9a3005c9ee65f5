"""Image classifiers from the config to predictions."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import softmax

import pullback as pb
from pullback.data.images.dataset import read_splits
from pullback.models.cnn.settings import CnnSettings
from pullback.vision.weights import open_start

CLASSES = ["$x^$", "<b>red", "blue"]
LAYERS = [
    {"kind": "conv", "channels": 4},
    {"kind": "max_pool"},
    {"kind": "dense", "units": 16},
    {"kind": "dropout", "rate": 0.1},
    {"kind": "dense", "units": 12},
]


def make_folder(root, classes):
    """Eleven pictures of each class, which has its own brightest channel."""
    rng = np.random.default_rng(0)
    for channel, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(11):
            pixels = rng.integers(150, size=(*rng.integers(8, 30, 2), 3), dtype=np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(root / name / f"{index}.{('png', 'jpg')[index % 2]}")
    return root


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = make_folder(tmp_path_factory.mktemp("pictures"), CLASSES)
    return {
        "task": "cnn",
        "model": {"layers": LAYERS, "input_size": 8},
        "data": {"path": str(folder), "validation": 0.2, "offset": True, "flip": True},
        "train": {"epochs": 8, "batch_size": 8, "lr": 0.01},
    }


@pytest.fixture(scope="module")
def trained(config, tmp_path_factory):
    return pb.run(config, out=tmp_path_factory.mktemp("run"))


def assert_equal_weights(got, wanted, names=None):
    for name in names or wanted:
        assert got[name].tobytes() == wanted[name].tobytes(), name


@pytest.mark.slow
def test_lenet5_learns_the_bundled_sample_and_reads_digits_from_files(cli, tmp_path):
    done = cli("run", "lenet5", "train.epochs=2", "--out", tmp_path / "run", "--json")
    assert json.loads(done.stdout)["test_accuracy"] > 0.9
    run, test = pb.load(tmp_path / "run"), read_splits(None).parts["test"]
    digit = test.store[0, ..., 0]
    Image.fromarray(digit).save(tmp_path / "digit.png")
    Image.fromarray(255 - digit).convert("RGB").resize((280, 280)).save(tmp_path / "paper.jpg")
    wanted = softmax(run.logits(np.pad(digit, 2)[None, ..., None]), axis=1)
    np.testing.assert_allclose(run.predict(tmp_path / "digit.png").probabilities, wanted, atol=1e-6)
    assert "--invert" in repr(run.predict(tmp_path / "paper.jpg"))
    inverted = run.predict(tmp_path / "paper.jpg", invert=True)
    assert inverted.to_frame()["class"][0] == str(test.labels[0])


def test_a_folder_is_learnt_and_each_epoch_is_recorded(trained):
    assert trained.classes == tuple(CLASSES)
    assert trained.results["validation_accuracy"] == 1
    assert trained.to_frame()["step"].tolist() == list(range(4, 33, 4))  # 27 images: 8, 8, 8, 3


def test_every_image_counts_once_and_is_framed_as_in_prediction(config, tmp_path):
    layers = [layer for layer in LAYERS if layer["kind"] != "dropout"]
    still = {"train.lr": 0, "train.epochs": 1, "data.offset": False, "data.flip": False}
    run = pb.run(config, {**still, "model.layers": layers}, out=tmp_path)
    losses = [run.results["train_loss"], run.results["validation_loss"]]
    assert run.evaluate(split="train").cross_entropy == pytest.approx(losses[0], rel=1e-5)
    p = run.predict(config["data"]["path"]).probabilities
    labels = np.repeat(np.eye(3), 11, axis=0)
    whole = -np.log(p[labels == 1]).mean()
    assert whole == pytest.approx(np.average(losses, weights=[27, 6]), rel=1e-5)

    scores = run.evaluate(config["data"]["path"], "train")
    copy = shutil.copytree(config["data"]["path"], tmp_path / "two", ignore=lambda *_: ["blue"])
    assert scores.confusion.sum() == 27
    scores, p, labels = run.evaluate(copy), p[:22], labels[:22]
    assert scores.mean_squared_error == pytest.approx(np.mean((p - labels) ** 2), rel=1e-5)
    np.testing.assert_array_equal(scores.confusion, labels.T @ np.eye(3)[p.argmax(1)])
    assert scores.to_frame()["recall"][0] == np.mean(p[:11].argmax(1) == 0)
    assert len(scores.mistakes) == round(22 * (1 - scores.accuracy)) > 0
    worst = np.where(p.argmax(1) != labels.argmax(1), p[labels == 1], 1).argmin()
    assert scores.mistakes["probability"][0] == pytest.approx(p[worst].max(), rel=1e-5)
    assert "<b>" not in scores._repr_html_()


@pytest.mark.slow
def test_resume_in_the_middle_of_an_epoch_is_exact(config, trained, tmp_path):
    pb.run(config, {"train.steps": 6}, out=tmp_path)
    assert_equal_weights(pb.run(config, out=tmp_path, resume=True).weights(), trained.weights())


@pytest.mark.slow
def test_three_devices_give_the_result_of_one(config, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    script = (
        "import json, sys, pullback as pb\n"
        "for n in 3, 1:\n"
        "    settings = {'train.devices': n, 'train.epochs': 2, 'train.optimizer': 'sgd'}\n"
        "    pb.run(json.loads(sys.argv[1]), settings, out=f'{sys.argv[2]}/{n}')"
    )
    command = [sys.executable, "-c", script, json.dumps(config), tmp_path]
    assert "Using" not in subprocess.run(command, check=True, capture_output=True, text=True).stderr
    one, three = (pb.load(tmp_path / n).weights() for n in "13")
    for name in one:
        np.testing.assert_allclose(three[name], one[name], atol=1e-5)


@pytest.mark.parametrize(
    ("depth", "frozen"),
    [("all", ()), ("dense", ("conv1",)), ("after_first_dense", ("conv1", "dense1"))],
)
@pytest.mark.one_in(3)
def test_fine_tuning_depths(config, trained, tmp_path, depth, frozen):
    changes = {"model.weights": str(trained.path), "train.finetune": depth, "train.steps": 2}
    tuned = pb.run(config, {**changes, "train.weight_decay": 0.1}, out=tmp_path).weights()
    for name, before in trained.weights().items():
        assert (tuned[name].tobytes() == before.tobytes()) == name.startswith(frozen), name


def test_zero_epochs_write_the_start_and_a_new_class_count_replaces_the_head(
    config, trained, tmp_path
):
    changes = {"model.weights": str(trained.path), "train.epochs": 0}
    assert_equal_weights(pb.run(config, changes, out=tmp_path / "a").weights(), trained.weights())
    changes["data.path"] = str(make_folder(tmp_path / "two", ["x", "y"]))
    weights = pb.run(config, changes, out=tmp_path / "b").weights()
    assert weights.pop("head.weight").shape == (12, 2) and not weights.pop("head.bias").any()
    assert_equal_weights(weights, trained.weights(), weights)
    with pytest.raises(pb.InputError, match=r"conv1\.weight is \(3, 3, 3, 4\) in"):
        pb.run(config, {**changes, "model.width": 2}, out=tmp_path / "c")


def test_timms_flat_config_and_input_size_hold_and_its_model_args_are_refused(tmp_path):
    tensors = {"features.0.weight": np.eye(3)[..., None, None], "features.0.bias": np.zeros(3)}
    tensors |= {"head.fc.weight": np.eye(3), "head.fc.bias": np.zeros(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    layers = [{"kind": "conv", "channels": 3, "size": 1}, {"kind": "global_avg_pool"}]

    def opened(timm, **keys):
        (tmp_path / "config.json").write_text(json.dumps(timm))
        return open_start(str(tmp_path), CnnSettings(layers=layers, **keys)).classifier

    flat = {"mean": [0.5] * 3, "input_size": [3, 9, 9], "labels": list("rgb")}
    found = opened(flat | {"model_args": {"global_pool": "avg", "num_classes": 3}})
    assert (found.mean, found.net.input, found.classes) == ((0.5,) * 3, (9, 9, 3), tuple("rgb"))
    assert opened(flat, input_size=5).framing.side == 5
    for key, value in {"model_args": {"act_layer": "silu"}, "input_size": [3, 9, 8]}.items():
        with pytest.raises(pb.InputError, match=key):
            opened({key: value})


def test_pytorch_weights_bring_their_preprocessing_and_classes(tmp_path):
    tensors = {"features.0.weight": np.eye(3)[..., None, None], "features.0.bias": np.zeros(3)}
    tensors |= {"head.fc.weight": np.eye(3), "head.fc.bias": np.arange(3.0)}
    save_file(tensors, tmp_path / "model.safetensors")
    timm = {"label_names": list("rgb"), "pretrained_cfg": {"mean": [0, 0, 0.5], "std": [1, 2, 4]}}
    (tmp_path / "config.json").write_text(json.dumps(timm))
    layers = [{"kind": "conv", "channels": 3, "size": 1}]
    model = {"layers": layers, "input_size": 1, "weights": str(tmp_path)}
    train = {"epochs": 0, "schedule": "plateau"}
    run = pb.run({"task": "cnn", "model": model, "train": train}, out=tmp_path / "run")
    assert run.classes == ("r", "g", "b")
    np.testing.assert_allclose(run.logits(np.full((1, 1, 1, 3), 255)), [[1, 1.5, 2.125]])
    data = {"path": str(make_folder(tmp_path / "pictures", "rgb"))}
    again = pb.run(run.path, {"data": data}, out=tmp_path / "sorted")
    assert again.classes == ("b", "g", "r")
    np.testing.assert_allclose(again.logits(np.full((1, 1, 1, 3), 255)), [[2.125, 1.5, 1]])
    with pytest.raises(pb.InputError, match="only imported"):
        run.evaluate()
    with pytest.raises(pb.InputError, match="only imported"):
        pb.run(run.path, {"train.epochs": 1}, resume=True)
    with pytest.raises(pb.InputError, match="2 layers with weights, but the model has 16"):
        pb.run("vgg16", {"model.weights": str(tmp_path)}, out=tmp_path / "other")


@pytest.mark.slow
def test_commands_on_a_run_that_has_moved_away_from_its_data(cli, config, trained, tmp_path):
    run, data = shutil.copytree(trained.path, tmp_path / "run"), config["data"]["path"]
    (run / "config.toml").write_text((run / "config.toml").read_text().replace(data, "gone"))
    predicted = json.loads(cli("predict", run, f"{data}/blue/1.jpg", "--top", 2, "--json").stdout)
    assert [
        len(predicted["predictions"][0]["top"]),
        predicted["predictions"][0]["top"][0]["class"],
    ] == [2, "blue"]
    assert "--data" in cli("evaluate", run).stderr
    scores = json.loads(cli("evaluate", run, "--data", data, "--json").stdout)
    assert (scores["split"], scores["images"], scores["accuracy"]) == ("validation", 6, 1)
    assert [Image.open(path).format for path in scores["pictures"].values()] == ["PNG"] * 2
    refused = cli("predict", run, run / "run.json")
    assert refused.exit_code == 2 and "run.json is not a JPEG or PNG" in refused.stderr
    speed = json.loads(cli("bench", run, "--json").stdout)
    assert all(speed[part]["images_per_second"] > 0 for part in ("forward", "forward_backward"))


def test_a_newer_format_is_refused(trained, tmp_path):
    (index,) = shutil.copytree(trained.path, tmp_path / "run").glob("checkpoints/*/checkpoint.json")
    record = json.loads(index.read_text())
    record["metadata"]["format"] += 1
    index.write_text(json.dumps(record))
    with pytest.raises(pb.InputError, match="Upgrade"):
        pb.load(tmp_path / "run").predict(index)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.layers=[{kind='conv', chanels=3}]"], "Did you mean .*channels"),
        (["model.layers=[{kind='pool'}]"], "max_pool"),
        (["model.preset=none"], "give layers, or a preset"),
        (["model.input_size=8"], "too small"),
        (["model.preset=vgg16", "model.width=60"], "GB"),
        (["model.layers=[]", "train.finetune=after_first_dense"], "only dense layer"),
        (["model.weights=./no/such/run"], "does not exist"),
        (["data.mean=[0.1, 0.2]"], "2 values for 1 channel"),
        (["data.path=nowhere"], "nowhere does not exist"),
    ],
)
def test_bad_configs_leave_no_run(overrides, cause, tmp_path):
    with pytest.raises(pb.InputError, match=cause):
        pb.run("lenet5", overrides, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_missing_gpu_is_bad_input(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "pullback", "run", "lenet5", "train.device=gpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "no GPU" in done.stderr


@pytest.mark.exhaustive
def test_gradcheck_command(cli):
    done = cli("gradcheck", "cnn")
    assert done.exit_code == 0 and "conv2.weight" in done.stdout


def test_weights_from_the_hub_and_a_hub_that_fails(tmp_path, monkeypatch):
    tensors = {"features.0.weight": np.full((2, 1, 1, 1), 3.0), "features.0.bias": np.zeros(2)}
    tensors |= {"classifier.0.weight": np.eye(2), "classifier.0.bias": np.zeros(2)}
    save_file(tensors, tmp_path / "model.safetensors")

    def download(name, allow_patterns):
        assert "model.safetensors" in allow_patterns
        if name != "someone/net":
            raise ConnectionError
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = {"layers": [{"kind": "conv", "channels": 2, "size": 1}], "input_size": 1}
    config = {"task": "cnn", "model": model, "train": {"epochs": 0}}
    run = pb.run(config, {"model.weights": "someone/net"}, out=tmp_path / "a")
    assert run.weights()["conv1.weight"].tolist() == [[[[3, 3]]]]
    with pytest.raises(pb.InputError, match="Hugging Face failed"):
        pb.run(config, {"model.weights": "someone/else"}, out=tmp_path / "b")


def test_arrays_are_classified_as_their_files_are(trained, config):
    file = f"{config['data']['path']}/blue/0.png"
    pixels, expected = np.asarray(Image.open(file))[None], trained.predict(file).probabilities
    for images in (pixels, pixels / 255):
        np.testing.assert_array_equal(trained.predict(images).probabilities, expected)
    scores = trained.evaluate((pixels, ["blue"]))
    assert scores.cross_entropy == pytest.approx(
        -np.log(expected[0, trained.classes.index("blue")])
    )
    with pytest.raises(pb.InputError, match="not standardised"):
        trained.predict(pixels - 128.0)
    with pytest.raises(pb.InputError, match="one for each image"):
        trained.evaluate((pixels, [0, 1]))


@pytest.mark.slow
def test_training_on_arrays_can_be_scored_later_at_its_best_checkpoint(tmp_path, cli):
    labels = np.tile([3, 7], 20)
    images = np.random.default_rng(0).random((40, 4, 4)) / 2 + (labels == 7)[:, None, None] / 2
    config = {"task": "cnn", "model": {"layers": [{"kind": "max_pool"}], "input_size": 4}}
    keys = {"train.steps": 12, "train.eval_every": 6, "train.lr": 0.1}
    run = pb.run(config, keys, data=(images, labels), out=tmp_path / "run")
    assert run.classes == ("3", "7") and run.evaluate((images, labels)).accuracy == 1
    best = json.loads(cli("evaluate", run.path, "--best", "--json").stdout)["cross_entropy"]
    assert best == pytest.approx(run.results["best_validation_loss"], abs=1e-5)
    assert run.results["best_step"] == 6 and best > run.results["validation_loss"]
