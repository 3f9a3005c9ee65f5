import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pullback as pb
from pullback.train.autocast import autocast

X, W = np.random.default_rng(0).normal(size=(2, 8, 8)).astype(np.float32)


def rounded(x):
    return x.astype(jnp.bfloat16).astype(np.float32)


@jax.custom_vjp
def own_gradient(w):
    return w.sum()


own_gradient.defvjp(lambda w: (w.sum(), w), lambda w, dy: (jnp.dot(X, w),))


@pytest.mark.parametrize(
    "product",
    [
        jax.jit(lambda w: X @ w),
        jax.checkpoint(lambda w: X @ w),
        lambda w: lax.scan(lambda x, _: (x @ w, None), X, length=1)[0],
        lambda w: lax.scan(lambda c, _: (w, X @ c), X, length=2)[1][1],
        lambda w: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, w, X @ c[1]), (0, X, X))[
            2
        ],
        lambda w: lax.cond(w[0, 0] < 99, lambda: X @ w, lambda: w),
        jax.grad(own_gradient),
    ],
)
def test_the_factors_of_a_product_are_rounded_wherever_it_is(product):
    found = jax.jit(autocast(product))(W)
    # XLA may leave out the rounding of the result.
    np.testing.assert_array_equal(rounded(found), rounded(rounded(X) @ rounded(W)))
    assert found.dtype == np.float32 and abs(found - X @ W).max() > 1e-3


def test_a_convolution_is_narrow_and_what_must_be_exact_is_not():
    def several(w):
        exact = jnp.dot(X, w, precision="highest"), w @ X[0], jax.nn.softmax(w)
        return lax.conv(w[None, None], X[None, None], (1, 1), "VALID"), exact

    convolved, exact = jax.jit(autocast(several))(W)
    assert convolved.item() == pytest.approx((rounded(X) * rounded(W)).sum(), rel=2**-8)
    assert "bf16[1,1,1,1] = conv" in str(jax.make_jaxpr(autocast(several))(W))
    for found, expected in zip(exact, several(W)[1], strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_product_of_data_alone_is_exact():
    gram = jax.jit(lambda x: x @ x.T)

    def several(w, x):
        passed = jax.jit(lambda w, x: (2 * w, x))(w, x)[1]
        scanned = lax.scan(lambda h, row: (h @ w, gram(row)), x, x[None])[1][0]
        return gram(w), gram(x), gram(passed), scanned

    narrow, *exact = jax.jit(autocast(several))(W, X + 100)
    assert abs(narrow - gram(W)).max() > 1e-3
    np.testing.assert_allclose(exact, [gram(X + 100)] * 3, rtol=1e-6)


def test_positions_and_angles_are_exact():
    places = np.random.default_rng(0).integers(2048, size=(8, 2)).astype("f")

    def several(w):
        angles = jax.jit(lambda w: places @ w[:2])(w)
        turned = jnp.exp(1j * (places @ w[2:4])).imag
        return places[None, :, :1] @ w[None, :1], jax.jit(lambda x: jnp.cos(2 * x))(angles), turned

    for found, expected in zip(jax.jit(autocast(several))(W), several(W), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_problem_trains_in_bfloat16_with_float32_weights_and_targets(tmp_path):
    y = 1000 + X @ W  # bfloat16 would round these to multiples of four

    def loss(w, batch, key):
        return ((1000 + batch[0] @ w - batch[1]) ** 2).mean(1)

    keys = {"train.precision": "bfloat16", "train.steps": 1, "train.lr": 0}
    run = pb.run(pb.Problem(lambda key: W, loss, (X, y)), keys, out=tmp_path / "run")
    assert 1e-5 < run.results["train_loss"] < 1e-4  # that of the rounded product alone
    np.testing.assert_array_equal(run.params, W)
