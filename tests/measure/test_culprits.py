"""`pb.gradcheck` says where a gradient goes wrong, and blames nothing that is right."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from correct_gradients import CORRECT, NETWORKS
from gradient_faults import WRONG_GRADIENTS, W, X, marked_line, with_backward
from jax import lax

import pullback as pb
from pullback.measure.gradcheck import coverage, culprits, recording, rules


def off_by(factor):
    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    def squash_backward(y, g):
        return (g * (1 - y**2) * factor,)

    squash.defvjp(lambda x: (jnp.tanh(x), jnp.tanh(x)), squash_backward)
    return squash


@pytest.mark.parametrize("name", WRONG_GRADIENTS)
@pytest.mark.slow
@pytest.mark.one_in(3)
def test_each_fault_of_the_catalogue_is_put_at_its_line(name):
    check = pb.gradcheck(*WRONG_GRADIENTS[name]())
    assert [each.line for each in check.culprits] == [marked_line(WRONG_GRADIENTS[name])]
    assert not check.passed


@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.slow
@pytest.mark.one_in(4)
def test_no_correct_function_of_the_catalogue_raises_an_alarm(name):
    case = CORRECT[name]()
    assert pb.gradcheck(*case).passed and not pb.find_nan(*case).found


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
@pytest.mark.one_in(3)
def test_a_thousandth_is_found_in_ordinary_networks(name):
    [culprit] = pb.gradcheck(*NETWORKS[name](off_by(np.float32(1.001)))).culprits
    assert (culprit.name, culprit.error) == ("squash", pytest.approx(1e-3, rel=0.01))


def test_a_culprit_has_its_name_place_argument_and_error():
    wrong, right = off_by(1.001), with_backward(jnp.sin, lambda x, g: (g * jnp.cos(x[0]),))

    def loss(w):
        step = jax.checkpoint(lambda h, x: (right(jax.vmap(wrong)(w * h + x)), None))
        return lax.scan(step, np.ones(4, np.float32), X)[0].sum()

    check = pb.gradcheck(jax.jit(loss), W)
    [culprit] = check.culprits
    assert (culprit.name, culprit.file, culprit.argument) == ("squash", __file__, "x")
    assert culprit.line == wrong.bwd.__code__.co_firstlineno
    assert culprit.error == pytest.approx(1e-3, rel=1e-3)
    assert "1.001 times the true" in culprit.text and "def squash_backward" in check._repr_html_()
    assert json.loads(check.to_json())["culprits"][0]["line"] == culprit.line


def test_a_culprits_error_is_that_of_its_worst_call_over_all_entries():
    def backward(args, g):
        return g * (1 + args[1]), None

    copy = with_backward(lambda x, error: x, backward)
    errors = np.zeros((4, 400), np.float32)
    errors[0], errors[2, 7], errors[3] = 0.001, 1, 0.01

    def loss(w):
        return copy(w, errors[0]).sum() + lax.map(lambda e: copy(w, e), errors).sum()

    [culprit] = pb.gradcheck(loss, np.ones(400, np.float32)).culprits
    assert culprit.error == pytest.approx(400**-0.5, rel=0.4)  # three standard errors
    assert culprit.estimated and f"off by about {100 * culprit.error:.2g}%." in culprit.text


def test_the_errors_of_a_few_entries_are_exact():
    wrong = with_backward(jnp.tanh, lambda x, g: (g * (1 - jnp.tanh(x[0])),))
    w, v = np.float32([0.3, -0.5, 1.2]), np.float32([1, 100, 2])
    check = pb.gradcheck(lambda w: wrong(v**0.1 * w).sum() + lax.stop_gradient(w[1]), w)
    y = np.tanh(v**0.1 * w)
    rule = np.linalg.norm(y - y**2) / np.linalg.norm(1 - y**2)
    cut = 1 / np.linalg.norm(v**0.1 * (1 - y**2) + [0, 1, 0])
    assert [each.error for each in check.culprits] == pytest.approx([rule, cut], rel=1e-4)
    assert f"off by {100 * rule:.4g}%." in check.culprits[0].text
    assert not any(each.estimated for each in check.culprits)


def test_a_cuts_error_is_its_part_of_the_whole_gradient():
    check = pb.gradcheck(lambda w: w.sum() + lax.stop_gradient(w[7]), np.ones(400, np.float32))
    assert check.culprits[0].error == pytest.approx(403**-0.5, rel=0.4)


def test_rules_whose_errors_cancel_are_both_named():
    def twice(_, g):
        return (2 * g,)

    def half(_, g):
        return (g / 2,)

    first, second = (with_backward(lambda x: x, each) for each in (twice, half))
    check = pb.gradcheck(lambda w: jnp.sum(second(first(w)) ** 2), W)
    assert not check.counts["wrong"] and not check.passed
    assert {each.name: round(each.error, 4) for each in check.culprits} == {"twice": 1, "half": 0.5}


@pytest.mark.slow
def test_a_stop_gradient_and_a_rule_are_told_apart_from_those_that_do_no_harm():
    def loss(w):
        shifted = w - lax.stop_gradient(w.max())
        scale = lax.stop_gradient(jnp.sum(w**2))
        solved = jnp.linalg.solve(
            X[:4] * w + 5 * np.eye(4), jnp.exp(shifted) / jnp.exp(shifted).sum()
        )
        return jnp.sum(off_by(1.5)(solved)) * scale

    squash, cut = pb.gradcheck(loss, W).culprits
    assert squash.name == "squash"
    assert (cut.name, cut.line) == ("stop_gradient", loss.__code__.co_firstlineno + 2)


def test_the_kernel_that_the_scripts_types_choose_is_checked():
    wrong = off_by(2.0)
    check = pb.gradcheck(lambda w: (wrong if w.dtype == np.float32 else jnp.tanh)(w).sum(), W)
    assert [each.name for each in check.culprits] == ["squash"]


def test_a_function_that_cannot_be_traced_has_the_scripts_types_too():
    def loss(w):
        return (off_by(2.0) if w[0] < 9 and w.dtype == np.float32 else jnp.tanh)(w).sum()

    assert pb.gradcheck(loss, W).verdict == "failed"


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.bernoulli(key, 0.7, (4,)),
        lambda key: jax.random.normal(key, (4,), jnp.bfloat16),
        lambda key: jax.random.uniform(key, (4,), minval=-jnp.arange(4.0)),
    ],
)
@pytest.mark.one_in(3)
def test_random_draws_are_the_scripts(draw):
    key = jax.random.key(0)
    drawn = np.asarray(draw(key), np.float32)
    noisy = with_backward(lambda x: x * draw(key), lambda _, g: (g * drawn,))
    check = pb.gradcheck(lambda w: noisy(w).sum(), W)
    assert check.passed and not check.notes


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_rounding_of_constants_is_no_fault_even_where_the_slope_is_zero(dtype):
    tenth = with_backward(lambda x: x * 0.1, lambda _, g: (g / 10,))

    def loss(w):
        return jnp.sum(tenth(w) - w / 10 + lax.erf(w) - w * float(2 / np.sqrt(np.pi))) + 1

    assert pb.gradcheck(loss, jnp.zeros(3, dtype)).passed


def test_data_that_equal_a_threshold_in_the_script_still_do():
    data = jnp.full(4, 0.7)
    check = pb.gradcheck(lambda w: jnp.where(data >= 0.7, off_by(2.0)(w), w).sum(), W)
    assert check.verdict == "failed"


@pytest.mark.parametrize("caller", ["jit", "jit of vmap", "Sequential", "filter_jit"])
@pytest.mark.one_in(2)
def test_a_stop_gradient_that_is_handed_to_a_library_is_the_users(caller):
    import equinox as eqx
    import flax.linen as nn

    stop = {
        "jit": jax.jit(lax.stop_gradient),
        "jit of vmap": jax.jit(jax.vmap(lax.stop_gradient)),
        "Sequential": functools.partial(nn.Sequential([jnp.sin, lax.stop_gradient]).apply, {}),
        "filter_jit": eqx.filter_jit(lax.stop_gradient),
    }[caller]

    def loss(w):
        return jnp.sum(w * stop(w))

    [cut] = pb.gradcheck(loss, W).culprits
    assert (cut.name, cut.line) == ("stop_gradient", loss.__code__.co_firstlineno + 1)


def fixed_point(step):
    """Solves x = a + step(x), with an implicit rule that differentiates `step`."""

    def solve(a):
        return lax.while_loop(lambda s: s[0] < 60, lambda s: (s[0] + 1, a + step(s[1])), (0, a))[1]

    def implicit(args, g):
        return (g / (1 - jax.grad(lambda x: step(x).sum())(solve(*args))),)

    return solve, with_backward(solve, implicit)


@pytest.mark.parametrize("mode", ["forward", "implicit"])
@pytest.mark.one_in(2)
def test_a_rule_in_a_while_loop_is_named_and_the_solver_around_it_is_not(mode):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))

    @sine.defjvp
    def sine_rule(primals, tangents):
        return sine(*primals), 1.001 * jnp.cos(*primals) * tangents[0]

    guard = jax.custom_jvp(lambda x: x)

    @guard.defjvp
    def refuse(primals, tangents):  # as Equinox does for the step size of an adaptive solver
        raise RuntimeError("Unexpected tangent")

    def step(x):
        return jnp.where(guard(lax.stop_gradient(x)) < 99, 0.3 * sine(x), 0)

    solve = fixed_point(step)[mode == "implicit"]
    assert [each.name for each in pb.gradcheck(lambda w: solve(w).sum(), W).culprits] == [
        "sine_rule"
    ]


@pytest.mark.slow
def test_a_wrong_rule_that_the_gradient_never_uses_is_not_named():
    def outer(args, g):
        return (g,)

    inner = off_by(3.0)
    around = with_backward(lambda x: inner(x), outer)
    assert [each.name for each in pb.gradcheck(lambda w: around(w).sum(), W).culprits] == ["outer"]


def test_a_rounding_that_jumps_at_the_point_is_named():
    check = pb.gradcheck(lambda w: jnp.sum(w * jnp.floor(w)), np.array([1.0, 2.0]))
    assert check.passed and "The floor at test_culprits.py" in check.notes[0]


def test_tensors_without_a_gradient_are_listed_with_the_line_that_cuts_them_off():
    def loss(p):
        levels = (10 * p["cast"]).astype(jnp.int32)
        dead = jax.nn.relu(p["dead"] - 9)
        carried = lax.scan(lambda h, _: (h * jnp.round(p["rounded"]), None), p["w"], length=2)[0]
        return jnp.sum(carried * levels + dead)

    first = loss.__code__.co_firstlineno
    reasons = pb.gradcheck(loss, dict.fromkeys(["w", "cast", "dead", "rounded", "unused"], 0.77))
    assert reasons.why_zero == {
        "cast": f"the integer cast to int32 at test_culprits.py:{first + 1} cuts it off",
        "dead": f"the derivative of line test_culprits.py:{first + 2} is zero at this point",
        "rounded": f"the round at test_culprits.py:{first + 3} cuts it off",
        "unused": "the value does not depend on it",
    }


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "passed"), (1.001, "failed")])
def test_a_large_network_is_probed_along_one_direction(monkeypatch, factor, verdict):
    def loss(p):  # the fault is in no rule of the user's, and in the smaller gradient
        b = factor * p["b"] + (1 - factor) * lax.stop_gradient(p["b"])
        return jnp.mean(jax.nn.relu(X @ p["w"] + b / 30) ** 2)

    monkeypatch.setattr(coverage, "_LARGE", 10)
    check = pb.gradcheck(loss, {"w": X.T, "b": X[:, 0]})
    assert (check.verdict, len(check.to_frame())) == (verdict, 1)


def test_the_calls_that_are_kept_of_a_long_loop_are_evenly_spaced(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_CALLS", 8)
    site = recording.Site(())
    for count in range(30):
        site.record([np.array(count)], np.ones(1, bool), None)
    assert [call.args[0] for call in site.calls] == [*range(0, 30, 4)]


def test_a_wrong_call_outside_the_sample_of_a_long_loop_is_named(monkeypatch):
    def one_sided(args, g):
        return (g * jnp.cos(args[0]) * (args[0] > 0),)

    sine, inputs = with_backward(lambda x: jnp.sin(x), one_sided), jnp.ones(20).at[7].set(-1)
    monkeypatch.setattr(rules, "_SAMPLE", 2)
    check = pb.gradcheck(lambda w: lax.map(lambda x: sine(w * x), inputs).sum(), 0.7)
    assert [each.name for each in check.culprits] == ["one_sided"]


@pytest.mark.slow
def test_a_librarys_cut_is_held_anew_beside_a_kink():
    import flax.linen as nn

    class Normalized(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.SpectralNorm(nn.Dense(4))(x, update_stats=False)).sum()

    rows = X * (np.arange(6) != 2)[:, None]
    state = Normalized().init(jax.random.key(0), rows)
    check = pb.gradcheck(lambda p: Normalized().apply(state | {"params": p}, rows), state["params"])
    assert check.passed and "held fixed" in check.notes[0]


def test_a_librarys_cut_is_held_though_it_cancels_along_the_first_direction(monkeypatch):
    directions = iter([[1.0, 1.0], [1.0, -1.0]])
    monkeypatch.setattr(culprits, "random_weights", lambda *_: np.array(next(directions)))
    monkeypatch.setattr(culprits, "is_users_cut", lambda path: False)
    assert pb.gradcheck(lambda w: w @ lax.stop_gradient(w), np.array([1.0, -1.0])).passed


SCRIPT = """
import jax, jax.numpy as jnp
weights, x = jnp.zeros(3), jnp.arange(3.0)

