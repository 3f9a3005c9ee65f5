"""Imported networks against timm and torchvision, from an image file to the logits."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import pullback as pb

pytestmark = pytest.mark.peer

VGG16 = "timm/vgg16.tv_in1k"


@pytest.fixture
def photo(tmp_path):
    from matplotlib import cbook

    Image.open(cbook.get_sample_data("grace_hopper.jpg")).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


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
    timm, hub = pytest.importorskip("timm"), pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(VGG16, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{VGG16} cannot be fetched: {error}")
    net = timm.create_model(f"hf-hub:{VGG16}", pretrained=True)
    assert_same_outputs(imported("vgg16", VGG16, tmp_path / "run"), net, photo)
