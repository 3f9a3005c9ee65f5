"""Imported networks against timm and torchvision, from an image file to the logits."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import save_file

import pullback as pb

pytestmark = pytest.mark.peer("timm")

VGG16 = "timm/vgg16.tv_in1k"


@pytest.fixture
def photo(tmp_path):
    from matplotlib import cbook

    Image.open(cbook.get_sample_data("grace_hopper.jpg")).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def downloaded(name):
    """The folder of the very files that timm reads."""
    hf_hub_download(name, "config.json")
    return Path(hf_hub_download(name, "model.safetensors")).parent


def randomised(net):
    """He weights and biases off zero, which give logits of the size of a trained network's."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for tensor in net.parameters():
        (torch.nn.init.kaiming_normal_ if tensor.ndim > 1 else torch.nn.init.normal_)(tensor)
    return net


def assert_same_outputs(run, net, photo):
    torch, transforms = pytest.importorskip("torch"), pytest.importorskip("torchvision").transforms
    cropped = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(photo)))
    standardise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        wanted = net.eval()(standardise(transforms.ToTensor()(cropped))[None])
    assert wanted.std() > 1
    for batch in 1, 8:  # the batch size decides which layers take Winograd's method
        error = np.abs(run.logits(np.stack([cropped] * batch)) - wanted.numpy()).max()
        print(f"batch {batch}: logits up to {wanted.abs().max():.1f} differ by {error:.1e}")
        assert error < 1e-3
    np.testing.assert_allclose(run.predict(photo).probabilities, wanted.softmax(1), atol=0.02)


def imported(preset, weights, out):
    return pb.run(preset, {"model.weights": str(weights), "train.epochs": 0}, out=out)


def test_vgg16_as_timm_saves_it(photo, tmp_path):
    timm = pytest.importorskip("timm")
    net = randomised(timm.create_model("vgg16.tv_in1k"))
    timm.models._hub.save_for_hf(net, tmp_path / "hub", safe_serialization=True)
    assert_same_outputs(imported("vgg16", tmp_path / "hub", tmp_path / "run"), net, photo)


def test_alexnet_as_torchvision_names_it(photo, tmp_path):
    net = randomised(pytest.importorskip("torchvision").models.alexnet())
    save_file({k: v.numpy() for k, v in net.state_dict().items()}, tmp_path / "a.safetensors")
    run = imported("alexnet", tmp_path / "a.safetensors", tmp_path / "run")
    assert_same_outputs(run, net, photo)


def test_the_published_vgg16(photo, tmp_path):
    timm = pytest.importorskip("timm")
    try:
        folder = downloaded(VGG16)
    except OSError as error:
        pytest.skip(f"{VGG16} cannot be fetched: {error}")
    net = timm.create_model(f"hf-hub:{VGG16}", pretrained=True)
    assert_same_outputs(imported("vgg16", folder, tmp_path / "run"), net, photo)


@pytest.mark.parametrize("preset", ["resnet18", "resnet50"])
def test_a_published_resnet_from_file_to_logits(preset, photo, tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    net = timm.create_model(f"hf-hub:timm/{preset}.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    files = [tmp_path / "large.jpg", tmp_path / "grey.png", photo]
    Image.open(photo).resize((1900, 1203)).save(files[0])
    Image.open(photo).resize((97, 150)).convert("L").save(files[1])
    with torch.no_grad():
        wanted = net(torch.stack([transform(Image.open(f).convert("RGB")) for f in files])).numpy()
    run = imported(preset, downloaded(f"timm/{preset}.a1_in1k"), tmp_path / "run")
    got = np.log(run.predict(files).probabilities)  # the logits, but for a constant
    error = np.abs(got - wanted - (got - wanted).mean(1, keepdims=True)).max()
    pixels = [transform.transforms[1](transform.transforms[0](Image.open(photo)))]
    error = max(error, np.abs(run.logits(np.stack(pixels)) - wanted[2]).max())
    print(f"{preset}: logits up to {np.abs(wanted).max():.1f} differ by {error:.1e}")
    assert error < 1e-3