@jax.custom_jvp
def double(x):
    return 2 * x
double.defjvps(lambda t, y, x: 3 * t)

def loss(params, x):
    return jnp.sum(double(params * x))

def length(weights, *, x):
    return jnp.linalg.norm(weights * x)
"""


def test_the_commands_take_a_function_and_the_variables_of_its_file(cli, tmp_path):
    (file := tmp_path / "net.py").write_text(SCRIPT)
    done = cli("gradcheck", f"{file}:loss", "--args", "weights,x", "--json")
    [culprit] = json.loads(done.stdout)["culprits"]
    assert (done.exit_code, culprit["name"], culprit["line"]) == (1, "double", 8)
    done = cli("find-nan", f"{file}:length")
    assert done.exit_code == 1 and "net.py:14" in done.stdout and "backward" in done.stdout
    assert cli("find-nan", f"{file}:loss", "--args", "weights,x").exit_code == 0
    for words, message in [([], "needs 'params'"), (["--args", "weight"], "mean 'weights'")]:
        done = cli("gradcheck", f"{file}:loss", *words)
        assert done.exit_code == 2 and message in done.stderr


@pytest.mark.slow
def test_a_wrong_entry_is_not_drowned_by_a_huge_one():
    scales = np.array([1e9, 1, 1, 1], np.float32)
    forgetful = with_backward(lambda w: scales * w, lambda x, g: ((scales * g).at[3].set(0),))
    check = pb.gradcheck(lambda w: jnp.sin(forgetful(w)).sum(), np.float32([1e-9, 0.5, 0.2, 0.3]))
    assert check.worst.index == (3,) and check.worst.numeric == pytest.approx(np.cos(0.3), 1e-4)
    assert len(check.culprits) == 1


@pytest.mark.slow
def test_a_gradient_under_the_floor_is_checked_as_a_whole():
    w = np.random.default_rng(0).uniform(0.5, 1.5, (700, 700)).astype(np.float32)
    halved = pb.gradcheck(lambda w: jnp.mean(w * lax.stop_gradient(w)), w, precision="float32")
    assert halved.verdict == "failed"
    assert pb.gradcheck(lambda w: jnp.mean(w * w), w, precision="float32").passed


@pytest.mark.slow
def test_a_bisection_has_the_slope_of_its_root_and_not_of_one_stair():
    def root(a):
        def halve(_, ends):
            middle = sum(ends) / 2
            above = middle**3 + middle > a
            return jnp.where(above, ends[0], middle), jnp.where(above, middle, ends[1])

        return lax.fori_loop(0, 24, halve, (jnp.full_like(a, -2), jnp.full_like(a, 2)))[0]

    implicit = with_backward(root, lambda x, g: (g / (3 * root(x[0]) ** 2 + 1),))
    a = np.float32([0.3, -0.7, 1.2, 0.9])
    assert pb.gradcheck(lambda a: jnp.sum(root(a) + a**2), a).verdict == "failed"
    assert pb.gradcheck(lambda a: jnp.sum(implicit(a) + a**2), a).verdict != "failed"


@pytest.mark.slow
@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "draw", [jax.random.gamma, jax.random.dirichlet, lambda key, a: jax.random.beta(key, a, 2.0)]
)
def test_draws_by_rejection_are_checked_at_a_fixed_quantile(draw):
    def loss(inner):
        return lambda w: jnp.sum(draw(jax.random.key(0), jnp.exp(inner(w))) ** 2)

    assert pb.gradcheck(loss(jnp.tanh), W).passed
    assert [each.name for each in pb.gradcheck(loss(off_by(1.001)), W).culprits] == ["squash"]


@pytest.mark.slow
def test_a_rule_of_flax_is_put_at_its_backward_function():
    import flax.linen as nn

    def call(layer, x):
        return layer(x)

    def backward(pull_back, g):
        return jax.tree.map(lambda each: 1.02 * each, pull_back(g))

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.custom_vjp(call, lambda *args: nn.vjp(call, *args), backward)(nn.Dense(1), x)

    params = {"params": {"Dense_0": {"kernel": W[:, None], "bias": W[:1]}}}
    [culprit] = pb.gradcheck(lambda p: Net().apply(p, X).sum(), params).culprits
    assert (culprit.name, culprit.line) == ("call", backward.__code__.co_firstlineno)


@pytest.mark.parametrize("wrapper", ["jax", pytest.param("equinox", marks=pytest.mark.slow)])
def test_a_rule_behind_a_wrapper_is_the_users_however_small_its_term(wrapper):
    def rule(primals, tangents):
        return jnp.sin(*primals), -jnp.cos(*primals) * tangents[0]

    def sine(x):
        return jnp.sin(x), lambda g: -jnp.cos(x) * g

    wrong, line = jax.custom_gradient(sine), sine.__code__.co_firstlineno + 1
    if wrapper == "equinox":
        import equinox as eqx

        wrong, line = eqx.filter_custom_jvp(lambda x: jnp.sin(x)), rule.__code__.co_firstlineno
        wrong.def_jvp(rule)
    [culprit] = pb.gradcheck(lambda w: jnp.sum(w**2 + 1e-7 * wrong(w)), W).culprits
    assert (culprit.line, culprit.error) == (line, pytest.approx(2))


def test_a_cut_behind_another_is_not_named():
    def loss(w):
        scale = lax.stop_gradient(jnp.abs(w).max()) / 7
        return jnp.sum((w + lax.stop_gradient(jnp.round(w / scale) * scale - w)) ** 2)

    [culprit] = pb.gradcheck(loss, W).culprits
    assert culprit.line == loss.__code__.co_firstlineno + 2


def test_a_cut_is_named_beside_a_kink():
    def loss(w):
        return jnp.sum(jax.nn.relu(w) + lax.stop_gradient(w) * w)

    [culprit] = pb.gradcheck(loss, np.float32([0, 1, -1, 0])).culprits
    assert culprit.name == "stop_gradient"


def test_cuts_that_cancel_each_other_are_not_named_beside_a_real_one():
    def loss(w):
        total = jnp.log(jnp.exp(w - lax.stop_gradient(w.max())).sum())
        total += lax.stop_gradient(w.max())
        return total + jnp.sum(w * lax.stop_gradient(w))

    assert [cut.line for cut in pb.gradcheck(loss, W).culprits] == [
        loss.__code__.co_firstlineno + 3
    ]


@pytest.mark.parametrize(
    ("offset", "weight", "large"), [(0, 1e-10, 99), (1e9, 1, 99), (0, 3e-6, 5), (0, 3e-8, 5)]
)
def test_a_cut_in_a_small_term_is_named(monkeypatch, offset, weight, large):
    def loss(held):
        return lambda p: offset + jnp.sum(p[0] ** 2) + weight * jnp.sum(p[1] * held(p[1]))

    monkeypatch.setattr(coverage, "_LARGE", large)
    [cut] = pb.gradcheck(loss(lax.stop_gradient), (W, W)).culprits
    assert cut.name == "stop_gradient" and pb.gradcheck(loss(jnp.sin), (W, W)).passed


@pytest.mark.slow
@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_a_huge_mask_neither_hides_a_wrong_rule_nor_blames_a_right_one(low):
    def forgetful(args, g):
        return (g - 0.9 * jax.nn.softmax(args[0]) * g.sum(-1, keepdims=True),)

    def scores(w, diagonal):
        return jnp.outer(w, w) + jnp.where(np.tri(4, k=diagonal, dtype=bool), 0, low)

    wrong = with_backward(lambda x: jax.nn.log_softmax(x), forgetful)
    [culprit] = pb.gradcheck(lambda w: wrong(scores(w, 0))[:, 0].sum(), W).culprits
    assert culprit.name == "forgetful"
    padded = pb.gradcheck(lambda w: jnp.sum(jax.nn.softmax(scores(w, -1)) @ w), W)
    assert not padded.culprits
    assert padded.passed if low == -1e9 else "additive mask" in padded.notes[0]


@pytest.mark.parametrize("large", [1, 99])
def test_a_small_kink_does_not_excuse_a_gradient_far_outside_both_its_slopes(monkeypatch, large):
    def loss(softplus):  # written out, it has the slope 0 at zero, and not 1/2
        return lambda w: softplus(w).sum() + 1e-3 * jnp.abs(w).sum()

    def written_out(z):
        return jax.nn.relu(z) + jnp.log1p(jnp.exp(-jax.nn.relu(z) - jax.nn.relu(-z)))

    monkeypatch.setattr(coverage, "_LARGE", large)
    assert pb.gradcheck(loss(written_out), jnp.zeros(3)).verdict == "failed"
    assert pb.gradcheck(loss(jax.nn.softplus), jnp.zeros(3)).passed


def test_kinks_behind_the_zero_scale_of_a_residual_branch_are_no_fault():
    skip, branch, weights = np.random.default_rng(0).normal(size=(3, 30, 8))

    def loss(scale):
        return jnp.sum(weights * jax.nn.relu(np.maximum(skip, 0) + scale * branch))

    assert pb.gradcheck(loss, np.zeros(8)).passed


def test_a_wrong_rule_is_named_beside_a_far_larger_term():
    def loss(factor):
        return lambda w: 1e11 * jnp.sum(w**2) + off_by(factor)(w).sum()

    assert [each.name for each in pb.gradcheck(loss(1.1), W).culprits] == ["squash"]
    assert pb.gradcheck(loss(1.0), W).passed
