import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_faults import NANS, W, X, marked_line
from jax import lax

import pullback as pb


@pytest.mark.parametrize("name", NANS)
@pytest.mark.one_in(6)
def test_each_nan_of_the_catalogue_is_put_at_its_line_with_a_cause(name):
    report = pb.find_nan(*NANS[name]())
    assert report.found and report.line == marked_line(NANS[name]) and report.advice


def test_the_report_has_scope_pass_iteration_element_and_inputs():
    def loss(w, xs):
        def step(h, x):
            with jax.named_scope("cell"):
                return h + jnp.where(x > 0, jnp.sqrt(w * x), 0), None

        with jax.named_scope("encoder"):
            return lax.scan(step, w, xs)[0].sum()

    xs = np.ones((9, 3), np.float32)
    xs[5, 2] = -4
    report = pb.find_nan(jax.jit(loss), jnp.ones(3), xs)
    assert (report.operation, report.inputs, report.index) == ("sqrt", (-4,), (2,))
    assert (report.file, report.line) == (__file__, loss.__code__.co_firstlineno + 3)
    assert (report.scope, report.phase, report.iteration) == ("encoder/cell", "backward", 5)
    assert report.cause == "unused branch" and "jnp.where(ok, x, 1.0)" in report._repr_html_()
    assert json.loads(report.to_json())["iterations"] == [5] and len(report.to_frame()) == 1
    assert not pb.find_nan(loss, jnp.ones(3), xs, argnums=()).found


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.one_in(4)
def test_of_many_bad_entries_the_one_that_is_not_masked_is_named(seed):
    rng = np.random.default_rng(seed)
    data, order = np.ones((8, 5), np.float32), rng.permutation(8)
    data[order[:4], rng.integers(5, size=4)] = np.nan

    def loss(w, batch):
        rows = jnp.cumsum(batch["x"].T[::-1] * w, axis=0).max(axis=0)
        return jnp.sum(rows[order[3:]]), {"rows": 8}

    report = pb.find_nan(loss, 1.0, {"x": data})
    assert (report.cause, report.input, report.index[0]) == ("data", "batch['x']", order[3])
    assert np.isnan(data[report.index])


def test_nested_loops_and_a_batched_while_give_each_iteration():
    def grow(x):
        return lax.while_loop(lambda s: s[0] < x, lambda s: (s[0] + 1, s[1] * 1e10), (0, 1.0))[1]

    def loss(limits):
        return lax.scan(lambda _, row: (None, jax.vmap(grow)(row)), None, limits, reverse=True)[1]

    report = pb.find_nan(loss, np.array([[1, 2], [3, 6], [0, 3]], np.float32))
    assert (report.iterations, report.index, report.cause) == ((1, 3), (1,), "overflow")


def test_a_power_is_told_from_its_derivative_which_is_a_power_too():
    assert pb.find_nan(lambda x: x**0.5, 0.0).cause == "root at zero"
    masked = pb.find_nan(lambda x: jnp.where(x > 0, 2.0 ** (-200 * x), 0), -1.0)
    assert masked.summary.startswith("pow(2, 200) is inf")


def test_the_advised_guards_give_the_true_value_and_slope():
    def advised(f, **names):
        advice = pb.find_nan(f, 0.0).advice
        code = advice[advice.index("jnp.where") : advice.index(")))") + 3]
        guarded = lambda x: eval(code, {"jnp": jnp, "f": f, "x": x, "d": x, **names})  # noqa: E731
        return jax.value_and_grad(guarded)(0.0)

    assert advised(lambda d: 1 / d * jnp.expm1(d), limit=1, slope=0.5) == (1, 0.5)
    assert advised(lambda x: (x**4) ** 0.3) == (0, 0)


def test_a_function_without_a_gradient_says_that_only_its_value_was_searched():
    report = pb.find_nan(lambda x: jax.pure_callback(np.sin, x, x), W)
    assert report.passed and "only the value" in str(report)


def test_a_while_loop_is_searched_in_forward_mode():
    def total(x, first):
        def step(state):
            return state[0] + 1, state[1] + jnp.sqrt(x * state[0]).sum()

        return lax.while_loop(lambda state: state[0] < 3, step, (first, 0.0))[1]

    report = pb.find_nan(total, jnp.ones(2), 0)
    assert (report.cause, report.phase, report.iteration) == ("root at zero", "backward", 0)
    assert report.line == total.__code__.co_firstlineno + 2
    assert "gradient are finite" in str(pb.find_nan(total, jnp.ones(2), 1))


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        (jnp.linalg.cholesky, "singular matrix"),
        (jnp.linalg.inv, "singular matrix"),
        (lambda a: a @ jnp.full((2, 2), 3e38), "overflow"),
    ],
)
@pytest.mark.one_in(3)
def test_a_nan_in_another_matrix_of_the_batch_is_not_blamed(operation, cause):
    def second(x):
        return operation(jnp.sqrt(x))[1].sum()

    x = np.ones((2, 2, 2), np.float32)
    x[0, 0, 0] = -1
    assert pb.find_nan(second, x, argnums=()).cause == cause
    x[1, 1, 1] = -1
    report = pb.find_nan(second, x, argnums=())
    assert (report.operation, report.index) == ("sqrt", (1, 1, 1))


