"""Seeded `jax.numpy` programs of two arrays. To cover a new function, add a line to a table."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg, special

LENGTHS = [1, 2, 3, 3, 3, 4, 5, 5, 9, 20]

UNARY = [
    jnp.sin,
    jnp.abs,
    jnp.square,
    jnp.negative,
    jnp.expm1,
    jnp.arctan,
    jax.nn.relu,
    jax.nn.softplus,
    jax.nn.log_sigmoid,
    jax.nn.gelu,
    special.erf,
    special.log_ndtr,
    special.i0e,
    special.i1e,
    lambda x: special.erfinv(0.9 * jnp.tanh(x)),
    lambda x: special.ndtri(0.5 + 0.4 * jnp.tanh(x)),
    lambda x: special.betainc(2.5, 1.5, 0.5 + 0.4 * jnp.tanh(x)),
    lambda x: special.polygamma(1, 1 + x * x),
    lambda x: jnp.abs(1 / (2 - jnp.exp(1j * x))),
    lambda x: _cubic_root(x),
    lambda x: x**3,
    lambda x: jnp.sqrt(1 + x * x),
    lambda x: special.gammaln(1 + x * x),
    lambda x: jnp.clip(x, -0.51, 0.52),
    lambda x: x * jnp.floor(2.7 * x + 0.123),
    lambda x: lax.stop_gradient(x) * x,
]
BINARY = [
    *[jnp.add, jnp.subtract, jnp.multiply] * 2,
    jnp.maximum,
    jnp.minimum,
    jnp.logaddexp,
    lambda a, b: a / (1 + b * b),
    lambda a, b: (1 + a * a) ** b,
    lambda a, b: jnp.hypot(a, 2 + b),
    lambda a, b: special.xlogy(a, 1.5 + b * b),
    lambda a, b: special.xlog1py(a, b * b),
    lambda a, b: special.gammainc(1 + lax.stop_gradient(a) ** 2, 0.5 + b * b),
    lambda a, b: jnp.where(a > b + 0.1234, a, 2 * b),
]
# Of an array and an axis, which may be empty.
ALONG_ANY = [
    jnp.sum,
    jnp.prod,
    jnp.cumsum,
    jnp.cumprod,
    jnp.flip,
    lambda x, axis: jnp.max(x, axis, initial=-0.3),
    lambda x, axis: jnp.roll(x, 2, axis),
    lambda x, axis: jnp.repeat(x, 2, axis),
    lambda x, axis: jnp.moveaxis(x, axis, 0),
    lambda x, axis: jnp.concatenate([x, jnp.cos(x)], axis),
    lambda x, axis: lax.slice_in_dim(x, 0, None, 2, axis),
    lambda x, axis: jnp.pad(x, np.outer(np.arange(x.ndim) == axis, [1, 2])),
]
# Of an array and an axis that is not.
ALONG = [
    jnp.min,
    jnp.mean,
    jnp.var,
    jnp.sort,
    lambda x, axis: lax.top_k(jnp.moveaxis(x, axis, -1), min(2, x.shape[axis]))[0],
    lambda x, axis: jnp.fft.irfft(jnp.fft.rfft(x, axis=axis) ** 2, x.shape[axis], axis),
    special.logsumexp,
    jax.nn.softmax,
    jax.nn.log_softmax,
    lax.cummax,
    lax.cumlogsumexp,
    lambda x, axis: jnp.diff(x, axis=axis),
    lambda x, axis: jnp.concatenate([x, x], axis).max(axis),  # every maximum is a tie
    lambda x, axis: jnp.take_along_axis(jnp.cos(x), jnp.argmax(x, axis, keepdims=True), axis),
]
# Of an array, an index into its first axis that may be out of range, and one number.
INDEXED = [
    lambda x, i, s: x[i % len(x)],
    lambda x, i, s: x.at[i].get(mode="clip"),
    lambda x, i, s: x.at[i].get(mode="fill", fill_value=0.5),
    lambda x, i, s: x.at[i].add(s, mode="drop"),
    lambda x, i, s: x.at[i[0] % len(x)].set(s),
    lambda x, i, s: x.at[i % len(x)].max(s + 0.0123),
    lambda x, i, s: x.at[i % len(x)].min(s - 0.0123),
    lambda x, i, s: x.at[i[0] % len(x)].multiply(s),
    lambda x, i, s: jax.ops.segment_sum(x[i % len(x)], i, 4, mode="drop"),
    lambda x, i, s: lax.dynamic_slice_in_dim(x, i[0] % len(x), 1),
]
# Of a positive definite matrix and a vector.
MATRIX = [
    lambda a, v: jnp.linalg.solve(jnp.roll(a, 1, 0), v),
    lambda a, v: jnp.linalg.inv(a[::-1]),
    lambda a, v: jnp.linalg.det(a[::-1]),
    lambda a, v: jnp.linalg.slogdet(a + jnp.triu(a))[1],
    lambda a, v: jnp.linalg.eigvalsh(a),
    lambda a, v: jnp.linalg.eigh(a)[1] ** 2 @ v,
    lambda a, v: jnp.matmul(*jnp.linalg.qr(a)[::-1]),
    lambda a, v: jnp.linalg.cholesky(a) @ v,
    lambda a, v: linalg.cho_solve(linalg.cho_factor(a), v),
    lambda a, v: linalg.expm(-a, max_squarings=2),
    lambda a, v: jax.scipy.stats.multivariate_normal.logpdf(v, 0 * v, a) / len(v),
]
# Of a vector, a counter and a number: one pass of a loop.
PASSES = [
    lambda h, t, s: h.at[t].set(jnp.sin(s * h[t - 1])),
    lambda h, t, s: h.at[t % 3].add(jnp.cos(s + h[-1])),
    lambda h, t, s: jnp.append(h[1:], jnp.sin(h[0] + s * h[-1])),
    lambda h, t, s: special.logsumexp(h[:, None] + s * _moves(len(h)), 0) - 2,
    lambda h, t, s: jax.nn.log_softmax(special.logsumexp(h + _moves(len(h)), 1) + s * t),
]


@jax.custom_jvp
def _cubic_root(x):
    """Of y^3 + y = x, by Newton's method."""

    def step(state):
        y = state[0] - (state[0] ** 3 + state[0] - x) / (3 * state[0] ** 2 + 1)
        return y, jnp.abs(y - state[0]).sum()

    return lax.while_loop(lambda state: state[1] > 1e-10, step, (jnp.zeros_like(x), 1.0))[0]


