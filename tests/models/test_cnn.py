from typing import get_args

import jax
import numpy as np
import pytest
from scipy.signal import correlate
from scipy.special import expit, log_softmax

from pullback import InputError
from pullback.models.cnn import convolution, from_torch, network
from pullback.models.cnn.architecture import Architecture, build
from pullback.models.cnn.layer import Features, Layer, Stage, Training
from pullback.models.cnn.layers import Conv, Dense, Dropout, Pool
from pullback.models.cnn.settings import AnyLayer, CnnSettings
from pullback.runs.tasks.cnn.gradcheck import EVERY_KIND, targets


@pytest.mark.parametrize(
    ("preset", "channels", "classes", "parameters"),
    [
        ("lenet5", 1, 10, 61_706),
        ("dense", 1, 10, 1024 * 128 + 128 + 1290),
        ("alexnet", 3, 1000, 61_100_840),  # as torchvision publishes
        ("vgg16", 3, 1000, 138_357_544),
        ("resnet18", 3, 1000, 11_689_512),
        ("resnet50", 3, 1000, 25_557_032),
    ],
)
def test_presets_have_their_known_sizes(preset, channels, classes, parameters):
    assert build(CnnSettings(preset=preset), channels, classes).parameters == parameters


def test_width_and_input_size_scale_a_preset():
    shapes = build(CnnSettings(preset="vgg16", width=0.125, input_size=64), 1, 7).shapes
    assert shapes["conv1.weight"] == (3, 3, 1, 8)
    assert shapes["dense1.weight"] == (2 * 2 * 64, 512)
    assert shapes["head.weight"] == (512, 7)


def test_layers_that_do_not_fit_are_named():
    with pytest.raises(InputError, match="too small: max_pool5 has a 2 x 2 window"):
        build(CnnSettings(preset="vgg16", input_size=28), 1, 2)
    with pytest.raises(InputError, match="conv1 needs an image"):
        build(CnnSettings(layers=(Dense(units=3), Conv(channels=2))), 1, 2)


@pytest.mark.parametrize(("init", "variance"), [("he", 2 / 180), ("glorot", 2 / (180 + 540))])
def test_initial_variance(init, variance):
    net = build(CnnSettings(layers=(Conv(channels=60),), input_size=4, init=init), 20, 2)
    assert network.init(net, 0)["conv1.weight"].var() == pytest.approx(variance, rel=0.05)
    assert (network.init(net, 0)["conv1.weight"] != network.init(net, 1)["conv1.weight"]).all()


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", lambda x: x.clip(min=0)),
        ("leaky_relu", lambda x: np.where(x > 0, x, x / 100)),
        ("tanh", np.tanh),
        ("sigmoid", expit),
    ],
)
def test_pytorch_weights_give_the_logits_of_a_channels_first_computation(activation, function):
    rng = np.random.default_rng(0)
    shapes = {"features.0": (3, 2, 3, 3), "pre_logits.fc1": (5, 3, 2, 2), "head.fc": (4, 5)}
    t = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
    t |= {f"{name}.bias": rng.normal(size=shape[0]) for name, shape in shapes.items()}
    images = rng.normal(size=(4, 2, 6, 6))
    x = np.array([[correlate(i, w, "valid")[0] for w in t["features.0.weight"]] for i in images])
    x = function(x + t["features.0.bias"][:, None, None]).reshape(4, 3, 2, 2, 2, 2).max((3, 5))
    x = x.reshape(4, -1) @ t["pre_logits.fc1.weight"].reshape(5, -1).T + t["pre_logits.fc1.bias"]
    wanted = function(x) @ t["head.fc.weight"].T + t["head.fc.bias"]

    layers = (Conv(channels=3), Pool(kind="max_pool"), Dense(units=5), Dropout())
    net = build(CnnSettings(layers=layers, input_size=6, activation=activation), 2, 4)
    params, x = from_torch.convert(net, t, "test"), images.transpose(0, 2, 3, 1).astype("f4")
    got = jax.jit(network.apply, static_argnums=0)(net, params, x)
    np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_metrics():
    logits, labels = np.array([[1, 2, 3], [1e4, 0, -1e4]], np.float32), np.array([2, 1])
    got = jax.jit(network.metrics)(logits, labels)
    np.testing.assert_allclose(got["loss"], -log_softmax(logits, 1)[[0, 1], labels], rtol=1e-6)
    assert got["accuracy"].tolist() == [1, 0]
    targets = 0.7 * np.eye(3)[labels] + 0.1
    smoothed = jax.jit(network.metrics, static_argnums=2)(logits, labels, 0.3)["loss"]
    np.testing.assert_allclose(smoothed, -(targets * log_softmax(logits, 1)).sum(1), rtol=1e-6)


