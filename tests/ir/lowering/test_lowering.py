"""Each JAX primitive that has a rule, against XLA, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

import pullback as pb

from ...reference import agreeing, as_model, assert_agrees, unknown_sine

RNG = np.random.default_rng(0)
INDEX = RNG.integers(7, size=30)
DATA = RNG.normal(size=(9, 7))


def spd(a):
    return a @ jnp.swapaxes(a, -1, -2) + jnp.eye(a.shape[-1])


def lower(a):
    return jnp.tril(a) + 4 * jnp.eye(a.shape[-1])


def position(x, size):
    """An index that depends on the parameters."""
    return jnp.floor(jnp.abs(x) * size / 2.01).astype(int)


def every_solve(a, b):
    flags = [(left, low, flip) for left in (0, 1) for low in (0, 1) for flip in (0, 1)]
    return [
        lax.linalg.triangular_solve(
            a + 4 * jnp.eye(a.shape[-1]),
            b if left else jnp.swapaxes(b, -1, -2),
            left_side=bool(left),
            lower=bool(low),
            transpose_a=bool(flip),
            unit_diagonal=bool(low and flip),
        )
        for left, low, flip in flags
    ]


def reductions(x):
    axes = [None, *range(x.ndim), (0, x.ndim - 1)]
    return [f(x, axis=a) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min) for a in axes]


def running(x):
    forms = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
    return [f(x, axis=a, reverse=bool(a)) for f in forms for a in range(x.ndim)]


CASES = {
    "powers": (lambda x: [x**3, x**-2, x**0, jnp.abs(x) ** 0.3, 2.0**x, jnp.exp2(x)], (9,)),
    "roots": (lambda x: [lax.rsqrt(x * x), jnp.hypot(x, 2.0), jnp.cbrt(x), jnp.log2(x * x)], (9,)),
    "rounding": (lambda x: [x * jnp.ceil(x), x * jnp.round(3 * x), x % 0.7, jnp.sign(x)], (9,)),
    "clipping": (lambda x: [jnp.clip(x, -1, 0.5), lax.clamp(0 * x - 0.5, x, x**2)], (9,)),
    "logic": (lambda x: x * (((x > 0) ^ (x >= 1)) | ~((x != -1) & (x < -0.5))), (9,)),
    "all and any": (lambda x: [x * (x > -1.5).all(0), x * (x > 1).any(1)[:, None]], (3, 6)),
    "integers": (lambda x: x * ((x * 9).astype(int) // 3 + (x * 9).astype(int) % 4), (20,)),
    "three ways": (lambda x: lax.select_n(position(x, 3), x, x**2, jnp.sin(x)), (20,)),
    "stopped": (lambda x: x * lax.stop_gradient(x), (9,)),
    "activations": (
        lambda x: [jax.nn.relu(x), jax.nn.softplus(x), jax.nn.log_sigmoid(x), jax.nn.elu(x)],
        (9,),
    ),
    "softmax": (lambda x: [jax.nn.softmax(x), jax.nn.log_softmax(x, 0)], (3, 6)),
    "logsumexp": (lambda x: [special.logsumexp(x, a) for a in (None, 0, 1)], (2, 6)),
    "normal tails": (lambda x: [special.log_ndtr(9 * x), special.ndtr(x)], (9,)),
    "logit": (lambda x: special.logit(special.expit(x) ** 2), (9,)),
    "times logarithm": (
        lambda x: [special.xlogy(x, x * x), special.xlog1py(1.0 * INDEX[:9], x * x)],
        (9,),
    ),
    "broadcasting": (lambda a, b: [a[:, None] * b, a[:, None, None] + b * b[:, None]], (6,), (3,)),
    "reshaping": (lambda x: jnp.sin(x.transpose(2, 0, 1).reshape(4, 6)[::-1, 1::2]), (2, 3, 4)),
    "joining": (lambda a, b: jnp.stack([jnp.concatenate([a, b**2], 1)] * 2, 1), (3, 2), (3, 5)),
    "splitting": (lambda x: [*jnp.split(jnp.exp(x), [1, 4], 1), *jnp.unstack(x)], (2, 6)),
    "padding": (lambda x: lax.pad(x, x[0, 0] ** 2, [(1, 2, 1), (-1, 1, 0)]), (3, 4)),
    "tiling": (
        lambda x: [jnp.tile(x, (2, 3)) ** 2, jnp.repeat(x, 7, 0) ** 2, jnp.roll(x, 2)],
        (2, 3),
    ),
    "triangles": (lambda x: [jnp.tril(x, -1), jnp.diag(x), x[jnp.tril_indices(5)]], (5, 5)),
    "differences": (lambda x: jnp.diff(x, 2) ** 2, (12,)),
    "empty": (lambda x: jnp.concatenate([jnp.exp(x[:0]), x]) + x[:0].sum(), (5,)),
    "gather": (lambda x: [x[INDEX], x[:, INDEX % 3], x[INDEX, INDEX % 3], x[-1]], (7, 3)),
    "gather along": (lambda x: jnp.take_along_axis(x, INDEX[:6].reshape(3, 2), 1), (3, 7)),
    "gather as asked": (
        lambda x: [x.at[INDEX + 3].get(mode="clip"), jnp.take(x, INDEX + 3, fill_value=2.0)],
        (7,),
    ),
    "gather by a parameter": (lambda x: [x[position(x[0], 7)], x[position(x[0, 0], 7)]], (7, 3)),
    "mapped gather": (lambda x: jax.vmap(lambda row, i: row[i])(x, INDEX[:4]), (4, 7)),
    "slice by a parameter": (
        lambda x: [
            lax.dynamic_slice(x, (position(x[0, 0], 4), 1), (3, 2)),
            lax.dynamic_update_slice(x, x[:2, :2] ** 2, (position(x[0, 1], 5), 1)),
        ],
        (7, 3),
    ),
    "scatter": (
        lambda x: [x.at[np.array([4, 1])].set(x[:2] ** 2), x.at[2, 1:].set(0.0), x.at[:, 0].add(1)],
        (7, 3),
    ),
    "segment sums": (lambda x: jax.ops.segment_sum(jnp.sin(x), INDEX, 7) ** 2, (30, 2)),
    "scatter by a parameter": (lambda x: jnp.zeros(5).at[position(x, 5)].add(x) ** 2, (12,)),
    "counting data": (lambda x: x * jnp.bincount(INDEX, length=5), (5,)),
    "positions of extremes": (
        lambda x: [x[0, jnp.argmax(x, 0)], x[jnp.argmin(x.round(), 1) % 3], jnp.argmax(x[0]) * x],
        (3, 7),
    ),
    "the first true condition": (
        lambda x: jnp.select([x > 1, x > 0], [x**2, jnp.exp(x)], -x),
        (9,),
    ),
    "rounding away from zero": (lambda x: [x * lax.round(x), x * lax.round(x.round() / 2)], (20,)),
    "convolution of vectors": (
        lambda x, w: [
            jnp.convolve(x, w),
            jnp.correlate(DATA[0], w),
            jnp.convolve(x, DATA[1], "same"),
        ],
        (11,),
        (5,),
    ),
    "convolution for each row": (jax.vmap(jnp.convolve), (3, 8), (3, 6)),
    "convolution with every option": (
        lambda x, w: lax.conv_general_dilated(
            x, w, (2, 1), [(2, -1), (0, 3)], (1, 2), (2, 1), ("NHWC", "HWIO", "CNWH"), 2
        ),
        (2, 7, 4, 4),
        (3, 2, 2, 6),
    ),
    "products of truth values": (lambda x: x[0, 0] * ((x > 0) @ (DATA > 0).T), (3, 7)),
    "sorting by data": (lambda x: x[jnp.argsort(DATA[0])] * x[jnp.argmax(DATA[1])], (7,)),
    "short reductions": (reductions, (2, 3)),
    "long reductions": (reductions, (5, 2, 7)),
    "running": (running, (3, 6)),
    "data times vector": (lambda x: [jnp.dot(DATA, x), x @ DATA.T, DATA[:, :3] @ x[:3]], (7,)),
    "data times matrix": (lambda x: [DATA @ x, DATA @ x[:, :2], x.T[:2] @ DATA.T], (7, 10)),
    "products": (lambda a, b: [a @ b, a @ b[:, 0], a[0] @ b, a[0] @ b[:, 0]], (5, 6), (6, 11)),
    "batched products": (lambda a, b: jnp.einsum("bik,jbk->jib", a, b), (2, 3, 5), (6, 2, 5)),
    "cholesky": (lambda a: jnp.linalg.cholesky(spd(a)), (2, 6, 6)),
    "solves": (every_solve, (2, 5, 5), (2, 5, 3)),
    "small solves": (every_solve, (3, 3), (3, 6)),
    "cho_solve": (lambda a, b: linalg.cho_solve((lower(a), True), b), (6, 6), (6,)),
    "cond": (lambda x: lax.cond(x[0] > 0, lambda: jnp.log(x[0]) * x, lambda: x**2), (6,)),
    "switch": (lambda x: lax.switch(position(x[0], 3), [jnp.sin, jnp.exp, jnp.square], x), (6,)),
    "checkpoint": (jax.checkpoint(lambda x: jnp.sin(x) * x), (6,)),
    "a gradient inside": (jax.grad(lambda x: jnp.sum(jnp.tanh(x) * x[::-1])), (6,)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_agrees_with_xla(name):
    agreeing(as_model(*CASES[name]))


@jax.custom_jvp
def halved_slope(x):
    return x**2


halved_slope.defjvp(lambda x, t: (x[0] ** 2, x[0] * t[0]))


@pytest.mark.parametrize(
    "on_data",
    [
        lambda: jnp.linalg.inv(DATA[:7])[0],
        lambda: jax.random.normal(jax.random.key(1), (7,)),
        lambda: halved_slope(DATA[0]),
        lambda: (jnp.asarray(INDEX[:7], jnp.int8) * 100).astype(float),
        lambda: (jnp.asarray(INDEX[:7] + 2**60) - 2**60).astype(float),
        lambda: (jnp.asarray(INDEX[:7]) & np.iinfo(np.int64).max).astype(float),
        lambda: special.gamma(DATA[0]),
        lambda: jnp.interp(DATA[0], np.arange(-3.0, 4), DATA[1]),
        lambda: lax.scan(lambda c, row: (unknown_sine(c + row), None), DATA[0], DATA)[0],
    ],
)
def test_jax_computes_once_what_has_no_rule_and_reads_data_alone(on_data):
    with jax.enable_x64():  # as the reference has it, or a key would draw other numbers
        agreeing(as_model(lambda x: x * on_data(), (7,)))


@pytest.mark.filterwarnings("ignore:site 'f0' uses")  # on JAX 0.10, for the sign
def test_the_gamma_function_on_both_sides_of_zero():
    assert_agrees(pb.lower(as_model(special.gamma, (12,))))