_cubic_root.defjvps(lambda t, y, x: t / (3 * y * y + 1))


def random_shape(rng, empty=0.04):
    lengths = [0 if rng.random() < empty else rng.choice(LENGTHS) for _ in range(rng.integers(3))]
    return tuple(map(int, lengths))


def program(seed, depth=2):
    """A function of two arrays of any shapes. Its values stay near 1."""

    def function(*arrays):
        rng, pool = np.random.default_rng(seed), list(arrays)
        for _ in range(rng.integers(2, 6)):
            step = _pick(rng, _STEPS + _NESTED * (depth > 0))
            result = step(rng, pool[-1], _pick(rng, pool), depth - 1)
            pool.append(jnp.tanh(result if result.size <= 2000 else result.ravel()[:7]))
        return pool[-1]

    return function


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _like(x, shape):
    """`x` in a shape that broadcasts to `shape`: its own if that does."""
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    fits = x.ndim <= len(shape) and all(own in (1, length) for own, length in pairs)
    return x if fits else jnp.resize(jnp.append(x, 0.3), shape)


def _unary(rng, a, b, depth):
    return _pick(rng, UNARY)(a)


def _binary(rng, a, b, depth):
    outer = a.ndim + b.ndim <= 3 and rng.random() < 0.3
    other = b.reshape(b.shape + (1,) * a.ndim) if outer else _like(b, a.shape)
    return _pick(rng, BINARY)(*(a, other)[:: _pick(rng, [1, -1])])