@pytest.mark.parametrize(("last", "phase"), [(0, "backward"), (-1, "forward")])
@pytest.mark.one_in(2)
def test_a_nan_inside_a_shard_map_is_put_at_its_line(last, phase):
    def total(x):
        roots = jnp.sqrt(x)
        return lax.psum(2 * roots.sum(), "rows")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("rows",))
    mapped = jax.shard_map(total, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P())
    report = pb.find_nan(mapped, np.array([1, 2, 3, last], np.float32))
    assert (report.operation, report.phase) == ("sqrt", phase)
    assert report.line == total.__code__.co_firstlineno + 1
    assert report.index == (mesh.size - 1, 4 // mesh.size - 1)


def test_gradcheck_names_the_origin_of_a_nan_too():
    [culprit] = pb.gradcheck(*NANS["norm_of_a_zero_bias"]()).culprits
    assert (culprit.name, culprit.line) == ("sqrt", marked_line(NANS["norm_of_a_zero_bias"]))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (("sin", W), {}, "takes a function"),
        ((jnp.sin, W), {"argnums": 1}, "argnums is 1"),
        ((jnp.argmax, X), {}, "no floating-point"),
        ((lambda w: np.sin(w), W), {}, "that jax.jit can trace"),
    ],
)
def test_bad_input_is_named(args, options, message):
    with pytest.raises(pb.InputError, match=message):
        pb.find_nan(*args, **options)


@pytest.mark.parametrize("name", ["loss", "objective"])
def test_a_dicts_loss_need_not_come_first_in_the_alphabet(name):
    report = pb.find_nan(lambda w: {name: jnp.sqrt(w).sum(), "acc": w.mean()}, jnp.arange(2.0))
    assert report.operation == "sqrt"


@pytest.mark.parametrize(
    ("start", "reaches"), [(1.0, "the value[1]['log'][0]"), (0.0, "the gradient of w[0]")]
)
def test_a_metrics_nan_is_named_and_hides_none_in_the_gradient(start, reaches):
    report = pb.find_nan(
        lambda w: (jnp.sqrt(w).sum(), {"log": jnp.log(w - 2)}), start + np.zeros(1)
    )
    assert report.reaches.startswith(f"{reaches} is")


@pytest.mark.slow
def test_the_scope_is_the_layer_of_a_module():
    import equinox as eqx

    norms = [eqx.nn.LayerNorm(2, eps=eps) for eps in (1.0, 0.0)]
    report = pb.find_nan(lambda m: m(jnp.ones(2)).sum(), eqx.nn.Sequential(norms))
    assert report.scope == "layers.1"


@pytest.mark.slow
def test_forward_mode_sees_a_gradient_whose_entries_cancel():
    def loss(w):
        step = lambda state: (state[0] + 1, jnp.sin(1e10 * state[1]))  # noqa: E731
        return lax.while_loop(lambda state: state[0] < 5, step, (0, w[0] - w[1]))[1]

    assert pb.find_nan(loss, jnp.ones(2), argnums=-1).cause == "overflow"


@pytest.mark.parametrize("mask", [jnp.log, lambda keep: jnp.where(keep, 0, -jnp.inf)])
def test_an_overflow_is_blamed_and_not_the_mask_that_it_meets(mask):
    def loss(w):
        return jax.nn.logsumexp(mask(jnp.arange(2.0)) + jnp.exp(100 * w))

    report = pb.find_nan(loss, jnp.ones(2))
    assert (report.operation, report.cause) == ("exp", "overflow")


def test_an_empty_segment_is_told_from_an_infinite_member():
    def total(w, ids, shift):
        return jax.ops.segment_max(w + jnp.full(2, shift), ids, 2).sum()

    assert pb.find_nan(total, jnp.ones(2), np.array([0, 0]), 0).cause == "empty segment"
    assert pb.find_nan(total, jnp.ones(2), np.array([0, 1]), np.inf).cause != "empty segment"


@pytest.mark.parametrize(
    ("function", "point"),
    [
        (lambda w: 1e38 * jnp.sqrt(w), 0.01),
        (lambda w: 1e37 * jnp.log(w), 0.01),
        (lambda w: w**-200.0, 0.5),
        (lambda w: 1e38 / w, 0.1),
    ],
)
@pytest.mark.one_in(2)
def test_a_number_that_is_too_large_is_not_put_down_to_a_zero(function, point):
    assert pb.find_nan(function, point).cause == "overflow"


@pytest.mark.parametrize(("keeps", "start", "iteration"), [(False, np.nan, 4), (True, 0.0, 0)])
def test_a_nan_that_a_loop_overwrites_is_not_blamed(keeps, start, iteration):
    def loss(w):
        def step(last, x):
            return (last if keeps else 0) + jnp.log(w * x), None

        return lax.scan(step, start, -jnp.ones(5))[0]

    report = pb.find_nan(loss, 1.0)
    assert (report.operation, report.iteration) == ("log", iteration)


def test_a_where_that_a_checkpoint_repeats_is_no_unused_branch():
    loss = jax.checkpoint(lambda w: jnp.sqrt(jnp.where(w > 0, w, 0) * w).sum())
    assert pb.find_nan(loss, jnp.arange(2.0)).cause == "root at zero"
