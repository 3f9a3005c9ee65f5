"""Each rewrite fires, and value and gradient survive it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

import pullback as pb
from pullback.ir.build import Builder
from pullback.ir.evaluate import evaluate
from pullback.ir.graph import Origin, Source
from pullback.ir.operations import identities
from pullback.ir.passes import Passes
from pullback.ir.transforms.reverse import vjp

from ...reference import agreeing, as_model, assert_close, cells, free, kernels, loops, points

RNG = np.random.default_rng(0)
C = RNG.uniform(1, 2, 6)
INF = np.inf


def _unequal(f, v, bound):
    return f("not", f("eq", v, bound))


def _log_sum(f, v, w, s):
    return f("add", f("log", f("add", f("exp", f("sub", v, s)), f("exp", f("sub", w, s)))), s)


def _normal_interval(f, v, s):
    return f("sub", *(f("exp", f("sub", f("log_ndtr", z), s)) for z in (v, f("neg", v))))


class _InLogProb(Source):
    def in_log_prob(self):
        return True


def _clipped_by_numpyro(f, v, w, s):
    with f.at(Origin(source=_InLogProb())):
        return f("log", f("min", f("max", f("cauchy_cdf", v), 1e-306), 1 - 2e-16))


def _negative_binomial_cdf(f, v, w, s):
    x = f("div", f("square", v), f("add", f("square", v), f("square", w)))
    return f("betainc", C, 2.0, x, f("sub", 1.0, x))


# Expressions in two vectors and a scalar, under the name of the rule that each should meet.
SHAPES = {
    "negation_is_a_factor": lambda f, v, w, s: f("neg", v),
    "add_zero_or_negated": lambda f, v, w, s: f("add", f("add", v, 0.0), f("neg", w)),
    "subtract_zero_or_negated": lambda f, v, w, s: f("sub", v, f("sub", 0.0, w)),
    "softplus": lambda f, v, w, s: f(
        "add", f("max", v, 0.0), f("log1p", f("exp", f("neg", f("abs", v))))
    ),
    "log_gammas_meet": lambda f, v, w, s: f(
        "add", f("sub", s, f("lgamma", f("exp", v))), f("lgamma", f("add", f("exp", v), C))
    ),
    "log_gammas_part": lambda f, v, w, s: f(
        "sub", f("betaln", f("add", a := f("exp", v), C), b := f("exp", w)), f("betaln", b, a)
    ),
    "log_near_one": lambda f, v, w, s: f("log", f("add", f("exp", v), 1.0)),
    "multiple_of_log_near_one": lambda f, v, w, s: f("xlogy", w, f("add", f("exp", v), 1.0)),
    "upper_tail": lambda f, v, w, s: f("sub", 1.0, f("ndtr", v)),
    "log_of_upper_tail": lambda f, v, w, s: f("log1p", f("neg", f("gammainc", C, f("exp", v)))),
    "interval_from_its_tail": lambda f, v, w, s: f("sub", f("ndtr", v), f("ndtr", s)),
    "log_of_clipped_cdf": _clipped_by_numpyro,
    "both_ends_of_beta": _negative_binomial_cdf,
    "log_of_a_tail": lambda f, v, w, s: f("log", f("laplace_cdf", v)),
    "log_of_normal_interval": lambda f, v, w, s: f(
        "add", f("log", f("abs", _normal_interval(f, v, s))), s
    ),
    "normal_interval_is_reversed": lambda f, v, w, s: f(
        "lt", f("sign", _normal_interval(f, v, s)), 0.0
    ),
    "spelled_out_cdf": lambda f, v, w, s: f("add", f("div", f("atan", v), np.pi), 0.5),
    "spelled_out_laplace_cdf": lambda f, v, w, s: f(
        "sub", 0.5, f("mul", f("mul", f("sign", v), 0.5), f("expm1", f("neg", f("abs", v))))
    ),
    "erfc_by_cases": lambda f, v, w, s: f(
        "select", f("lt", 0.0, v), f("sub", 2.0, tail := f("erfc", f("abs", v))), tail
    ),
    "half_of_erfc": lambda f, v, w, s: f("mul", f("erfc", v), 0.5),
    "log_sum_of_two": _log_sum,
    "trivial_product": lambda f, v, w, s: f("add", f("mul", f("mul", v, 1.0), v), f("mul", w, 0.0)),
    "merge_constants": lambda f, v, w, s: f("mul", f("mul", v, C), 3.0),
    "factors_move_out": lambda f, v, w, s: f("mul", f("mul", f("mul", v, s), C), w),
    "divide_once": lambda f, v, w, s: f("div", f("div", v, s), C),
    "factors_leave_a_quotient": lambda f, v, w, s: f("div", f("mul", v, 2.0), f("mul", w, 3.0)),
    "square_of_a_product": lambda f, v, w, s: f("square", f("mul", f("mul", v, s), C)),
    "log_of_known_forms": lambda f, v, w, s: f("log", f("mul", f("sqrt", f("exp", v)), C)),
    "small_powers": lambda f, v, w, s: f("pow", f("pow", f("pow", v, 2.0), -1.0), 0.5),
    "known_multiplier": lambda f, v, w, s: f("xlogy", np.arange(6.0) % 2, f("abs", v)),
    "size_of_a_positive": lambda f, v, w, s: f("abs", f("exp", v)),
    "no_lower_bound": lambda f, v, w, s: f("max", v, -INF),
    "no_upper_bound": lambda f, v, w, s: f("min", v, INF),
    "trivial_choice": lambda f, v, w, s: f("select", f("not", f("lt", v, w)), v, s),
    "known_to_be_finite": lambda f, v, w, s: f("mul", f("is_finite", v), w),
    "finite_equals": lambda f, v, w, s: f("select", f("eq", v, INF), v, w),
    "finite_between_infinities": lambda f, v, w, s: f("select", f("lt", v, INF), v, w),
    "positive_is_not_negative": lambda f, v, w, s: f("select", f("le", 0.0, f("exp", v)), v, w),
    "double_negation": lambda f, v, w, s: f("mul", f("not", f("not", f("lt", v, w))), v),
    "trivial_conjunction": lambda f, v, w, s: f("mul", f("and", f("lt", v, w), 1.0), v),
    "trivial_disjunction": lambda f, v, w, s: f("mul", f("or", f("lt", v, w), 0.0), v),
    "spelled_out_finiteness": lambda f, v, w, s: f(
        "and",
        f("and", f("eq", r := f("log", v), r), _unequal(f, r, INF)),
        _unequal(f, r, -INF),
    ),
}


@pytest.mark.parametrize(
    "name", sorted({rule.__name__ for rule in itertools.chain(*identities.RULES.values())})
)
def test_identity(name, monkeypatch):
    fired = set()

    def watched(rule):
        def call(*args):
            replacement = rule(*args)
            fired.update([rule.__name__] if replacement else [])
            return replacement

        return call

    rules = {op: [*map(watched, group)] for op, group in identities.RULES.items()}
    monkeypatch.setattr(identities, "RULES", rules)
    x, results = RNG.uniform(-2, 2, 13), []
    for simplify in (False, True):
        f = Builder(Passes(identities=simplify))
        params = [f.param(0, 6), f.param(6, 6), f.param(12, 1)]
        value = SHAPES[name](f, *params)
        assert (name in fired) == simplify
        both = f.concat([value, *vjp(f, [value], [f.const(C)], params)])
        results.append(evaluate([both], x)[both])
    assert_close(*results, tolerance=1e-13)


def regression(likelihood, rows, groups=12, distinct_x=False):
    rng = np.random.default_rng(1)
    group, kind = rng.integers(groups, size=rows), rng.integers(2, size=rows)
    x = rng.normal(size=rows) if distinct_x else kind
    mean = free("effects", groups)[group] + free("slope") * x
    if likelihood == "normal":
        sample("y", dist.Normal(mean, jnp.exp(free("scale"))), obs=rng.normal(size=rows))
    elif likelihood == "spread by kind":
        sample("y", dist.Normal(mean, jnp.exp(free("scale", 2))[kind]), obs=rng.normal(size=rows))
    elif likelihood == "known errors":
        sample("y", dist.Normal(mean, rng.uniform(1, 2, rows)), obs=rng.normal(size=rows))
    elif likelihood == "relative errors":
        scale = rng.uniform(1, 2, rows) * jax.nn.softplus(free("scale"))
        sample("y", dist.Normal(mean, scale), obs=rng.normal(size=rows))
    elif likelihood == "bernoulli":
        sample("y", dist.Bernoulli(logits=mean), obs=rng.integers(2, size=rows))
    else:
        counts = rng.integers(3, size=rows)
        sample("y", dist.NegativeBinomial2(jnp.exp(mean), jnp.exp(free("shape"))), obs=counts)


@pytest.mark.parametrize(
    ("likelihood", "distinct_x", "rewrite"),
    [
        ("bernoulli", False, "merge_rows"),
        ("negative binomial", False, "merge_rows"),
        ("normal", False, "sufficient_statistics"),
        ("spread by kind", False, "sufficient_statistics"),
        ("known errors", False, "sufficient_statistics"),
        ("relative errors", False, "sufficient_statistics"),
        ("normal", True, "sufficient_statistics"),
    ],
)
def test_work_does_not_depend_on_the_row_count(likelihood, distinct_x, rewrite):
    few = agreeing(regression, likelihood, 1000, distinct_x=distinct_x)
    many = pb.lower(regression, likelihood, 20_000, distinct_x=distinct_x)
    assert cells(many) <= 1.1 * cells(few)
    assert cells(many.with_passes(**{rewrite: False})) > 20_000


def test_what_is_constant_per_group_is_computed_per_group():
    group, x = RNG.integers(20, size=500), RNG.normal(size=500)
    density = agreeing(as_model(lambda a: jnp.sin(jax.lax.lgamma(a[group] ** 2) * x), (20,)))
    lengths = {each.kernel: each.length for each in density.program.instructions}
    assert (lengths["lgamma"], lengths["sin"]) == (20, 500)


def test_sorted_rows_make_runs():
    density = agreeing(regression, "bernoulli", 1000, distinct_x=True)
    assert {"repeat_runs", "sum_runs"} <= set(kernels(density))
    assert "repeat_runs" not in kernels(density.with_passes(sort_rows=False))


@pytest.mark.parametrize("groups", [3, 700])
@pytest.mark.parametrize("sort_rows", [True, False])
def test_long_chains_run_in_one_loop_of_blocks(groups, sort_rows):
    density = agreeing(regression, "bernoulli", 9001, groups, True).with_passes(sort_rows=sort_rows)
    whole = density.with_passes(blocks=False)
    assert len(loops(density)) == 1
    assert density.program.arena_cells < 9001 < whole.program.arena_cells
    x = points(density)[0]
    assert_close(density.value_and_grad(x)[1], whole.value_and_grad(x)[1])


@pytest.mark.parametrize(
    "switch", ["fold", "identities", "cse", "dead_code", "fuse", "reuse_slots"]
)
def test_each_plain_pass_saves_something(switch):
    def function(x):
        jnp.cos(x)
        return jnp.log(jnp.exp(jnp.sin(x) + jnp.sin(x) * jnp.log(C))) ** 2

    density = pb.lower(as_model(function, (6,)))
    without = density.with_passes(**{switch: False})
    assert without.program.arena_cells > density.program.arena_cells or cells(without) > cells(
        density
    )
    x = points(density)[0]
    assert_close(without.value_and_grad(x)[1], density.value_and_grad(x)[1])


def test_an_unknown_pass_is_refused():
    with pytest.raises(pb.InputError, match="Did you mean 'fuse'"):
        pb.lower(as_model(jnp.sin, (6,))).with_passes(fused=False)