def _with_data(rng, a, b, depth):
    data = rng.normal(size=a.shape[rng.integers(a.ndim + 1) :])
    return _pick(rng, BINARY)(a, _pick(rng, [data, data.round() + 0.01]))


def _along(rng, a, b, depth):
    a = jnp.atleast_1d(a)
    axis = int(rng.integers(a.ndim))
    return _pick(rng, ALONG_ANY + ALONG * bool(a.size))(a, axis)


def _indexed(rng, a, b, depth):
    a = jnp.atleast_1d(a) if a.size else jnp.append(a, 0.3)
    index = rng.integers(-1, len(a) + 2, size=rng.choice(LENGTHS))
    if rng.random() < 0.4:  # an index that depends on the parameters
        index = index + (b.sum() > 0.0123).astype(int)
    return _pick(rng, INDEXED)(a, index, jnp.cos(b.sum()))


def _product(rng, a, b, depth):
    a = jnp.atleast_1d(a)
    shape = (a.shape[-1], *random_shape(rng)[:1])
    other = _pick(rng, [rng.normal(size=shape), jnp.broadcast_to(_like(b, shape), shape)])
    return _pick(rng, [a @ other, other.T @ a.reshape(-1, shape[0]).T if a.size else a])


def _matrix(rng, a, b, depth):
    n = int(rng.choice([2, 3, 5, 18]))
    root = jnp.resize(jnp.append(a, 0.3), (n, n)) * _moves(n) / n
    matrix = root @ root.T + np.diag(np.linspace(1, 2, n))
    return _pick(rng, MATRIX)(matrix, jnp.resize(jnp.append(b, 0.2), n))


def _moves(n):
    return np.cos(np.arange(n * n).reshape(n, n))


def _looped(rng, a, b, depth):
    one_pass, start = _pick(rng, PASSES), jnp.resize(jnp.append(a, 0.3), rng.choice([4, 6, 17]))
    return lax.fori_loop(1, len(start), lambda t, h: one_pass(h, t, jnp.cos(b.sum())), start)


def _inner(rng, depth):
    return program(int(rng.integers(2**31)), depth)


def _transformed(rng, a, b, depth):
    g = _inner(rng, depth)
    return _pick(
        rng,
        [
            jax.jit(g),
            jax.checkpoint(g),
            jax.grad(lambda a, b: g(a, b).sum()),
            lambda a, b: jax.jvp(g, (a, b), (jnp.cos(a), b))[1],
        ],
    )(a, b)


def _mapped(rng, a, b, depth):
    a = jnp.atleast_1d(a)
    axis = int(rng.integers(a.ndim))
    same = [i for i, length in enumerate(b.shape) if length == a.shape[axis]]
    result = jax.vmap(_inner(rng, depth), (axis, _pick(rng, [None, *same, *same])))(a, b)
    return jnp.moveaxis(result, 0, rng.integers(result.ndim))


def _scanned(rng, a, b, depth):
    g = _inner(rng, depth)

    def step(carry, row):
        result = g(carry, row)
        return 0.5 * carry + jnp.sin(_like(result, carry.shape) + row.sum()), result

    last, results = lax.scan(step, b, jnp.atleast_1d(a), reverse=bool(rng.integers(2)))
    return _pick(rng, [last, results])


def _branching(rng, a, b, depth):
    g = _inner(rng, depth)
    return lax.cond(b.sum() > 0.0123, lambda: _like(g(a, b), a.shape) + a, lambda: jnp.cos(a))


_STEPS = [
    _unary,
    _binary,
    _binary,
    _with_data,
    _along,
    _along,
    _indexed,
    _product,
    _matrix,
    _looped,
]
_NESTED = [_transformed, _mapped, _mapped, _scanned, _branching]
