"""The normaliser of the sine model on the torus (Singh, Hnizdo and Demchuk 2002).

NumPyro sums 10,001 terms for each of its 100 Bessel functions, a million numbers for one batch
element. Ratios of Bessel functions give the same 50-term series in some hundred operations.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax.lax import optimization_barrier
from jax.scipy.special import i0e
from numpyro.distributions import SineBivariateVonMises

_ORDERS = 50  # where NumPyro ends the series
_DEPTH = 14  # of the continued fraction, which is then exact to rounding for every argument
_FUSED = 7  # orders; XLA is slow to compile the whole chain as one kernel


def log_normaliser(sine: SineBivariateVonMises) -> Any:
    """log of 4π² Σ C(2m, m) (λ² / 4κ₁κ₂)^m I_m(κ₁) I_m(κ₂), by Horner's rule."""
    kappas = sine.phi_concentration, sine.psi_concentration
    squares, coupling = [kappa**2 for kappa in kappas], sine.correlation**2
    ratios, series = [*map(_last_ratio, kappas)], 1.0
    for m in range(_ORDERS - 1, 0, -1):
        ratios = [1 / (2 * m + square * r) for square, r in zip(squares, ratios, strict=True)]
        series = 1 + (1 - 0.5 / m) * coupling * ratios[0] * ratios[1] * series
        if m % _FUSED == 0:
            ratios, series = optimization_barrier((ratios, series))
    bessels = sum(jnp.log(i0e(1.0 * kappa)) + kappa for kappa in kappas)
    return 2 * math.log(2 * math.pi) + bessels + jnp.log(series)


def _last_ratio(x: Any) -> Any:
    """I_v(x) / (x I_(v-1)(x)) at v = `_ORDERS`, by Perron's continued fraction."""
    v, tail = _ORDERS, 0.0
    for k in range(_DEPTH, 0, -1):
        tail = (2 * v + 2 * k - 1) * x / (2 * v + k + 2 * x - tail)
    return 1 / (2 * v + x - tail)
