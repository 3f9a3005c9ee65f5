"""Linear algebra against XLA, at sizes on both sides of where BLAS and LAPACK take over."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.scipy import linalg
from threadpoolctl import threadpool_info, threadpool_limits

import pullback as pb
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.operations.decompositions import Eigh, Lu, Qr
from pullback.ir.operations.products import Matmul
from pullback.ir.operations.triangular import Cholesky, Solve
from pullback.ir.passes import Passes

from ...reference import agreeing, as_model, assert_close, by_xla, free, points
from ..operations.test_records import assert_runs_as_meant

RNG = np.random.default_rng(0)


def regular(a):
    """Well conditioned, yet in need of pivoting."""
    n = a.shape[-1]
    return a / n**0.5 + 4 * np.roll(np.eye(n), 1, 0)


def spd(a):
    return a @ a.mT / a.shape[-1] + np.eye(a.shape[-1])


def laid_out(f, start, shape, layout):
    """An operand of this shape, and where the next one starts."""
    count, rows, columns = shape
    places = np.arange(count * (rows + 3) * (columns + 3))
    wide, tall = places.reshape(count, rows + 3, -1), places.reshape(count, columns + 3, -1)
    index = {
        "packed": places[: np.prod(shape)],
        "block": wide[:, 1 : rows + 1, 2 : columns + 2],
        "transposed": tall[:, :columns, :rows].swapaxes(1, 2),
        "shared": np.broadcast_to(wide[0, :rows, :columns], shape),
        "reversed": wide[:, :rows, :columns][:, ::-1],
    }[layout]
    return f.gather(f.param(start, places.size), index.ravel()), start + places.size


LAYOUTS = ["packed", "block", "transposed", "shared", "reversed"]


@pytest.mark.parametrize(("m", "k", "n"), [(3, 260, 130), (40, 30, 1), (1, 30, 40)])
def test_products_read_their_operands_in_place(m, k, n):
    for first, second in zip(LAYOUTS * 2, LAYOUTS + LAYOUTS[2:] + LAYOUTS[:2], strict=True):
        f = Builder(Passes(compile=False))
        a, end = laid_out(f, 0, (2, m, k), first)
        b, end = laid_out(f, end, (2, k, n), second)
        root = f.apply(Matmul(m, k, n), a, b)
        assert_runs_as_meant(f, root, RNG.normal(size=end))
        if "reversed" not in (first, second):
            program = build_program(f.const(0.0), root, end, f.passes)
            assert [each.kernel for each in program.instructions] == ["routines"]


@pytest.mark.parametrize(
    ("m", "k", "n"), [(6, 7, 8), (11, 9, 17), (30, 1, 40), (35, 5, 31), (2, 70, 9), (5, 3, 2)]
)
def test_products_in_cache_cover_every_shape_of_tile(m, k, n):
    rows, columns = np.arange(2 * m * k).reshape(2, m, k), np.arange(2 * m * k).reshape(2, k, m).mT
    for index in rows, columns:
        f = Builder(Passes())
        a, b = f.gather(f.param(0, index.size), index.ravel()), f.param(index.size, 2 * k * n)
        root = f.apply(Matmul(m, k, n), a, b)
        assert_runs_as_meant(f, root, RNG.normal(size=a.size + b.size))
        program = build_program(f.const(0.0), root, a.size + b.size, f.passes)
        assert [each.kernel for each in program.instructions] == ["matmul"]


@pytest.mark.parametrize(("n", "m"), [(5, 1), (7, 3), (9, 37), (6, 50), (40, 1), (131, 3)])
def test_triangular_solves(n, m):
    for layout, transpose, unit in itertools.product(LAYOUTS, (False, True), (False, True)):
        f = Builder(Passes(compile=False))
        lower, end = laid_out(f, 0, (2, n, n), layout)
        right, end = laid_out(f, end, (2, m, n), layout)
        root = f.apply(Solve(n, m, transpose, unit), lower, right)
        x = RNG.uniform(-1, 1, end) / n
        x[lower.operation.index.reshape(2, -1)[:, :: n + 1]] += 1
        assert_runs_as_meant(f, root, x)


def filtered(a, ys):
    def step(cov, y):
        gain = jnp.linalg.solve(cov + jnp.eye(5), cov)
        term = jnp.linalg.slogdet(cov)[1] + y @ jnp.linalg.inv(cov) @ y
        return spd(a) + 0.1 * gain @ gain.T, (term, jnp.linalg.eigvalsh(cov))

    return lax.scan(step, spd(a), ys)


def orthogonal_iteration(a):
    return lax.scan(lambda q, _: (jnp.linalg.qr(a @ q)[0], None), a[:, :2], length=4)[0]


CASES = {
    "network": (lambda x, w, v: jnp.tanh(x @ w.T) @ v, (60, 9), (20, 9), (20,)),
    "cholesky": (lambda a: jnp.linalg.cholesky(spd(a)), (2, 19, 19)),
    "lu": (lambda a: linalg.lu_factor(regular(a))[0], (2, 5, 5)),
    "lu, large": (lambda a: linalg.lu(regular(a)), (20, 20)),
    "lu_solve": (lambda a, b: linalg.lu_solve(linalg.lu_factor(regular(a)), b), (6, 6), (6, 2)),
    "eigh": (lambda a: jnp.linalg.eigh(spd(a)), (2, 5, 5)),
    "eigh, upper": (
        lambda a: [x**2 for x in jnp.linalg.eigh(spd(a), "U", symmetrize_input=False)],
        (30, 30),
    ),
    "equal eigenvalues": (lambda s: jnp.linalg.eigvalsh(s * np.eye(3)).sum(1), (2, 1, 1)),
    "qr": (jnp.linalg.qr, (2, 7, 3)),
    "qr, wide": (jnp.linalg.qr, (2, 3, 6)),
    "qr in a scan": (orthogonal_iteration, (5, 5)),
    "solve": (lambda a, b: jnp.linalg.solve(regular(a), b), (20, 20), (20,)),
    "solve, batched": (lambda a, b: jnp.linalg.solve(regular(a), b), (4, 3, 3), (3, 2)),
    "solve, mapped": (
        jax.vmap(lambda a, b: jnp.linalg.solve(regular(a), b), (2, 1)),
        (5, 5, 5),
        (5, 5),
    ),
    "solve, positive": (lambda a, b: linalg.solve(spd(a), b, assume_a="pos"), (6, 6), (6,)),
    "inv": (lambda a: jnp.linalg.inv(regular(a)), (2, 6, 6)),
    "slogdet": (lambda a: jnp.linalg.slogdet(regular(a)), (2, 18, 18)),
    "det": (lambda a: jnp.linalg.det(regular(a)), (2, 5, 5)),
    "matrix_power": (lambda a: jnp.linalg.matrix_power(regular(a) / 4, -3), (5, 5)),
    "expm": (linalg.expm, (5, 5)),
    "expm, batched": (lambda a: linalg.expm(a * np.array([0.01, 0.3, 3])[:, None, None]), (3, 3)),
    "in a scan": (filtered, (5, 5), (4, 5)),
}
QUICK = {"network", "lu", "eigh", "qr", "solve", "slogdet"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_agrees_with_xla(name):
    agreeing(as_model(*CASES[name]))


@pytest.mark.parametrize("operation", [Cholesky(20), Lu(20), Lu(4), Eigh(20, True), Qr(20, 20)])
def test_a_bad_matrix_spoils_no_other(operation):
    f, n = Builder(Passes(compile=False)), operation.n
    squares = np.concatenate([np.zeros(n * n), -np.ones(n * n), RNG.uniform(size=n * n)])
    squares[-n * n :: n + 1] += n**2
    root = f.apply(operation, f("sqrt", f.param(0, len(squares))))
    program = build_program(f.const(0.0), root, len(squares), f.passes)
    singular, undefined, good = Interpreter(program).run(squares)[1].reshape(3, -1)
    np.testing.assert_array_equal(singular, operation.compute(np.zeros(n * n))[0])
    assert np.isnan(undefined).any()
    assert_close(good, operation.compute(np.sqrt(squares[-n * n :]))[0])


def kernel_matrix(n, jitter=0.1):
    x = np.random.default_rng(n).uniform(0, 5, n)
    height, length = jnp.exp(free("scales", 2) / 2)
    return height * jnp.exp(-(((x[:, None] - x) / length) ** 2)) + jitter * np.eye(n)


def by_hand(cov, y):
    lower = linalg.cho_factor(cov, lower=True)
    return -y @ linalg.cho_solve(lower, y) / 2 - jnp.log(jnp.abs(jnp.diag(lower[0]))).sum()


def by_the_upper_factor(cov, y):
    upper = linalg.cholesky(cov)
    white = linalg.solve_triangular(upper, y, trans="T")
    return jnp.sum(-0.5 * white**2 - jnp.log(jnp.diag(upper)))


def mixture(cov, y):
    both = dist.MultivariateNormal(0, cov * np.array([1.0, 3])[:, None, None])
    return jax.nn.logsumexp(both.log_prob(y * np.arange(6.0).reshape(3, 2, 1)), 1)


GAUSSIANS = {
    "normal": lambda cov, y: dist.MultivariateNormal(0, cov).log_prob(y),
    "student": lambda cov, y: dist.MultivariateStudentT(4, y, jnp.linalg.cholesky(cov)).log_prob(
        np.eye(3, len(y))
    ),
    "by hand": by_hand,
    "by the upper factor": by_the_upper_factor,
    "mixture": mixture,
}


def process(log_density, n, jitter=0.1):
    return lambda: numpyro.factor("f", log_density(kernel_matrix(n, jitter), free("y", n)).sum())


@pytest.mark.parametrize("name", GAUSSIANS)
def test_a_gaussian_is_differentiated_by_its_covariance(name, monkeypatch):
    monkeypatch.setattr(Cholesky, "pull_back", None)
    density = agreeing(process(GAUSSIANS[name], 7 if name == "mixture" else 53))
    assert {each.applied for each in density.program.remarks if "Cholesky" in each.text} == {True}


def test_terms_that_depend_on_the_factor_keep_its_reverse_pass():
    def uneven(cov, y):
        lower, weights = jnp.linalg.cholesky(cov), np.linspace(1, 2, len(y))
        white, logs = linalg.solve_triangular(lower, y, lower=True), jnp.log(jnp.diag(lower))
        even = dist.MultivariateNormal(lower @ y, cov).log_prob(y)
        return even + weights @ white**2 + jnp.sin(logs[1:].sum()) + weights @ logs

    remarks = agreeing(process(uneven, 9)).program.remarks
    assert any("reverse pass goes through" in each.text for each in remarks if not each.applied)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 20])
@pytest.mark.parametrize("name", ["solve", "det", "slogdet", "normal"])
def test_singular_and_extreme_matrices_fail_or_succeed_as_in_xla(name, n):
    a, y = RNG.normal(size=(n, n)), RNG.normal(size=n)
    function = {
        "solve": lambda a: jnp.linalg.solve(a, y),
        "normal": lambda a: dist.MultivariateNormal(0, a).log_prob(y),
    }.get(name) or getattr(jnp.linalg, name)
    last_is_zero = np.arange(n) < n - 1
    singular = [0 * a, a * last_is_zero, (a * last_is_zero).T, np.ones((n, n))]
    xs = np.reshape([*singular, -spd(a), 1e-12 * spd(a), 1e12 * spd(a)], (-1, n * n))
    density = pb.lower(as_model(function, (n, n)))
    for x, (value, gradient) in zip(xs, by_xla(density, xs), strict=True):
        for ours, our_gradient in density.value_and_grad(x), density.native().run(x):
            assert np.isfinite(ours) == np.isfinite(value)
            if np.isfinite(value):
                scale = np.abs(gradient).max() or 1
                np.testing.assert_allclose(ours, value, rtol=1e-9)
                assert_close(our_gradient / scale, gradient / scale)


def test_an_ill_conditioned_covariance():
    """At a condition number of 1e9, either solve is right only relative to its largest element."""
    density = pb.lower(process(GAUSSIANS["normal"], 120, 1e-7))
    xs = points(density)
    for x, expected in zip(xs, by_xla(density, xs), strict=True):
        for ours, theirs in zip(density.native().run(x), expected, strict=True):
            assert_close(ours / np.abs(theirs).max(), theirs / np.abs(theirs).max(), 1e-6)


def test_a_covariance_that_is_not_positive_definite_has_no_density():
    density = pb.lower(process(GAUSSIANS["normal"], 40, -0.1))
    value, gradient = density.value_and_grad(np.zeros(density.size))
    assert value == -np.inf
    assert not gradient.any()


def test_no_thread_count_changes_a_bit_or_is_left_changed():
    density = pb.lower(process(GAUSSIANS["normal"], 200))
    xs = points(density)
    with threadpool_limits(1):
        alone = density.native().run_rows(xs)[1]
    with threadpool_limits(3), ThreadPoolExecutor(3) as pool:
        before = threadpool_info()
        for together in pool.map(lambda _: density.native().run_rows(xs, 9)[1], range(3)):
            np.testing.assert_array_equal(together, alone)
        assert threadpool_info() == before


@pytest.mark.parametrize(("rows", "columns"), [(64, 5), (203, 13), (4500, 17), (70, 1100)])
def test_a_design_matrix_is_read_inside_the_loop_over_its_rows(rows, columns):
    x, z = RNG.normal(size=(rows, columns)) / columns, RNG.normal(size=(rows, 6))

    def both_ways(a, b, c, u):
        mean = jnp.tanh(x @ a) * (x @ b) + z @ c
        return jnp.sin(mean), jnp.cos((mean * u) @ x).sum() * mean.sum()

    density = agreeing(as_model(both_ways, (columns,), (columns,), (6,), (rows,)))
    called = {call.kernel for call, _ in density.native().compiled.calls if call.length >= 64}
    assert "matvec" not in called
    assert ("vecmat" in called) == (columns > 1000)
