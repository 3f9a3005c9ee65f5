"""FFTs and the complex arithmetic between them, against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.numpy import fft

import pullback as pb

from ...reference import agreeing, as_model, cells

WAVE = np.exp(1j * np.arange(12.0)).reshape(2, 6)


def parts(z):
    return jax.tree.map(lambda each: (each.real, each.imag), z)


# One stage, several, a prime that is one matrix, and primes that take a convolution.
@pytest.mark.parametrize("n", [1, 2, 7, 96, 105, 34, 257, 2 * 263])
def test_every_kind_of_length(n):
    def transforms(a, b):
        z = lax.complex(a, b)
        return parts([fft.rfft(a), fft.fft(z), fft.ifft(z)]), fft.irfft(z[: n // 2 + 1], n)

    agreeing(as_model(transforms, (n,), (n,)))


def in_a_loop(a, b):
    def step(x, row):
        return fft.irfft(fft.rfft(x * row) * damping, 6), x

    damping = jnp.exp(1j * b[0, :4] - 1)
    return lax.scan(step, a[0], jnp.tile(b, (10, 1)))


CASES = {
    "batches": lambda a, b: parts([fft.rfft(a, 40, axis=0), fft.irfft(a + 1j * b, 35)]),
    "two axes": lambda a, b: parts([fft.rfft2(a), fft.irfft2(a + 1j * b), fft.ifft2(a, (3, 5))]),
    "cosine": lambda a, b: (jax.scipy.fft.dct(a), jax.scipy.fft.idct(b, norm="ortho")),
    "convolution": lambda a, b: jax.scipy.signal.fftconvolve(a, b, "same"),
    "arithmetic": lambda a, b: parts(
        [(z := a + 1j * b) / (z[::-1] - WAVE), z**3, z**-2, z**WAVE, jnp.conj(z) * WAVE, -z @ z.T]
    ),
    "functions": lambda a, b: parts(
        [g(a + 1j * b) for g in (jnp.exp, jnp.log, jnp.sqrt, jnp.abs, jnp.angle, jnp.square)]
    ),
    "moves": lambda a, b: parts(
        [
            fft.fftshift(z := fft.fft(a)).cumsum(1).sum(0),
            jnp.where(b > 0, z, WAVE).at[0, 2].set(1j).at[:, np.array([1, 1])].add(z[:, :2]),
            jnp.take(z, np.array([4, 0]), axis=1),
            jnp.pad(z, 1, constant_values=2j),
        ]
    ),
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("case", CASES)
def test_complex(case):
    agreeing(as_model(CASES[case], (2, 6), (2, 6)))


def test_work_grows_about_as_the_length_does():
    def work(n):
        return cells(pb.lower(as_model(lambda x: jnp.tanh(fft.rfft(x).real), (n,))))

    assert work(4096) < 30 * work(256)
    assert work(4099) < 30 * work(257)
