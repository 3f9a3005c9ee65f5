"""An index in the data that is out of range, or pandas' -1, is refused wherever it stands."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import lax
from jax._src.numpy import indexing
from jax.ops import segment_sum
from numpyro import deterministic, factor, handlers, sample
from tests.reference import agreeing, as_model, free

import pullback as pb
from pullback.bayes.model.tracing.checks import check_new_data
from pullback.bayes.model.tracing.precision import Precision

FROM_ONE = np.array([1, 2, 3] * 4)

# Of a vector of three elements and one index.
USES = {
    "read": lambda x, i, **mode: x.at[i].get(**mode),
    "add": lambda x, i, **mode: x.at[i].add(x[0], **mode),
    "set": lambda x, i, **mode: x.at[i].set(x[0] ** 2, **mode),
    "max": lambda x, i, **mode: x.at[i].max(x[0] + 0.1, **mode),
    "segment_sum": lambda x, i, **mode: segment_sum(x[:1], i[None], 3, **mode),
    "take integers": lambda x, i, **mode: x * jnp.take(np.arange(3), i, **mode),
}
SLICES = {
    "subscript": lambda x, i: x[i],
    "dynamic_update": lambda x, i: lax.dynamic_update_index_in_dim(x, 1.0, i, 0),
}


def each(use, x, indices):
    return jax.vmap(use, (None, 0))(x, indices)


def scanned(use, x, indices):
    return lax.scan(lambda x, i: (jnp.sin(x), use(x, i)), x, indices)[1]


def with_a_rule(use, x, indices):
    function = jax.custom_jvp(lambda x: each(use, x, indices))
    function.defjvp(lambda xs, ts: jax.jvp(lambda x: each(use, 1.0 * x, indices), xs, ts))
    return function(x)


def beside_a_key(use, x, indices):
    """Only JAX can run this loop."""

    def step(key, i):
        return jax.random.split(key)[0], use(x + jax.random.normal(key, (3,)), i)

    return lax.scan(step, jax.random.key(0), indices)[1]


PLACES = {
    "plain": lambda use, x, indices: use(x, jnp.asarray(indices)[2]),
    "vmap": each,
    "vmap of jit": lambda use, x, indices: each(jax.jit(use), x, indices),
    "grad": lambda use, x, i: jax.grad(lambda x: jnp.sin(each(use, x, i)).sum())(x),
    "scan": scanned,
    "scan in scan": lambda use, x, i: scanned(lambda *a: scanned(use, *a), x, np.tile(i, (9, 1))),
    "counter": lambda use, x, i: lax.fori_loop(0, i.max() + 1, lambda t, s: s + use(x, t), x),
    "cond": lambda use, x, i: lax.cond(x[0] > 0, *[lambda: each(use, x, i)] * 2),
    "checkpoint": lambda use, x, i: jax.checkpoint(lambda x: each(use, x, i))(x),
    "custom_jvp": with_a_rule,
    "left to JAX": beside_a_key,
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("place", PLACES)
def test_an_index_out_of_range_is_refused_wherever_it_stands(place):
    for use in (USES | SLICES).values():
        with pytest.raises(pb.InputError, match=r"'f0': index 3 .* size 3 at test_index_checks"):
            pb.lower(as_model(lambda x, use=use: PLACES[place](use, x, FROM_ONE), (3,)))


@pytest.mark.one_in(5)
@pytest.mark.parametrize("place", [name for name in PLACES if name != "left to JAX"])
def test_a_chosen_mode_is_obeyed_wherever_it_stands(place):
    def function(x):
        clipped = [use for name, use in USES.items() if name != "max"]  # whose slope is NaN in JAX
        uses = [lambda x, i, use=use: use(x, i, mode="clip") for use in clipped]
        uses += [lambda x, i, n=name: USES[n](x, i, mode="drop") for name in ("add", "segment_sum")]
        return [PLACES[place](use, x, FROM_ONE) for use in uses]

    agreeing(as_model(function, (3,)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: segment_sum(x, np.array([0, -1, 1]), 2), "index -1 .* size 2"),
        (lambda x: x.at[np.array([0, -4])].add(1.0), "index -4 .* size 3"),
        (lambda x: lax.dynamic_slice(x, (2,), (2,)), "a window of 2 from index 2 .* size 3"),
        (lambda x: scanned(jnp.take, x, FROM_ONE), "index 3 .* size 3"),
    ],
)
def test_the_message_has_the_index_as_it_was_written(function, message):
    with pytest.raises(pb.InputError, match=message):
        pb.lower(as_model(function, (3,)))


def test_a_model_that_is_traced_in_float32_keeps_its_modes():
    def function(x, **mode):
        noise = jax.random.normal(jax.random.key(0), (12,))
        return x.at[FROM_ONE].add(noise, **mode)

    pb.lower(as_model(lambda x: function(x, mode="drop"), (3,)))
    with pytest.raises(pb.InputError, match="index 3"):
        pb.lower(as_model(function, (3,)))


def test_what_is_no_mistake_is_kept():
    def function(x):
        unless_past = lambda x, i: lax.cond(i < 3, lambda: x[i], lambda: x[0])  # noqa: E731
        return [
            scanned(unless_past, x, FROM_ONE),
            jnp.zeros(3).at[(3 * x).astype(int)].add(x),
            jnp.repeat(x, np.array([2, 3, 0]), total_repeat_length=4),
            jnp.bincount(FROM_ONE, jnp.tile(x, 4), length=3),
        ]

    agreeing(as_model(function, (3,)))


def test_the_hooks_are_gone_afterwards():
    pb.lower(as_model(lambda x: x[FROM_ONE - 1], (3,)))
    assert "bind" not in vars(lax.gather_p)
    assert indexing._parse_indices.__module__ == indexing.__name__


CODES = pd.Categorical(["a", "b", None, "c"] * 3).codes
Y = np.linspace(-1, 1, 12)


def grouped(read, codes, mask=True):
    mean = read(free("effects", 3), codes)
    with handlers.mask(mask=mask):
        sample("y", dist.Normal(mean), obs=Y[: len(codes)])


@pytest.mark.parametrize(
    "read",
    [
        lambda x, i: x[i],
        lambda x, i: jnp.take(x, i),
        lambda x, i: each(SLICES["subscript"], x, i),
        lambda x, i: scanned(SLICES["subscript"], x, i),
        lambda x, i: lax.scan(lambda last, code: (code, x[last]), i[0], i)[1],
        lambda x, i: lax.scan(lambda c, g: ((g, c[1] * x[c[0]]), c[1]), (0, 1.0), i.astype(int))[1],
        lambda x, i: jnp.zeros(3).at[i].add(Y) @ x,
        lambda x, i: lax.fori_loop(0, 12, lambda k, m: m.at[k].set(x[jnp.asarray(i)[k]]), Y),
        lambda x, i: jnp.stack([x[jnp.asarray(i)[k]] for k in range(12)]),
        lambda x, i: jnp.stack([x[code] for code in i]),
        lambda x, i: sum(jnp.zeros(3).at[code].add(1.0) for code in i) @ x,
    ],
)
def test_pandas_code_for_a_missing_category_is_refused(read):
    with pytest.raises(pb.InputError, match=r"'y': the indices at test_index.* hold -1.*pandas"):
        pb.lower(grouped, read, CODES)


def test_a_missing_category_is_refused_where_the_last_level_has_no_rows():
    def model(codes):
        factor("y", free("x", 3)[codes] * Y)

    codes = pd.Categorical(["a", "b", None] * 4, categories=["a", "b", "c"]).codes
    for given in (codes, pd.Series(codes)):
        with pytest.raises(pb.InputError, match="hold -1"):
            pb.lower(model, given)
    with pytest.raises(pb.InputError, match="hold -1"):
        pb.lower(lambda table: model(table.g.to_numpy()), pd.DataFrame({"g": codes}))


def test_other_uses_of_minus_one_are_kept():
    def model():
        x = free("x", 12)
        grouped(lambda effects, i: effects[i], CODES, mask=CODES >= 0)
        factor("chosen", jnp.where(jnp.asarray(CODES) == -1, 0.0, x[:3][CODES]) * Y)
        factor("multiplied", x[:3][CODES] * (CODES >= 0))
        factor("own element", x[:4][CODES] * Y)
        factor("wrapped", jnp.take(x[:3], CODES, mode="wrap") * Y + x[:3][CODES % 3])
        factor("lag", x * x[np.arange(12) - 1] + x[np.array([0, -1])].prod())
        factor("literal", x[-1] * x[11])
        factor("steps", sum(x[t] * x[t - 1] for t in np.arange(12)))
        factor("counted", lax.fori_loop(0, 12, lambda t, total: total + x[t] * x[t - 1], 0.0))
        earlier = lambda last, code: (code, jnp.where(last < 0, 0.0, x[:3][last]))  # noqa: E731
        factor("carried", lax.scan(earlier, -1, FROM_ONE - 1)[1])
        factor("one by one", sum(x[:3][code] * (code >= 0) for code in CODES))

    agreeing(model)


KNOWN = FROM_ONE < 3


def test_a_read_out_of_range_whose_result_is_discarded_is_kept():
    def model():
        x = free("x", 3)
        unless_past = lambda x, i: lax.cond(i < 3, lambda: x[i], lambda: 0.0)  # noqa: E731
        factor("chosen", jnp.where(KNOWN, x[FROM_ONE], 0.0) * Y)
        factor("multiplied", x[FROM_ONE] * KNOWN)
        factor("branch", each(unless_past, x, FROM_ONE) * Y)
        factor("loop", scanned(lambda x, i: jnp.where(i < 3, x[i], 0.0), x, FROM_ONE))
        factor("nested", jnp.where(KNOWN, x[jnp.array([2, 0, 1])[FROM_ONE]], 0.0))
        with handlers.mask(mask=KNOWN):
            sample("y", dist.Normal(x[FROM_ONE], jnp.exp(x)[FROM_ONE]), obs=Y)

    agreeing(model)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: factor("y", jnp.where(FROM_ONE > 1, x[FROM_ONE], 0.0)),
        lambda x: factor("y", x[0] * (jnp.array([50, 60, 30])[FROM_ONE] > 40)),
        lambda x: factor("y", x[0] * jnp.zeros(3, bool)[FROM_ONE]),
        lambda x: factor("y", x[:1][FROM_ONE * 3]),
        lambda x: deterministic("y", x[FROM_ONE]),
    ],
)
def test_a_read_out_of_range_that_reaches_a_site_is_refused(use):
    def model():
        factor("harmless", jnp.where(KNOWN, (x := free("x", 3))[FROM_ONE + ~KNOWN], 0.0))
        use(x)

    with pytest.raises(pb.InputError, match="'y': index 3 is out of range"):
        pb.lower(model).constrain(np.zeros((1, 3)))


def test_new_data_are_checked_where_xla_draws():
    def traced(codes, read=lambda x, i: x[i]):
        def draws(given):
            key = jax.random.key(given["seed"].astype(int))
            return {("value", "y"): dist.Gumbel(read(given["x"], codes)).sample(key)}

        return Precision(x64=True).trace(draws, {"seed": (), "x": (3,)})

    fitted = traced(np.arange(3))
    with pytest.raises(pb.InputError, match="index 7 is out of range"):
        check_new_data(traced(np.array([0, 7])), fitted)
    with pytest.raises(pb.InputError, match="hold -1"):
        check_new_data(traced(np.array([0, -1])), fitted)
    check_new_data(traced(np.array([0, -1]), lambda x, i: jnp.where(i < 0, 0, x[i])), fitted)
    check_new_data(traced(np.array([0, -1])), traced(np.array([0, 1, -1])))

    def lagged(x, steps):
        return jnp.stack([(x[0] * steps)[t - 1] for t in steps])

    check_new_data(traced(np.arange(6), lagged), traced(np.arange(4), lagged))


@pytest.mark.slow
def test_a_read_is_followed_into_a_draw_that_only_jax_holds():
    def traced(kept):
        def draws(given):
            rate = jnp.exp(jnp.where(kept, given["x"][FROM_ONE], 0.0))
            return {("value", "y"): dist.Poisson(rate).sample(jax.random.key(0))}

        return Precision(x64=True).trace(draws, {"x": (3,)})

    check_new_data(traced(KNOWN), traced(KNOWN))
    with pytest.raises(pb.InputError, match="index 3 is out of range"):
        check_new_data(traced(~KNOWN), traced(KNOWN))
