"""The pieces that random models are made of. To cover something new, add a line to a table.

A piece is source code whose last line is its value. `models.Writer` fills in the fields, and a
digit after a field's letter asks for another of its kind.

    n  the number of rows          x  a vector of rows, made from these tables again
    s  a scalar                    d  a column of data
    p  a positive scalar           m  a column of truth values
    q  positive rows, or `p`       z  a latent vector of rows
    c  a constant                  j  a position among the rows
    k  a number of groups          g  each row's group           u  an effect for each group
    w  a width                     v  a latent vector so wide    X  data of n by w
    M  values of n by w            U  effects of k by w          A  a w by w covariance
    F  an elementwise function of two arrays                     B  True or False
    N  the name of a new site

Values stay near 1, and recursions contract, so that rounding errors stay small. No comparison can
tie, since each is made with a number like 0.125 that no datum equals.
"""

IMPORTS = """\
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from jax.scipy import linalg, special
from numpyro import handlers, sample
from numpyro.contrib import control_flow
from numpyro.infer import reparam
"""

# Data.
GROUPS = [
    *["rng.integers({k}, size={n})"] * 3,
    *["np.sort(rng.integers({k}, size={n}))"] * 3,
    "np.sort(rng.integers({k}, size={n}))[::-1]",
    "np.arange({n}) * {k} // {n}",
    "np.arange({n}) % {k}",
    "rng.integers({k}, size={n})[np.arange({n}) // rng.integers(3, 12)]",
    "np.minimum(rng.geometric(0.3, size={n}), {k}) - 1",
    "rng.permutation({n}) % {k}",
]
REPEATING_COLUMNS = [
    "rng.normal(size={k})[{g}]",
    "rng.choice(rng.normal(size=3), {n})",
    "rng.integers(2, size={n})",
    "rng.integers(-1, 3, size={n}) / 2",
]
COLUMNS = [
    *REPEATING_COLUMNS,
    *["rng.normal(size={n})"] * 5,
    "rng.normal(size={n}).round(1)",
    "np.linspace(-1.01, 1.02, {n})",
]
MASKS = [
    *["rng.random({n}) < 0.7"] * 3,
    "rng.random({n}) < 0.02",
    "np.arange({n}) >= {j}",
    "{g} % 2 == 0",
    "np.ones({n}, bool)",
]

# Priors.
REAL = [
    *["dist.Normal()"] * 4,
    "dist.Normal({c}, 2.5)",
    "dist.Cauchy(0, 2)",
    "dist.Laplace({c}, 1.5)",
    "dist.Uniform(-2, 2)",
    "dist.StudentT(3)",
]
POSITIVE = [
    *["dist.HalfNormal(2)"] * 2,
    "dist.Exponential(1)",
    "dist.LogNormal()",
    "dist.HalfCauchy(1)",
    "dist.Gamma(2, 2)",
    "dist.Uniform(0.2, 3)",
]
# Of a latent array of the shape `size`.
FLAT = 'sample("{N}", dist.ImproperUniform(dist.constraints.real, (), ({size},)))'
LATENTS = [
    *['sample("{N}", {real}.expand([{size}]))'] * 12,
    *['sample("{N}", dist.Normal(0, {p}).expand([{size}]))'] * 3,
    *['{p} * sample("{N}", dist.Normal().expand([{size}]).to_event())'] * 2,
    'sample("{N}", dist.Normal({s}, {p}), sample_shape=({size},))',
    'sample("{N}", dist.Uniform(-{p}, {p2}).expand([{size}]))',
    """with handlers.scale(scale=0.7):
        value = sample("{N}", {positive}.expand([{size}]))
    value - 1""",
    """with handlers.reparam(config=dict({N}=reparam.LocScaleReparam(0.3))):
        value = sample("{N}", dist.Normal({s}, {p}).expand([{size}]))
    value""",
    """with handlers.scope(prefix="{N}"), numpyro.plate_stack("{N2}", ({size},)):
        value = sample("inner", dist.Normal({c}, {p}))
    value""",
]
VECTOR_LATENTS = [
    'sample("{N}", dist.GaussianRandomWalk({p}, {size})) / {size} ** 0.5',
    'sample("{N}", dist.ZeroSumNormal({p}, ({size} + 1,)))[1:]',
    'sample("{N}", dist.ImproperUniform(dist.constraints.ordered_vector, (), ({size},))) / {size}',
]

