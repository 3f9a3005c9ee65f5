"""Batch norm and residual blocks, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from pullback import InputError
from pullback.models.cnn import from_torch, network
from pullback.models.cnn.architecture import build
from pullback.models.cnn.layer import Training
from pullback.models.cnn.layers import BatchNorm, Conv, Dense, GlobalPool, Pool
from pullback.models.cnn.residual import Residual
from pullback.models.cnn.settings import CnnSettings

LAYERS = (
    *(Conv(channels=4, padding=1), BatchNorm(), Pool(kind="max_pool", size=3, stride=2, padding=1)),
    *(Residual(channels=4), Residual(channels=8, stride=2, bottleneck=True), GlobalPool()),
)
NET = build(CnnSettings(layers=LAYERS, input_size=9), 2, 3)
CONVOLUTIONS = {
    ("conv1", "bn1"): (4, 2, 3, 3),
    ("layer1.0.conv1", "layer1.0.bn1"): (4, 4, 3, 3),
    ("layer1.0.conv2", "layer1.0.bn2"): (4, 4, 3, 3),
    ("layer2.0.conv1", "layer2.0.bn1"): (2, 4, 1, 1),
    ("layer2.0.conv2", "layer2.0.bn2"): (2, 2, 3, 3),
    ("layer2.0.conv3", "layer2.0.bn3"): (8, 2, 1, 1),
    ("layer2.0.downsample.0", "layer2.0.downsample.1"): (8, 4, 1, 1),
}
X = np.random.default_rng(1).normal(size=(6, 9, 9, 2)).astype("f4")


def torch_tensors():
    rng = np.random.default_rng(0)
    t = {"fc.weight": rng.normal(size=(3, 8)), "fc.bias": rng.normal(size=3)}
    for (conv, norm), shape in CONVOLUTIONS.items():
        t |= {
            f"{conv}.weight": rng.normal(size=shape) / 3,
            f"{norm}.num_batches_tracked": np.ones(()),
        }
        t |= {f"{norm}.{name}": rng.normal(size=shape[0]) for name in ("bias", "running_mean")}
        t |= {f"{norm}.{name}": rng.uniform(1, 2, shape[0]) for name in ("weight", "running_var")}
    return t


def channels_first(t, x, training):
    """The logits, and each batch norm's input."""
    pairs, seen = iter(CONVOLUTIONS), {}

    def windows(x, size, stride, fill=0):
        x = np.pad(x, [(0, 0)] * 2 + [(size // 2,) * 2] * 2, constant_values=fill)
        return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def unit(x, stride=1):
        conv, norm = next(pairs)
        w = t[f"{conv}.weight"]
        seen[norm] = y = np.einsum("bchwij,ocij->bhwo", windows(x, w.shape[-1], stride), w)
        stored = t[f"{norm}.running_mean"], t[f"{norm}.running_var"]
        mean, var = (y.mean((0, 1, 2)), y.var((0, 1, 2))) if training else stored
        y = (y - mean) / np.sqrt(var + 1e-5) * t[f"{norm}.weight"] + t[f"{norm}.bias"]
        return y.transpose(0, 3, 1, 2)

    x = windows(unit(x.transpose(0, 3, 1, 2)).clip(0), 3, 2, -np.inf).max((4, 5))
    x = (unit(unit(x).clip(0)) + x).clip(0)
    x = (unit(unit(unit(x).clip(0), 2).clip(0)) + unit(x, 2)).clip(0)
    return x.mean((2, 3)) @ t["fc.weight"].T + t["fc.bias"], seen


def trained_pass(tensors, x, **options):
    training = Training(jax.random.split(jax.random.key(0), len(x)), **options)
    return network.apply(NET, tensors, x, training), training.state


def test_pytorch_weights_in_evaluation_and_in_training():
    t = torch_tensors()
    tensors = from_torch.convert(NET, t, "test")
    assert tensors.keys() == NET.shapes.keys() | network.init_state(NET).keys()
    got = jax.jit(network.apply, static_argnums=0)(NET, tensors, X)
    np.testing.assert_allclose(got, channels_first(t, X, False)[0], atol=1e-4)

    (got, state), (wanted, seen) = jax.jit(trained_pass)(tensors, X), channels_first(t, X, True)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    y, name = seen["layer2.0.bn3"].reshape(-1, 8), "residual2.batch_norm3.running"
    for kind, value in {"mean": y.mean(0), "var": y.var(0, ddof=1)}.items():
        after = 0.9 * tensors[f"{name}_{kind}"] + 0.1 * value
        np.testing.assert_allclose(state[f"{name}_{kind}"], after, atol=1e-5)


def test_bfloat16_inputs_leave_the_statistics_in_float32():
    tensors = from_torch.convert(NET, torch_tensors(), "test")
    logits, state = jax.eval_shape(trained_pass, tensors, jnp.asarray(X, jnp.bfloat16))
    assert logits.dtype == jnp.bfloat16
    assert {value.dtype for value in state.values()} == {np.dtype("f4")}


def test_a_layer_before_batch_norm_leaves_it_the_bias_and_activation_unless_told():
    layers = (Conv(channels=2), BatchNorm(), Conv(channels=2, activation="tanh"), BatchNorm())
    layers += (Dense(units=3, bias=True), BatchNorm())
    net = build(CnnSettings(layers=layers), 1, 2)
    assert [s.layer.activation for s in net.stages[:4]] == ["none", "relu", "tanh", "relu"]
    assert ["bias" in s.shapes for s in net.stages[::2]] == [False, True, True, True]
    assert net.frozen("dense") == ("conv1", "batch_norm1", "conv2", "batch_norm2")
    assert net.frozen("after_first_dense")[4:] == ("dense1", "batch_norm3")


def test_weights_of_another_network_are_refused():
    t = torch_tensors()
    with pytest.raises(
        InputError, match="bn1 has weight, bias, running_var, but batch_norm1 needs"
    ):
        from_torch.convert(NET, {k: v for k, v in t.items() if k != "bn1.running_mean"}, "x")
    with pytest.raises(InputError, match=r"'layer1\.0\.se\.fc1\.weight' is not part"):
        from_torch.convert(NET, t | {"layer1.0.se.fc1.weight": X}, "x")
    with pytest.raises(InputError, match=r"15 layers with weights, but the model has 41\. Check"):
        from_torch.convert(build(CnnSettings(preset="resnet18"), 2, 3), t, "x")
