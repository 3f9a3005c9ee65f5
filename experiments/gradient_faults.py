"""Faults of the kinds that JAX's users report, each in a few lines.

A case gives a function and its parameters. The line that a debugger should name ends in `# here`:
the definition of a wrong rule, a cut, or the operation that a NaN starts at.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WRONG_GRADIENTS, NANS = {}, {}

rng = np.random.default_rng(0)
X = rng.normal(size=(6, 4)).astype(np.float32)
W = rng.normal(size=4).astype(np.float32)
ZEROS = np.zeros(4, np.float32)


def listed_in(cases):
    return lambda case: cases.setdefault(case.__name__, case)


def marked_line(case):
    lines, first = inspect.getsourcelines(case)
    return next(first + i for i, line in enumerate(lines) if line.rstrip().endswith("# here"))


wrong, nan = listed_in(WRONG_GRADIENTS), listed_in(NANS)


def with_backward(function, backward):
    """A `custom_vjp` that keeps its arguments for `backward(arguments, cotangent)`."""
    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda *args: (function(*args), args), backward)
    return ruled


@wrong
def factor_of_two_missing():
    def backward(args, g):  # here
        return (args[0] * g,)

    square = with_backward(lambda x: x**2, backward)
    return lambda w: jnp.sum(square(jax.nn.softplus(X @ w))), W


@wrong
def cotangent_ignored():
    def backward(args, g):  # here
        return (jnp.cos(args[0]),)

    sine = with_backward(jnp.sin, backward)
    return lambda w: jnp.mean(sine(X @ w)), W


@wrong
def transpose_missing():
    def backward(args, g):  # here
        x, w = args
        return g @ w, x.T @ g

    product = with_backward(lambda x, w: x @ w, backward)
    return lambda w: jnp.sum(jnp.tanh(product(X @ w, w))), X[:4] / 2


@wrong
def cotangents_swapped():
    def backward(args, g):  # here
        a, b = args
        return a * g, b * g

    times = with_backward(lambda a, b: a * b, backward)
    return lambda p: jnp.sum(times(p["a"], p["b"])), {"a": W, "b": X[0]}


@wrong
def none_for_a_learned_scale():
    def backward(args, g):  # here
        return args[1] * g, None

    scaled = with_backward(lambda x, scale: x * scale, backward)
    return lambda p: jnp.sum(scaled(X @ p["w"], p["scale"]) ** 2), {"w": W, "scale": 0.7}


@wrong
def softmax_with_only_its_diagonal():
    softmax = jax.custom_jvp(lambda x: jnp.exp(x) / jnp.exp(x).sum())

    @softmax.defjvp  # here
    def diagonal(primals, tangents):
        y = softmax(*primals)
        return y, y * (1 - y) * tangents[0]

    return lambda w: softmax(X @ w)[2], W


@wrong
def layer_norm_without_its_mean_under_vmap():
    def backward(args, g):  # here
        y = jax.nn.standardize(args[0], epsilon=0)
        return ((g - y * jnp.mean(g * y)) / args[0].std(),)

    normalize = with_backward(lambda x: (x - x.mean()) / x.std(), backward)
    return lambda w: jnp.sum(jnp.exp(jax.vmap(normalize)(X * w))), W


@wrong
def gelu_with_the_approximation_s_slope():
    gelu = jax.custom_jvp(lambda x: jax.nn.gelu(x, approximate=False))
    gelu.defjvps(lambda t, y, x: jax.jvp(jax.nn.gelu, (x,), (t,))[1])  # here
    return jax.jit(lambda w: jnp.sum(gelu(X @ w))), W


@wrong
def repeated_indices_set_instead_of_added():
    rows = np.array([0, 2, 2, 3])

    def backward(args, g):  # here
        return (jnp.zeros_like(args[0]).at[rows].set(g),)

    embed = with_backward(lambda table: table[rows], backward)
    return lambda w: jnp.sum(embed(w) ** 2), W


@wrong
def cumulative_sum_not_reversed():
    def backward(args, g):  # here
        return (jnp.cumsum(g),)

    running = with_backward(lambda x: jnp.cumsum(x), backward)
    return lambda w: jax.checkpoint(lambda w: jnp.sum(jnp.sin(running(w))))(w), W


@wrong
def wrong_for_one_step_of_a_scan():
    def backward(args, g):  # here
        return (g * jnp.where(args[0] > 0, 1, jnp.exp(jnp.maximum(args[0], -3))),)

    elu, inputs = with_backward(lambda x: jax.nn.elu(x), backward), jnp.ones(40).at[17].set(-6)

    def loss(w):
        states = lax.scan(lambda h, x: (elu(0.1 * w[0] * h + x),) * 2, jnp.float32(0), inputs)[1]
        return jnp.sum(states**2)

    return loss, W


@wrong
def sign_in_one_branch_of_a_cond():
    def backward(args, g):  # here
        return (g * jnp.sin(args[0]),)

    cosine = with_backward(jnp.cos, backward)
    return lambda w: lax.cond(w @ w > 0, cosine, jnp.exp, w).sum(), W


@wrong
def implicit_rule_of_a_while_loop():
    def root(a):
        return lax.while_loop(
            lambda s: s[0] < 30, lambda s: (s[0] + 1, (s[1] + a / s[1]) / 2), (0, a)
        )[1]

    def backward(args, g):  # here
        return (g / root(args[0]),)

    sqrt = with_backward(root, backward)
    return lambda w: jnp.sum(sqrt(1 + w**2)), W


@wrong
def forward_rule_computes_something_else():
    softplus = jax.custom_vjp(lambda x: jnp.logaddexp(x, 0))  # here
    softplus.defvjp(
        lambda x: (jnp.logaddexp(x, 0) - jnp.log(2), x), lambda x, g: (g * jax.nn.sigmoid(x),)
    )
    return lambda w: jnp.sum(softplus(w) ** 2), W


@wrong
def numpy_kernel_in_float32_off_by_a_thousandth():
    def kernel(x):
        shape = jax.ShapeDtypeStruct(x.shape, np.float32)
        return jax.pure_callback(np.sin, shape, x.astype(np.float32))

    def backward(args, g):  # here
        return (1.001 * jnp.cos(args[0]) * g,)

    sine = with_backward(kernel, backward)
    return lambda w: jnp.sum(sine(X @ w)), W


@wrong
def primitive_with_a_wrong_jvp():
    from jax.extend.core import Primitive
    from jax.interpreters import ad, mlir

    cube = Primitive("cube")
    cube.def_impl(lambda x: x**3)
    cube.def_abstract_eval(lambda x: x)
    mlir.register_lowering(cube, mlir.lower_fun(lambda x: x**3, multiple_results=False))
    ad.defjvp(cube, lambda t, x: 2 * x**2 * t)  # here
    return lambda w: jnp.sum(cube.bind(X @ w)), W


@wrong
def linear_solve_wrongly_called_symmetric():
    def loss(a):
        def solve(_, b):
            return jnp.linalg.solve(a, b)

        return lax.custom_linear_solve(lambda x: a @ x, W, solve, symmetric=True).sum()  # here

    return loss, X[:4] + 4 * np.eye(4, dtype=np.float32)


@wrong
def gradient_clipping_left_in():
    def backward(args, g):  # here
        return (jnp.clip(g, -1, 1),)

    clipped = with_backward(lambda x: x, backward)
    return lambda w: jnp.sum(clipped(X @ w) ** 2), 3 * W


@wrong
def stop_gradient_on_a_normaliser():
    def loss(w):
        scale = lax.stop_gradient(jnp.linalg.norm(w))  # here
        return jax.nn.log_softmax(X @ w / scale)[0]

    return loss, W


@wrong
def straight_through_rounding():
    def loss(w):
        levels = w + lax.stop_gradient(jnp.round(4 * w) / 4 - w)  # here
        return jnp.sum((X @ levels - 1) ** 2)

    return loss, W


@wrong
def equinox_rule():
    import equinox as eqx

    @eqx.filter_custom_vjp
    def cube(x):
        return x**3

    cube.def_fwd(lambda perturbed, x: (x**3, None))

    @cube.def_bwd  # here
    def backward(residuals, g, perturbed, x):
        return 3.003 * x**2 * g

    return lambda w: jnp.sum(cube(X @ w)), W


@wrong
def rule_inside_a_diffrax_solve():
    import diffrax

    def backward(args, g):  # here
        return (g * (1 - jnp.tanh(args[0])),)

    tanh = with_backward(jnp.tanh, backward)
    term = diffrax.ODETerm(lambda t, y, w: -tanh(w * y))

    def loss(w):
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, w, w, max_steps=4).ys.sum()

    return loss, W


@nan
def log_in_the_unused_branch():
    def loss(p):
        plogp = p * jnp.log(p)  # here
        return jnp.sum(jnp.where(p > 0, plogp, 0))

    return loss, np.array([0.8, 0, 0.2], np.float32)


@nan
def sinc_at_zero():
    def loss(w):
        ratio = jnp.sin(w) / w  # here
        return jnp.sum(jnp.where(w == 0, 1, ratio))

    return loss, ZEROS


@nan
def norm_of_a_zero_bias():
    def loss(p):
        fit = jnp.mean((X @ p["w"]) ** 2)
        return fit + jnp.linalg.norm(p["bias"])  # here

    return loss, {"w": W, "bias": ZEROS}


@nan
def distance_from_a_point_to_itself():
    def loss(points):
        squares = jnp.sum((points[:, None] - points) ** 2, -1)
        distances = jnp.sqrt(squares)  # here
        return jnp.sum(distances * (1 - jnp.eye(6)))

    return loss, X


@nan
def spread_of_a_constant_feature():
    def loss(w):
        h = X.clip(0, 0) + w
        spread = h.std(axis=0)  # here
        return jnp.sum(h / (spread + 1e-5))

    return loss, np.ones(4, np.float32)


@nan
def softmax_written_out():
    def loss(w):
        e = jnp.exp(100 * X @ w)  # here
        return jnp.sum(X[:, 0] * e / e.sum())

    return loss, 3 * X[0]


@nan
def sigmoid_written_out():
    def loss(w):
        e = jnp.exp(-w)  # here
        return jnp.sum(1 / (1 + e))

    return loss, np.array([1, -200], np.float32)


@nan
def log_of_a_saturated_probability():
    def loss(w):
        p = jax.nn.sigmoid(w)
        return -jnp.sum(jnp.log(1 - p))  # here

    return loss, np.array([1, 30], np.float32)


@nan
def attention_with_a_row_of_padding():
    def loss(w):
        scores = jnp.where(np.tri(6, k=-1, dtype=bool), (X * w) @ X.T, -jnp.inf)
        weights = jax.nn.softmax(scores)  # here
        return jnp.sum(weights @ X)

    return loss, W


@nan
def missing_value_beside_masked_ones():
    data, seen = X.copy(), np.arange(6) != 1
    data[1], data[4, 2] = np.nan, np.nan

    def loss(w):
        rows = jnp.where(seen[:, None], data, 0)  # here
        return jnp.mean((rows @ w) ** 2)

    return loss, W


@nan
def angle_between_equal_vectors():
    def loss(w):
        cosine = w[0] / jnp.sqrt(w @ w)
        return jnp.arccos(cosine)  # here

    return loss, np.array([2, 0], np.float32)


@nan
def cholesky_of_a_singular_kernel():
    def loss(w):
        kernel = jnp.outer(w, w) - 1e-6 * jnp.eye(4)
        factor = jnp.linalg.cholesky(kernel)  # here
        return jnp.sum(jnp.log(jnp.diag(factor)))

    return loss, W


@nan
def eigenvectors_of_the_identity():
    def loss(a):
        vectors = jnp.linalg.eigh(a)[1]  # here
        return jnp.sum(vectors * X[:3, :3])

    return loss, np.eye(3, dtype=np.float32)


@nan
def label_out_of_range():
    def loss(w):
        logp = jax.nn.log_softmax(X * w)
        picked = jnp.take_along_axis(logp, np.array([[0, 1, 4, 2, 3, 1]]).T, 1)  # here
        return -jnp.mean(picked)

    return loss, W


@nan
def variance_turns_negative_in_a_scan():
    def step(variance, shock):
        scale = jnp.sqrt(variance)  # here
        return variance + 0.1 * scale * shock, scale

    shocks = jnp.zeros(500).at[37].set(-20)
    return lambda start: lax.scan(step, start, shocks)[1].sum(), 1.0


@nan
def overflow_in_float16():
    def loss(w):
        h = (300 * w).astype(jnp.float16)
        squares = h * h  # here
        return jnp.mean(squares.astype(jnp.float32))

    return loss, np.ones(4, np.float32)


@nan
def division_inside_a_backward_rule():
    def backward(args, g):
        length = jnp.sqrt(jnp.sum(args[0] ** 2))
        direction = args[0] / length  # here
        return (g * direction,)

    norm = with_backward(lambda x: jnp.sqrt(jnp.sum(x**2)), backward)
    return jax.jit(lambda w: norm(w) + w.sum()), ZEROS