SCALARS = ["{x}.mean()", "{x}[{j}]", "{x}.max()", "jnp.sin({u}.sum())", "{p} - 1", "{s} * {s2}"]
SCALES = [
    *["{p}"] * 6,
    "0.7",
    "1 + {d} ** 2",
    "{p} * (1 + {d} ** 2)",
    "jnp.exp(0.3 * {u})[{g}]",
    "jnp.exp(jnp.tanh({x}))",
    "0.2 + jax.nn.softplus({x})",
]

# Rows that are linear in the parameters, as a regression's are.
LINEAR = [
    *["{u}[{g}]"] * 8,
    *["{s} * {d}"] * 4,
    *["{X} @ {v}"] * 3,
    "{s} + {s2} * {d}",
    "{u}[{g}] * {d}",
    "({s} * {u} + {s2})[{g}]",
    "{u}[{g} - {k}]",
    "{s} * ({d} - {s2})",
    "{z}",
    "jnp.full({n}, {s})",
    "jnp.resize({u}, {n})",
    "jnp.cumsum({u})[{g}] / {k}",
    "({U}[{g}] * {X}).sum(-1)",
    "{U}[{g}, {g2} % {w}]",
    "{u}.at[{g} + 1].get(mode='fill', fill_value={c})",
    "jnp.take({u}, 2 * {g} - 1, mode='clip')",
]

# Elementwise, of a and b.
UNARY = [
    *["jnp.tanh({a})", "jnp.sin({a})", "jax.nn.softplus({a})", "jax.nn.sigmoid({a})"] * 2,
    "-{a}",
    "{c} * {a} + {c2}",
    "jnp.abs({a} - 0.125)",
    "{a} ** 2",
    "jnp.tanh({a}) ** 3",
    "jnp.exp(-{a} * {a})",
    "jnp.expm1(jnp.cos({a}))",
    "jnp.log(3 * jnp.sqrt(1 + {a} ** 2))",
    "jnp.log(2 * jnp.exp(jnp.tanh({a})))",
    "jnp.log1p({a} * {a})",
    "lax.rsqrt(1 + {a} ** 2)",
    "(1.5 + jnp.sin({a})) ** -1.0",
    "jnp.arctan({a})",
    "jnp.arcsinh({a})",
    "jnp.tan(jnp.tanh({a}))",
    "jnp.cosh(jnp.sin({a}))",
    "jax.nn.relu({a} + 0.125)",
    "jax.nn.log_sigmoid({a})",
    "jax.nn.gelu({a})",
    "jax.nn.elu({a})",
    "jnp.clip({a}, -0.515, 0.525)",
    "{a} * jnp.floor(2.7 * jnp.tanh({a}) + 0.123)",
    "jnp.sign({a} - 0.125) * jnp.cos({a})",
    "jnp.mod({a} + 0.0123, 0.7)",
    "lax.stop_gradient({a}) * jnp.cos({a})",
    "special.erf({a})",
    "1 - special.ndtr({a})",
    "jnp.log(special.ndtr(3 * jnp.tanh({a})))",
    "jnp.log1p(-jax.nn.sigmoid(3 * jnp.tanh({a})))",
    "jnp.log(0.5 + jnp.arctan({a}) / jnp.pi)",
    "special.log_ndtr(3 * jnp.tanh({a}))",
    "special.gammaln(1.5 + jnp.sin({a}))",
    "special.digamma(1 + {a} * {a})",
    "special.polygamma(1, 1 + {a} * {a})",
    "special.i0e({a} + 0.125)",
    "special.i1e({a} + 0.125)",
    "special.erfinv(0.9 * jnp.tanh({a}))",
    "special.ndtri(0.5 + 0.4 * jnp.tanh({a}))",
    "special.betainc(2.5, 1.5, 0.5 + 0.4 * jnp.tanh({a}))",
    "jnp.abs(1 / (2 - jnp.exp(1j * {a})))",
]
BINARY = [
    *["{a} + {b}"] * 6,
    *["{a} - {b}", "{a} * {b}"] * 3,
    "{a} * {b} + {c} * {a}",
    "({a} - {b}) ** 2",
    "{a} / (1 + {b} ** 2)",
    "jnp.maximum({a}, {b} + 0.0123)",
    "jnp.minimum({a}, {b} - 0.0123)",
    "jnp.logaddexp({a}, {b})",
    "(1 + {a} * {a}) ** jnp.sin({b})",
    "jnp.hypot({a}, 2 + jnp.sin({b}))",
    "jnp.arctan2({a}, 2 + jnp.sin({b}))",
    "special.xlogy({a}, 1.5 + {b} * {b})",
    "special.xlog1py({a}, 0.5 + {b} * {b})",
    "special.betaln(2 + jnp.sin({a}), 2 + jnp.cos({b}))",
    "special.gammainc(2 + jnp.sin(lax.stop_gradient({a})), 0.5 + {b} * {b})",
    "jnp.log(special.ndtr(jnp.tanh({a}) + 2.5) - special.ndtr(jnp.tanh({b})))",
    "jnp.where({a} > {b} + 0.1234, {a}, 2 * {b})",
    "jnp.where(({a} > 0.125) & ~({b} > 0.375) | ({a} < -0.875), {b}, {c})",
]

