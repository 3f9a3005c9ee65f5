"""The GPU's operations, run on the CPU, and its whole step lowered for CUDA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from pullback.models.transformer import fast, gpu, model, reference
from pullback.models.transformer.shape import Shape, init
from pullback.runs.config import load_config
from pullback.runs.task import task_named
from pullback.train import devices

SIZES = {"vocab_size": 40, "n_layer": 1, "n_head": 4, "n_kv_head": 2, "n_embd": 32, "ffn_dim": 24}
SHAPE = Shape(**SIZES, init_std=0.2, qk_norm=True, qkv_bias=True, dropout=0.1)
TOKENS = np.random.default_rng(0).integers(40, size=(3, 8))


def value_and_gradient(kind, **options):
    def loss(params):
        ops = kind(SHAPE, TOKENS[:, :-1], jax.random.split(jax.random.key(0), 3), **options)
        losses = model.token_losses(ops, params, TOKENS[:, :-1], TOKENS[:, 1:], SHAPE)
        return (losses * np.linspace(0, 1, 21).reshape(3, 7)).mean()

    return jax.device_get(jax.jit(jax.value_and_grad(loss))(init(SHAPE, 0)))


expected = functools.cache(lambda: value_and_gradient(reference.Reference))


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        (gpu.Gpu, {"remat": True}, 2e-5),
        (gpu.Gpu, {"dtype": jnp.bfloat16}, 0.05),
        (fast.Fast, {"remat": True}, 2e-5),
    ],
)
@pytest.mark.slow
def test_value_and_gradient_equal_the_references(kind, options, tolerance, monkeypatch):
    monkeypatch.setattr(gpu, "_CHUNK_LOGITS", 250)  # four chunks, the last with padding
    value, gradient = value_and_gradient(kind, **options)
    assert value.dtype == np.float32 and value == pytest.approx(expected()[0], rel=tolerance / 10)
    for name, theirs in expected()[1].items():
        assert gradient[name].dtype == np.float32
        np.testing.assert_allclose(gradient[name], theirs, atol=tolerance * abs(theirs).max())


def stepper(patch, **keys):
    patch.setattr(devices, "_backend", lambda *_, real=devices._backend: real("gpu", 1, False))
    overrides = {f"model.{key}": value for key, value in SIZES.items()}
    overrides |= {f"train.{key}": value for key, value in keys.items()}
    config = load_config("gpt2", overrides | {"train.devices": 2, "model.block_size": 128})
    return task_named("transformer").trial(config, None).stepper


@pytest.mark.parametrize(
    "keys", [{"shard": True}, pytest.param({"remat": True}, marks=pytest.mark.slow)]
)
def test_the_step_lowers_for_cuda_with_cudnn_and_bfloat16_products(keys, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(gpu, "cudnn_refusal", lambda *_: None)
    own = stepper(monkeypatch, **keys)
    traced = own._step.trace(own._state, own._feed(own.first_batch()))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax(" in text and "__cudnn$fmhaSoftmaxBackward(" in text
    assert "CustomSPMDPartitioning" not in text and "callback" not in text
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and not any("f32" in line for line in products)


def test_without_cudnn_the_run_says_why(monkeypatch, capsys):
    stepper(monkeypatch)
    assert "cuDNN is not detected" in " ".join(capsys.readouterr().err.split())
