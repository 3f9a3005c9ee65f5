"""Each fast formulation against XLA's own, in value and in gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pullback.models.cnn import convolution, dense, direct, pooling, wide, wide_channels, winograd

SWAP = (3, 1, 2, 0)


def assert_same(fast, plain, *args, tolerance=1e-10):
    def both(*args):
        y, pull = jax.vjp(plain, *args)
        z, fast_pull = jax.vjp(fast, *args)
        cotangent = jnp.sin(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        return (z, *fast_pull(cotangent)), (y, *pull(cotangent))

    with jax.enable_x64(True):
        for got, wanted in zip(*jax.device_get(jax.jit(both)(*args)), strict=True):
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * wanted.std())


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("batch", "size", "stride", "padding", "native"),
    [
        *[(5, *window, False) for window in [(5, 1, 0), (3, 2, 1), (4, 3, 5), (1, 1, 0)]],
        *[(4, 5, 1, 0, True), (2, 3, 1, 1, True), (16, 2, 1, 0, True), (32, 4, 3, 5, True)],
    ],
)
@pytest.mark.one_in(2)
def test_batch_last_convolution(batch, size, stride, padding, native):
    def fast(x, w):
        return convolution.batch_last(x.transpose(SWAP), w, stride, padding).transpose(SWAP)

    def plain(x, w):
        return convolution.plain(x, w, stride, padding)

    x, w = normal((batch, 9, 8, 2), (size, size, 2, 7))
    assert ("ffi_call" in str(jax.make_jaxpr(fast)(x, w))) == native
    assert_same(fast, plain, x, w)
    if native:
        assert_same(fast, plain, x.astype("f4"), w.astype("f4"), tolerance=1e-4)


def test_the_native_kernels_refuse_what_they_would_misread():
    x, w = normal((1, 6, 6, 16), (3, 3, 1, 2), dtype=np.float32)
    assert direct.fits(x, w, 2) and not direct.fits(x[..., :8], w, 2)
    assert not direct.fits(x, w.astype("f8"), 1) and not direct.fits(x.astype("f2"), w, 1)
    with pytest.raises(IndexError):
        direct._operand(x, direct._Tables(np.array([0, 1]), np.array([x.size - 16])))


@pytest.mark.parametrize(
    ("size", "padding", "numbers"), [(3, 0, 9999), (3, 1, 1300), (3, 2, 1), (5, 1, 9999), (5, 4, 1)]
)
def test_winograd_convolution_with_ragged_tiles_and_groups(size, padding, numbers, monkeypatch):
    monkeypatch.setattr(winograd, "_GROUP_NUMBERS", numbers)  # 1300 gives groups of 2, 2 and 1
    assert_same(
        lambda x, w: winograd.convolve(x, w, padding),
        lambda x, w: convolution.plain(x, w, 1, padding),
        *normal((5, 9, 6, 2), (size, size, 2, 3)),
    )


@pytest.mark.parametrize("size", winograd.SIZES)
def test_winograd_in_float32_is_close_enough_to_train_and_predict(size):
    assert_same(
        lambda x, w: winograd.convolve(x, w, 1),
        lambda x, w: convolution.plain(x, w, 1, 1),
        *normal((2, 12, 12, 64), (size, size, 64, 64), dtype=np.float32),
        tolerance=1e-4,
    )


def test_product_with_a_large_weight(monkeypatch):
    monkeypatch.setattr(dense, "_LARGE", 1)
    assert_same(dense.product, jnp.matmul, *normal((3, 7), (7, 5)))


@pytest.mark.parametrize("kind", ["avg_pool", "max_pool"])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (2, 3, 0), (3, 1, 0)]
)
def test_pooling_with_ties_and_leftover_rows(kind, size, stride, padding):
    x = np.random.default_rng(0).integers(3, size=(2, 9, 10, 3)).astype(float)
    assert_same(
        lambda x: pooling.pool(x, kind, size, stride, padding),
        lambda x: pooling.plain_pool(x, kind, size, stride, padding),
        x,
    )


def test_pooling_values():
    x = np.arange(36.0, dtype=np.float32).reshape(1, 6, 6, 1)
    assert pooling.pool(x, "avg_pool", 3, 3).ravel().tolist() == pytest.approx([7, 10, 25, 28])
    assert pooling.pool(x, "max_pool", 5, 1).ravel().tolist() == [28, 29, 34, 35]


@pytest.fixture
def any_work_repays_a_thread(monkeypatch):
    monkeypatch.setattr(wide, "_THREAD_WORK", 1)
    monkeypatch.setattr(wide_channels, "_THREAD_NUMBERS", 1)


@pytest.mark.slow
@pytest.mark.usefixtures("any_work_repays_a_thread")
@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding", "threads"),
    [
        ((7, 18, 21, 64), (3, 3, 64, 64), 1, 1, 2),  # threads share the tiles, in several blocks
        ((1, 5, 6, 128), (3, 3, 128, 192), 1, 0, 3),  # they share the panels
        ((1, 1, 1, 64), (3, 3, 64, 64), 1, 2, 3),  # there are more of them than tiles
        ((3, 21, 18, 64), (3, 3, 64, 128), 2, 1, 2),
        ((2, 5, 4, 128), (1, 1, 128, 64), 2, 2, 3),  # some windows are all padding
        ((2, 20, 21, 3), (7, 7, 3, 64), 2, 3, 1),
    ],
)
@pytest.mark.one_in(2)
def test_native_channels_last_convolution(image, kernel, stride, padding, threads):
    method = convolution.choose(image, kernel, stride, padding)
    assert method == ("native_winograd" if stride == 1 else "native_patches")
    assert_same(
        lambda x, w: convolution.convolve(method, x, w, stride, padding, threads),
        lambda x, w: convolution.plain(x, w, stride, padding),
        *normal(image, kernel),
    )


@pytest.mark.slow
@pytest.mark.usefixtures("any_work_repays_a_thread")
@pytest.mark.parametrize("relu", [False, True])
def test_native_batch_norm_far_from_zero(relu, monkeypatch):
    def fast(x, scale, bias):
        mean, variance = wide_channels.moments(x, 3)
        return wide_channels.normalise(x, mean, scale / jnp.sqrt(variance), bias, relu, 3)

    def plain(x, scale, bias):
        y = (x - x.mean((0, 1, 2))) / x.std((0, 1, 2)) * scale + bias
        return jax.nn.relu(y) if relu else y

    monkeypatch.setattr(wide_channels, "_BLOCK_NUMBERS", 1000)
    x, *others = normal((3, 5, 7, 64), (64,), (64,))
    assert_same(fast, plain, x + 1e5, *others, tolerance=1e-8)


@pytest.mark.slow
@pytest.mark.usefixtures("any_work_repays_a_thread")
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 3, 0), (2, 1, 1)])
def test_native_max_pooling_with_ties_and_nan(window):
    x = np.random.default_rng(0).integers(-3, 0, size=(3, 9, 10, 64)).astype(float)
    fast = functools.partial(wide_channels.max_pool, window=window, threads=2)
    assert_same(fast, lambda x: pooling.plain_pool(x, "max_pool", *window), x)
    x[0, 0, 0, 0] = np.nan
    with jax.enable_x64(True):
        assert np.isnan(fast(x)[0, 0, 0]).tolist() == [True] + [False] * 63