# Rows from other rows.
MOVES = [
    "{x}[::-1]",
    "jnp.roll({x}, {j})",
    "jnp.append({x}[1:], {s})",
    "jnp.concatenate([{x}[{j} :], {x2}[: {j}]])",
    "jnp.pad({x}[{j} :], ({j}, 0))",
    "jnp.diff({x}, prepend={s})",
    "jnp.repeat({x}[::2], 2)[: {n}]",
    "jnp.stack([{x}, {x2}], 1).ravel()[{j} : {j} + {n}]",
    "{x}[np.argsort({d}, kind='stable')]",
    "{x}[{g} % {n}]",
    "{x} - {x}.mean()",
    "{x} * jnp.tanh({x2} @ {x3} / {n})",
    "jnp.cumsum({x}) / {n} ** 0.75",
    "lax.cumsum({x}, reverse=True) / {n} + {x2}",
    "jax.nn.log_softmax({x}) + np.log({n})",
    "jnp.convolve(jnp.pad({x}, ({w} - 1, 0)), {v}, 'valid') / {w}",
    "numpyro.deterministic('{N}', {x} + {x2})",
    "jax.vmap({F})({x}, {x2})",
    "jax.jit({F})({x}, {s})",
    "jax.checkpoint(lambda a: a * jnp.sin(a))({x})",
]
SCATTERS = [
    *["(jax.ops.segment_sum({x}, {g}, {k}) / (1 + np.bincount({g}, minlength={k})))[{g}]"] * 2,
    "jnp.tanh({u}.at[{g}].add({x} * {k} / {n}))[{g2} % {k}]",
    "{u}.at[{g}].max({x} + 0.0123)[{g}]",
    "{u}.at[{g}].min({x} - 0.0123)[{g2} % {k}]",
    "{x}.at[np.flatnonzero({m})].set({x2}[{m}])",
    "{x}.at[np.flatnonzero({m})].add({s})",
    "{x}.at[{j} :: 3].multiply({s})",
    "{x}.at[{j}].set({s})",
    "jnp.tanh({x}.at[2 * {g}].add({x2} * {k} / {n}, mode='drop'))",
]
# By positions that depend on the parameters.
SEARCHES = [
    "{u}[({g} + ({x} > 0.125)) % {k}]",
    "{x} + {x2}[jnp.argmax({x3} + np.linspace(0, 0.1, {n}))]",
    "jnp.tanh({u}.at[({g} + ({s} > 0.125)) % {k}].add({x} * {k} / {n}))[{g}]",
    "jnp.sort({x} + np.linspace(0, 0.1, {n}))",
    "jnp.sort({u})[{g}]",
    "lax.cummax({u})[{g}]",
    "lax.dynamic_slice(jnp.append({x}, {s}), (({s2} > 0.125).astype(int),), ({n},))",
    "jnp.interp({x}, np.linspace(-2.01, 2.02, {w} + 1), jnp.append({v}, 0.3))",
]
# The branch that is not taken is often NaN.
BRANCHES = [
    "jnp.where({m}, {x}, {x2})",
    "jnp.where({d} > 0.125, {x}, {s})",
    "jnp.where({m}, {x} * np.where({m}, {d}, np.nan), {x2})",
    "jnp.where({m}, {c}, {F}({x}, np.where({m}, np.nan, {d})))",
    "jnp.where({d} > 0.125, {x} * jnp.log({d} - 0.0125), {x2})",
    "jnp.where({m}, jnp.sqrt(jnp.where({m}, 1, -1) * (1 + {x} ** 2)), {s})",
    "jnp.where({x} > 0.125, jnp.sqrt(jnp.where({x} > 0.125, {x}, 1.0)), {x2})",
    "jnp.where({x} > 0.125, {x2} + lax.stop_gradient(jnp.log({x})), {c})",
    "jnp.nan_to_num({x} + np.where({m}, {d}, np.nan))",
    "jnp.select([{x} > 0.625, {m}], [{x2}, {x}], {s})",
    "lax.cond({s} > 0.125, lambda: {x} * jnp.log({s}), lambda: {x2} * jnp.sqrt(0.2 - {s}))",
    "lax.cond({s} > 0.125, {F}, {F2}, {x}, {x2})",
    "lax.switch(({s} > -0.375).astype(int) + ({s} > 0.375), [jnp.sin, jnp.cos, jnp.tanh], {x})",
    "jax.vmap(lambda a, b: lax.cond(a > 0.125, {F}, {F2}, a, b))({x}, {x2})",
]
LOOPS = [
    "lax.scan(lambda h, a: (0.5 * h + a,) * 2, {s}, {x}, reverse={B})[1]",
    "lax.scan(lambda h, a: (0.5 * h + a[0] * a[1],) * 2, 0.0, ({x}, {x2}))[1]",
    "lax.scan(lambda h, a: (0.8 * jnp.tanh({s}) * h + a, h), {s2}, {x}, reverse={B})[1]",
    """def step(h, a):
        h = 0.4 * h + jnp.tanh({F}(0.1 * jnp.sin(h) + a[0], a[1]))
        return h, h
    lax.scan(step, {s}, ({x}, {x2}), reverse={B})[1]""",
    """def step(carry, a):
        level, trend = carry
        error = a - level - 0.5 * trend
        return (level + 0.6 * error, 0.5 * trend + 0.1 * jnp.tanh({s}) * error), error
    last, errors = lax.scan(step, ({s2}, 0.0), {x})
    errors + last[0]""",
    """def step(h, a):
        return jnp.where(a[0], 0.7 * jnp.sin(h) + a[1], h), h
    lax.scan(step, {s}, ({m}, jnp.where({m}, {x}, np.nan)), reverse={B})[1]""",
    """def step(h, a):
        return lax.cond(a > 0.125, lambda: 0.5 * h + jnp.log(a), lambda: 0.7 * jnp.cos(h)), h
    lax.scan(step, {s}, {x})[1]""",
    """def step(scale, a):
        scale = jnp.sqrt({p} + 0.2 * a**2 + 0.7 * jax.nn.sigmoid({s}) * scale**2)
        return scale, scale
    lax.scan(step, {p2}, {x}, reverse={B})[1]""",
    """def step(past, a):
        new = jnp.tanh(past @ {v} / (3 * {w}) + a)
        return jnp.append(past[1:], new), new
    lax.scan(step, {v2}, {x})[1]""",
    """def step(h, a):
        h = jnp.tanh({A} @ h / (4 * {w}) + a)
        return h, h @ {v} / {w}
    lax.scan(step, jnp.zeros({w}), {M}, reverse={B})[1]""",
    """def step(h, a):
        return h.at[a[0]].add(0.5 * jnp.tanh(a[1] - h[a[0]])), h[a[0]]
    last, seen = lax.scan(step, {u}, ({g}, {x}), reverse={B})
    seen + last[{g}]""",
    """def step(t, h):
        return h.at[t].set(0.5 * jnp.sin(h[t - 1]) + 0.3 * h[jnp.maximum(t - {w}, 0)] + {x}[t])
    lax.fori_loop(1, {n}, step, {x2})""",
    "lax.fori_loop(0, {w}, lambda t, h: 0.6 * jnp.sin(h) + {v}[t] * {x}, {x2})",
    """def step(h, a):
        h = lax.fori_loop(0, {w}, lambda t, h: 0.6 * jnp.cos(h) + {v}[t] * a, h)
        return h, h
    lax.scan(step, {s}, {x})[1]""",
    """def step(state):
        return state[0] + 1, 0.5 * jnp.cos(state[1]) + {x}
    lax.while_loop(lambda state: state[0] < 3 + 2 * jnp.sin({s}), step, (0, {x2}))[1]""",
    """moves = jax.nn.log_softmax({A} * {s})
    def step(alpha, a):
        alpha = special.logsumexp(alpha[:, None] + moves, 0) + a
        return jax.nn.log_softmax(alpha), special.logsumexp(alpha)
    lax.scan(step, {v}, {M}, reverse={B})[1]""",
]
# Arrays of n by w, and rows from them.
MATRICES = [
    "{x}[:, None] * {v}",
    "{x}[:, None] + {v} * {X}",
    "-0.5 * ({d}[:, None] - {v}) ** 2",
    "{U}[{g}]",
    "{U}[{g}] + {x}[:, None]",
    "{X} @ {A}",
    "{F}({v}[:, None], {x}).T",
    "jnp.resize({x}, ({w}, {n})).T * {X}",
]
REDUCTIONS = [
    "{M}.mean(1)",
    "({M} + np.linspace(0, 0.1, {w})).max(1)",
    "{M}.var(-1)",
    "jnp.cos({M}).prod(1)",
    "special.logsumexp({M}, 1)",
    "jax.nn.softmax({M}) @ {v}",
    "({M} - {M}.mean(0))[:, -1]",
    "jnp.tanh({M}) @ {v} / {w}",
    "jnp.einsum('ij,jk,ik->i', {M}, {A}, {M2}) / {w}",
    "jnp.cumsum({M}, 1)[np.arange({n}), {g} % {w}] / {w}",
    "jnp.sort({M} + np.linspace(0, 0.1, {w}), 1)[:, {w} // 2]",
    "{X} @ ({M}.T @ {x}) / {n}",
    "linalg.solve_triangular(jnp.linalg.cholesky({A}), {M}.T, lower=True).mean(0)",
]
COVARIANCES = [
    "jnp.exp(-(np.subtract.outer(*[np.arange({w})] * 2) ** 2) * {p}) + np.eye({w})",
    "jnp.outer({v}, {v}) / {w} + {p} * np.eye({w})",
    "jnp.diag(1 + {v} ** 2) + 0.3",
    "np.cov(np.cos(np.arange({w} * 9).reshape(-1, 9) ** 2)) / {w} * {p} + np.eye({w})",
]
# Vectors of w.
DENSE = [
    "jnp.linalg.solve(jnp.roll({A}, 1, 0), {v})",
    "jnp.linalg.inv({A}[::-1])[0]",
    "jnp.linalg.slogdet({A} + jnp.triu({A}))[1] / {w} * {v}",
    "jnp.linalg.cholesky({A}) @ {v}",
    "linalg.cho_solve(linalg.cho_factor({A}), {v})",
    "linalg.solve_triangular({A} + {w} * np.eye({w}), {v}, lower={B}, trans=int({B2}))",
    "linalg.solve_triangular(jnp.linalg.cholesky({A}), {A2}, lower=True) @ {v}",
    "jnp.linalg.eigvalsh({A} + np.diag(np.arange({w}))) / {w}",
    "jnp.linalg.qr({A})[0] ** 2 @ {v}",
    "({A} @ {A2}).diagonal() / {w}",
    "jnp.fft.irfft(jnp.fft.rfft({v}) * jnp.fft.rfft({v2}), 2 * {w})[: {w}] / {w}",
]

