import re

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

from pullback.data import tensor_file
from pullback.errors import RunFailed
from pullback.train import devices, step
from pullback.train.model import Model
from pullback.train.problem import Problem
from pullback.train.settings import TrainSettings

WIDTH, DEPTH = 64, 13


def deep(rule=None, depth=DEPTH, separable=False, **keys):
    rng = np.random.default_rng(0)
    params = {f"w{i}": rng.normal(0, 0.15, (WIDTH, WIDTH)).astype("f") for i in range(depth)}
    params |= {"odd": np.ones((3, 5), "f"), "bias": np.zeros(WIDTH, "f")}

    def loss(params, x, key):
        for index in range(depth):
            x = jnp.tanh(x @ params[f"w{index}"].T + params["bias"])
        return (x**2).mean(1) * params["odd"].mean()

    problem = Problem(
        lambda key: params, loss, rng.normal(size=(8, WIDTH)), optimizer=rule, separable=separable
    )
    settings = TrainSettings(**{"batch_size": 3, "devices": 2} | keys)
    return step.Stepper(Model(problem, 0), settings, devices.connect(settings))


def compiled(stepper):
    return stepper.lowered_step(stepper.first_batch()).compile()


def losses(stepper):
    batch = stepper.first_batch()
    return [stepper.read(stepper.step(batch, 0.01)).sums["loss"] for _ in range(3)]


@pytest.mark.parametrize("separable", [True, False])
def test_a_device_never_holds_all_the_weights(separable):
    whole, sharded = (
        compiled(deep(shard=shard, separable=separable)).memory_analysis()
        for shard in (False, True)
    )
    assert sharded.argument_size_in_bytes < 0.52 * whole.argument_size_in_bytes
    # Half of the gradient, and a few whole layers.
    assert sharded.temp_size_in_bytes < (DEPTH / 2 + 4) * 4 * WIDTH**2


def test_bfloat16_factors_are_rounded_before_they_are_gathered():
    keys = {"depth": 2, "separable": True, "precision": "bfloat16"}
    sharded = deep(shard=True, **keys)
    text = sharded.lowered_step(sharded.first_batch()).as_text()
    assert set(re.findall(r"all_gather.*-> tensor<64x64x(\w+)>", text)) == {"bf16"}
    np.testing.assert_allclose(losses(sharded), losses(deep(**keys)), rtol=1e-3)


@pytest.mark.slow
def test_muon_is_shared_out_and_gives_the_same_losses():
    one, two = (deep(depth=3, devices=n, shard=True, optimizer="muon") for n in (1, 2))
    np.testing.assert_allclose(losses(two), losses(one), rtol=1e-4)
    # Three matrices and one of padding, so two on each device.
    assert compiled(two).cost_analysis()["flops"] < 0.7 * compiled(one).cost_analysis()["flops"]


@pytest.mark.slow
@pytest.mark.parametrize("rule", [optax.lbfgs(), optax.adafactor(0.01, min_dim_size_to_factor=8)])
def test_an_optimizer_sees_whole_tensors(rule):
    keys = {"depth": 2, "accumulate": 2, "freeze": ("w1",), "clip": 0.1}
    found, expected = deep(rule, shard=True, **keys), deep(rule, devices=1, **keys)
    np.testing.assert_allclose(losses(found), losses(expected), rtol=1e-3, atol=1e-6)


def test_tensor_files_are_the_librarys(tmp_path):
    tensors = {
        "flag": np.array([True, False, True]),
        "turned": np.arange(6.0).reshape(2, 3).T,
        "count": np.array(7, np.int32),
        "empty": np.zeros((0, 2), np.float32),
        "short": np.arange(3).astype(ml_dtypes.bfloat16),
    }
    tensor_file.write_tensors(tmp_path / "ours", tensors)
    save_file({k: np.asarray(v, order="C") for k, v in tensors.items()}, tmp_path / "theirs")
    for found in load_file(tmp_path / "ours"), tensor_file.mapped(tmp_path / "theirs"):
        assert found.keys() == tensors.keys()
        for name, value in tensors.items():
            np.testing.assert_array_equal(found[name], value, strict=True)


def test_a_full_device_gives_a_short_message():
    advice = devices.memory_advice(TrainSettings(shard=True))
    with pytest.raises(RunFailed) as raised, devices.out_of_memory(advice):
        jnp.zeros((2**30, 2**28)).block_until_ready()
    assert re.fullmatch(
        r"the device ran out of memory when asked for \d+ bytes\. Lower train.batch_size from 32 "
        r'and raise train.accumulate, or set train.precision = "bfloat16"',
        str(raised.value),
    )
