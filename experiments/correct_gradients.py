"""Functions whose gradients are right and finite, chosen to tempt a debugger into a false alarm.

A case gives a function and its parameters. A network takes `inner`, which it applies in the
middle, so that a fault can be planted there.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gradient_faults import ZEROS, W, X, listed_in, with_backward
from jax import lax

NETWORKS, OTHERS = {}, {}
network, correct = listed_in(NETWORKS), listed_in(OTHERS)

KEY = jax.random.key(0)
SEQUENCES, LABELS = X.reshape(2, 3, 4), np.array([0, 1, 3, 2, 1, 0])


def _linen(layers, x=X):
    import flax.linen as nn

    model = nn.Sequential(layers)
    state = dict(jax.jit(model.init)({"params": KEY, "dropout": KEY}, x))
    params = state.pop("params")

    def loss(params):
        variables = {"params": params, **state}
        out, _ = model.apply(variables, x, rngs={"dropout": KEY}, mutable=list(state))
        return jnp.mean((out - x) ** 2)

    return loss, params


def _nnx(make, x=X):
    from flax import nnx

    graph, params, state = nnx.split(nnx.Sequential(*make(nnx.Rngs(0))), nnx.Param, ...)
    return lambda p: jnp.mean((nnx.merge(graph, p, state, copy=True)(x) - x) ** 2), params


@network
def linen_batch_norm_and_dropout(inner=jnp.tanh):
    import flax.linen as nn

    norm, dropout = nn.BatchNorm(use_running_average=False), nn.Dropout(0.3, deterministic=False)
    return _linen([nn.Dense(4), inner, norm, dropout])


@network
def linen_attention(inner=jnp.tanh):
    import flax.linen as nn

    return _linen([nn.LayerNorm(), inner, nn.MultiHeadDotProductAttention(2)], SEQUENCES)


@network
def linen_recurrent(inner=jnp.tanh):
    import flax.linen as nn

    return _linen([nn.RNN(nn.GRUCell(4, activation_fn=inner))], SEQUENCES)


@network
def linen_convolution_and_pooling(inner=jnp.tanh):
    import flax.linen as nn

    def pool(x):
        return nn.max_pool(x, (2,), padding="SAME")

    return _linen([nn.Conv(4, (2,)), inner, nn.GroupNorm(2), nn.relu, pool], SEQUENCES)


@network
def linen_in_bfloat16(inner=jnp.tanh):
    import flax.linen as nn

    return _linen([nn.Dense(4, dtype=jnp.bfloat16), inner, nn.RMSNorm(dtype=jnp.bfloat16)])


@network
def nnx_batch_norm_and_dropout(inner=jnp.tanh):
    from flax import nnx

    def layers(r):
        return nnx.Linear(4, 4, rngs=r), nnx.BatchNorm(4, rngs=r), inner, nnx.Dropout(0.3, rngs=r)

    return _nnx(layers)


@network
def nnx_attention(inner=jnp.tanh):
    from flax import nnx

    return _nnx(lambda r: (nnx.MultiHeadAttention(2, 4, decode=False, rngs=r), inner), SEQUENCES)


@network
def equinox_attention_and_dropout(inner=jnp.tanh):
    import equinox as eqx

    attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.2, key=KEY)

    def loss(modules):
        attention, mlp = modules
        return jnp.mean((jax.vmap(mlp)(attention(X, X, X, key=KEY)) - X) ** 2)

    return loss, (attention, eqx.nn.MLP(4, 4, 4, 1, inner, key=KEY))


@network
def float32_state_in_a_scan(inner=jnp.tanh):
    def loss(w):
        return lax.scan(lambda h, x: (inner(w * h + x), None), ZEROS, X)[0].sum()

    return loss, W


@network
def casts_inside(inner=jnp.tanh):
    return lambda w: jnp.sum(inner((X @ w).astype(jnp.float32)).astype(jnp.float16) ** 2), W


@correct
def linen_spectral_norm():
    import flax.linen as nn

    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.SpectralNorm(nn.Dense(4))(x, update_stats=True)

    return _linen([Normalized()])


@correct
def optax_cross_entropy():
    return lambda w: optax.softmax_cross_entropy_with_integer_labels(X * w, LABELS).mean(), W


@correct
def optax_cross_entropy_with_impossible_classes():
    def loss(w):
        logits = jnp.where(np.arange(4) == 2, -jnp.inf, X * w)
        return optax.safe_softmax_cross_entropy(logits, jax.nn.one_hot(LABELS % 2, 4)).mean()

    return loss, W


@correct
def optax_focal_and_huber():
    def loss(w):
        return jnp.sum(optax.sigmoid_focal_loss(X @ w, LABELS % 2) + optax.huber_loss(X @ w))

    return loss, W


@correct
def optax_ctc():
    labels = np.array([[1, 2], [3, 1]])
    return lambda w: optax.ctc_loss(SEQUENCES * w, np.zeros((2, 3)), labels, 0.0 * labels).sum(), W


@correct
def optax_cosine_with_a_zero_row():
    rows = X * (np.arange(6) != 2)[:, None]
    return lambda w: optax.cosine_distance(rows * w, X[::-1], epsilon=1e-6).sum(), W


@correct
def diffrax_adaptive_solve():
    import diffrax

    term, steps = diffrax.ODETerm(lambda t, y, w: jnp.sin(w * y)), diffrax.PIDController(1e-3, 1e-6)

    def loss(w):
        options = {"stepsize_controller": steps, "max_steps": 32}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 2, 0.1, X[0], w, **options).ys.sum()

    return loss, W


@correct
def odeint():
    from jax.experimental.ode import odeint

    return lambda w: odeint(lambda y, t, w: -w * y, jnp.ones_like(w), jnp.arange(2.0), w).sum(), W


@correct
def double_where():
    return lambda w: jnp.sum(jnp.where(w > 0, jnp.sqrt(jnp.where(w > 0, w, 1)), 0)), W


@correct
def nan_in_masked_data():
    y = np.array([1, np.nan, 2, 0, np.nan, 1], np.float32)
    return lambda w: jnp.sum(jnp.where(np.isnan(y), 0, (X @ w - jnp.nan_to_num(y)) ** 2)), W


@correct
def nan_in_an_unused_branch_that_has_a_finite_slope():
    return lambda w: jnp.sum(jnp.where(w > 0, jnp.log(w), w)), W


@correct
def causal_mask_of_minus_infinity():
    def loss(w):
        scores = jnp.where(np.tri(6, dtype=bool), (X * w) @ X.T, -jnp.inf)
        return jnp.sum(jax.nn.softmax(scores) @ X)

    return loss, W


@correct
def running_maximum_from_minus_infinity():
    def step(best, x):
        return jnp.maximum(best, x), None

    return lambda w: lax.scan(step, -jnp.inf, X @ w)[0], W


@correct
def relu_on_its_kink():
    return lambda b: jnp.sum(jax.nn.relu(X.clip(0) + b) ** 2 + jax.nn.relu(b)), ZEROS


@correct
def rule_that_ignores_an_unused_result():
    def backward(args, cotangents):
        return (cotangents[0] * jnp.exp(args[0]),)

    exp_and_total = with_backward(lambda x: (jnp.exp(x), jnp.sum(x)), backward)
    return lambda w: jnp.sum(exp_and_total(w)[0]), W


@correct
def rule_without_a_derivative_for_its_target():
    def backward(args, g):
        return 2 * g * (args[0] - args[1]), None

    error = with_backward(lambda x, target: jnp.sum((x - target) ** 2), backward)
    return lambda w: error(X @ w, X[:, 0]), W


@correct
def rule_that_assumes_a_symmetric_matrix():
    def backward(args, g):
        return (g * jnp.triu(2 * jnp.linalg.inv(args[0]), 1) + g * jnp.linalg.inv(args[0]) * eye,)

    eye, logdet = np.eye(4), with_backward(lambda a: jnp.linalg.slogdet(a)[1], backward)
    return lambda a: logdet(a @ a.T + eye), X[:4]


@correct
def gradient_clipping_that_is_not_reached():
    clipped = with_backward(lambda x: x, lambda args, g: (jnp.clip(g, -0.1, 0.1),))
    return lambda w: 0.01 * jnp.sum(jnp.sin(clipped(w))), W


@correct
def series_that_is_used_only_where_it_holds():
    series = with_backward(lambda x: jnp.expm1(x), lambda args, g: (g * (1 + args[0]),))
    return lambda w: jnp.sum(jnp.where(abs(w) < 1e-3, series(w), w)), np.array([1e-4, 2.0], "f")


@correct
def implicit_derivative_by_stop_gradient():
    def loss(w):
        root = lax.stop_gradient(jnp.cbrt(2 + w**2))
        return jnp.sum(root - (root**3 - 2 - w**2) / (3 * root**2))

    return loss, W


@correct
def numpy_kernel_in_float32():
    def kernel(x):
        shape = jax.ShapeDtypeStruct(x.shape, np.float32)
        return jax.pure_callback(np.sin, shape, x.astype(np.float32))

    sine = with_backward(kernel, lambda args, g: (jnp.cos(args[0]) * g,))
    return lambda w: jnp.sum(sine(X @ w)), W


@correct
def gaussian_process():
    def loss(w):
        kernel = jnp.exp(-jnp.sum(((X[:, None] - X) * w) ** 2, -1)) + 1e-3 * jnp.eye(6)
        return jax.scipy.stats.multivariate_normal.logpdf(X[:, 0], jnp.zeros(6), kernel)

    return loss, W


@correct
def gradient_penalty_under_remat():
    critic = jax.checkpoint(lambda w, x: jnp.sum(jax.nn.softplus(x * w)))
    return lambda w: jnp.sum(jax.grad(critic, 1)(w, X) ** 2), W


CORRECT = NETWORKS | OTHERS