# A distribution, and its data. `counts` are below 9.
REALS, COUNTS = "{column} + {c}", "rng.integers(9, size={n})"
BITS, SIZES = "rng.integers(2, size={n})", "0.1 + np.abs({column})"
GAUSSIAN = [("dist.Normal({x}, {q})", REALS)] * 5 + [("dist.LogNormal({x}, {q})", SIZES)]
LIKELIHOODS = [
    *GAUSSIAN * 2,
    *[("dist.Bernoulli(logits={x} + 0.0123)", BITS)] * 3,
    *[("dist.Poisson(jnp.exp({x} / 3))", COUNTS)] * 2,
    ("dist.StudentT(2 + {p}, {x}, {q})", REALS),
    ("dist.Cauchy({x}, {q})", REALS),
    ("dist.Laplace({x} + 0.0123, {q})", REALS),
    ("dist.Logistic({x}, {q})", REALS),
    ("dist.TruncatedNormal(jnp.tanh({x}), 1 + {q}, low=-0.5)", SIZES),
    ("dist.VonMises({x}, {q})", "np.sin({column})"),
    ("dist.Gamma({p}, jnp.exp({x} / 3))", SIZES),
    ("dist.Weibull(jnp.exp(jnp.tanh({x})), {p})", SIZES),
    ("dist.Exponential({q} * jnp.exp({x} / 3))", SIZES),
    ("dist.Beta({q}, jnp.exp(jnp.tanh({x})))", "0.5 + 0.4 * np.sin({column})"),
    ("dist.Bernoulli(special.ndtr(2 * jnp.tanh({x})))", BITS),
    ("dist.Binomial(9, logits={x} + 0.0123)", COUNTS),
    ("dist.Binomial(9, jax.nn.sigmoid(3 * jnp.tanh({x})))", COUNTS),
    ("dist.NegativeBinomial2(jnp.exp({x} / 3), {p})", COUNTS),
    ("dist.BetaBinomial({q}, jnp.exp(jnp.tanh({x})), 9)", COUNTS),
    ("dist.ZeroInflatedPoisson(jax.nn.sigmoid({s}), jnp.exp({x} / 3))", COUNTS),
    ("dist.Categorical(logits={M})", "rng.integers({w}, size={n})"),
    ("dist.OrderedLogistic(jnp.tanh({x}), {p} * np.linspace(-1, 1, 8))", COUNTS),
    ("dist.MixtureSameFamily(dist.Categorical(logits={v}), dist.Normal({M}, {p}))", REALS),
]
# Of a distribution and its data y.
OBSERVATIONS = [
    *['sample("{N}", {likelihood}, obs={y})'] * 5,
    *['with numpyro.plate("{N2}", {n}):\n        sample("{N}", {likelihood}, obs={y})'] * 3,
    'sample("{N}", {likelihood}.to_event(), obs={y})',
    'sample("{N}", {likelihood}.mask({m}), obs={y})',
    'numpyro.factor("{N}", {likelihood}.log_prob({y})[{j} :])',
    'numpyro.factor("{N}", {likelihood}.log_prob({y}) * {d} * {s})',
    """with handlers.mask(mask={m}):
        sample("{N}", {likelihood}, obs=np.where({m}, {y}, {missing}))""",
    """with handlers.mask(mask={x} > 0.125):
        sample("{N}", {likelihood}, obs={y})""",
    """with handlers.scale(scale=0.5 + np.abs({d})):
        sample("{N}", {likelihood}, obs={y})""",
    """with handlers.scale(scale=2.5), handlers.mask(mask={m}), numpyro.plate("{N2}", {n}):
        sample("{N}", {likelihood}, obs={y})""",
    """with handlers.condition(data=dict({N}={y})):
        sample("{N}", {likelihood})""",
]
# Other ways to add to the density.
PLAIN_TERMS = [
    'numpyro.factor("{N}", {x} * {d})',
    'numpyro.factor("{N}", -(({x} - {d}) ** 2))',
    'numpyro.factor("{N}", {x} @ {d})',
    'numpyro.factor("{N}", {x})',
    'numpyro.factor("{N}", {x}[{j} :] ** 2)',
]
# The rows are read again after a pass over all of them, so a loop in blocks must store them whole.
TWO_PASS_TERMS = [
    'numpyro.factor("{N}", jax.nn.softmax({x} * {d}) @ {x})',
    'numpyro.factor("{N}", jnp.cumsum({x} * {d}) * {x} / {n} ** 0.5)',
    'numpyro.factor("{N}", jnp.sin({x} + {d} * jnp.tanh({x} - {d}).mean()))',
    'numpyro.factor("{N}", {x} * jnp.cos({x} + {d})[::-1])',
]
TERMS = [
    'numpyro.factor("{N}", -0.5 * jnp.sum(({x} - {d}) ** 2) * {p})',
    'numpyro.factor("{N}", special.logsumexp({x}) * {x2}[{j} :].mean())',
    'sample("{N}", dist.Normal({M}, {p}), obs={X})',
    'sample("{N}", dist.Normal({x}, {p}), obs={d}, obs_mask={m})',
    'sample("{N}", dist.MultivariateNormal({M}, {A}), obs={X})',
    'sample("{N}", dist.MultivariateNormal({v}, {A}), obs={X}[0])',
    'sample("{N}", dist.MultivariateStudentT(4, {v}, jnp.linalg.cholesky({A})), obs={X})',
    """root = sample("{N}", dist.LKJCholesky(3, 2.0))
    sample("{N2}", dist.MultivariateNormal({x}[:, None], scale_tril=root), obs=np.ones(3))""",
    """shares = sample("{N}", dist.Dirichlet(np.full({w} + 1, 2.0)))
    sample("{N2}", dist.Categorical(shares), obs={g} % {w})""",
    """moves = jax.nn.log_softmax({A} * {s})
    def step(alpha, a):
        return special.logsumexp(alpha[:, None] + moves, 0) + a, None
    numpyro.factor("{N}", special.logsumexp(lax.scan(step, {v}, {M}, reverse={B})[0]))""",
    """for i in range(min({n}, {w} + 4)):
        sample(f"{N}_{{i}}", dist.Normal({x}[i::12], {p}), obs={d}[i::12])""",
    """for i in range({w} % 12 + 3):
        numpyro.factor(f"{N}_{{i}}", jnp.sin({s} * (i + 1) + {v}[i % {w}] * {d}[: i + 1]))""",
    """def step(h, a):
        h = sample("{N}", dist.Normal(0.7 * h + a[0], {p}))
        sample("{N2}", dist.Normal(h, {p2}), obs=a[1])
        return h, None
    control_flow.scan(step, {s}, ({x}, {d}))""",
    """def branch(mean):
        return lambda _: sample("{N}", dist.Normal(mean, {p}))
    numpyro.factor("{N2}", control_flow.cond({s} > 0.125, branch({x}), branch({x2}), None))""",
]