def test_dropout_is_unbiased_and_follows_each_examples_key():
    net = build(CnnSettings(layers=(Dropout(rate=0.25),), input_size=8), 1, 64)
    params = {"head.weight": np.eye(64, dtype="f4"), "head.bias": np.zeros(64, "f4")}
    x, keys = np.ones((100, 8, 8, 1), "f4"), jax.random.split(jax.random.key(0), 100)
    apply = jax.jit(
        lambda keys: network.apply(net, params, x, None if keys is None else Training(keys))
    )
    y = np.asarray(apply(keys))
    assert np.unique(y) == pytest.approx([0, 4 / 3])
    assert y.mean() == pytest.approx(1, abs=0.03)
    np.testing.assert_array_equal(apply(keys[::-1]), y[::-1])
    assert (np.asarray(apply(None)) == 1).all()


def test_the_gradient_check_network_uses_every_layer_kind_and_narrow_method():
    stages = build(EVERY_KIND, 2, 3).stages
    classes = get_args(get_args(AnyLayer)[0])
    kinds = {kind for each in classes for kind in get_args(each.model_fields["kind"].annotation)}
    assert {s.layer.kind for s in stages} == kinds
    assert {
        convolution.choose((4, *s.input), s.shapes["weight"], s.layer.stride, s.layer.padding)
        for s in stages
        if s.layer.kind == "conv"
    } == {method for method in get_args(convolution.Method) if "native" not in method}


def test_only_the_reference_path_lowers_for_a_gpu_without_a_native_kernel():
    [(paths, params)] = targets(None).values()
    plain, fast = (
        jax.jit(jax.grad(loss)).trace(params).lower(lowering_platforms=("cuda",)).as_text()
        for loss in paths.functions.values()
    )
    assert plain.count("stablehlo.convolution") == 6 * 3 - 1
    assert "stablehlo.custom_call" in fast and "stablehlo.custom_call" not in plain


def test_a_new_kind_of_layer_needs_only_its_own_class():
    class Gain(Layer):
        def parameter_shapes(self, shape):
            return {"gain": shape[-1:]}

        def init(self, shape, rng, scheme):
            return {"gain": np.full(shape[-1:], 3, np.float32)}

        def apply(self, params, x, context):
            return Features(x.laid_out(batch_last=False) * params["gain"])

    conv, head = build(CnnSettings(layers=(Conv(channels=2),), input_size=5), 1, 3).stages
    net = Architecture((conv, Stage("gain1", Gain(), conv.output, conv.output), head))
    params, x = network.init(net, 0), np.ones((4, 5, 5, 1), "f4")
    assert {name: value.shape for name, value in params.items()} == net.shapes
    assert net.frozen("dense") == ("conv1", "gain1")
    apply = jax.jit(network.apply, static_argnums=0)
    without = apply(Architecture((conv, head)), params, x)
    np.testing.assert_allclose(apply(net, params, x), 3 * without, rtol=1e-5)


def test_frozen_layers_have_no_backward_pass():
    net = build(CnnSettings(preset="lenet5"), 1, 10)
    params, x = network.init(net, 0), np.ones((8, 32, 32, 1), "f4")

    def products(depth):
        free = {k: v for k, v in params.items() if k.split(".")[0] not in net.frozen(depth)}
        gradient = jax.grad(lambda free: network.apply(net, params | free, x).var())
        program = jax.jit(gradient).lower(free).as_text()
        return program.count("stablehlo.dot_general") + program.count("stablehlo.custom_call")

    # Five forward; backward, one for each trained layer and one between each two.
    assert [products(d) for d in ("all", "dense", "after_first_dense")] == [14, 10, 8]
