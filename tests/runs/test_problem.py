"""A user's own network: `pb.Problem` from Python and from a config."""

import json
import signal
from collections import deque
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import pullback as pb
from pullback.runs.python_source import load_function
from pullback.train import loop
from pullback.train.model import Model

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)).astype("f")
Y = X @ np.array([1, -2, 0.5], "f") + 3
WHOLE = {"train.batch_size": 40}

SOURCE = """
import numpy as np, pullback as pb

def problem(slope, path=None, seed=0):
    x = np.loadtxt(path) if path else np.linspace(-1, 1, 16)
    loss = lambda w, batch, key: (w * batch[0] - batch[1]) ** 2
    return pb.Problem(lambda key: float(seed), loss, (x, slope * x), (x, slope * x))

def record(row):
    print("row of step", row["step"])
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "plot_loss", lambda *_: None)


def init(key):
    return {"layers": [(jax.random.normal(key, (3,)), 0.0)], "unused": None}


def loss(params, batch, key):
    [(weight, bias)] = params["layers"]
    return (batch["x"] @ weight + bias - batch["y"]) ** 2


def linear(**more):
    return pb.Problem(**{"init": init, "loss": loss, "train": {"x": X, "y": Y}} | more)


def assert_close(found, expected, **tolerance):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), found, expected)


def test_a_run_equals_a_plain_optax_loop_and_logs_its_gradient_norm():
    def rule():  # the mask is in the user's own structure, and two states have the same fields
        mask = {"layers": [(True, False)], "unused": None}
        return optax.chain(optax.scale_by_adam(), optax.adamw(0.1, weight_decay=1, mask=mask))

    params, norms, rows = jax.tree.map(jnp.float32, init(jax.random.key(5))), [], []
    state = rule().init(params)
    for _ in range(4):
        gradient = jax.grad(lambda p: loss(p, {"x": X, "y": Y}, None).mean())(params)
        updates, state = rule().update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        norms.append(optax.tree.norm(gradient))

    keys, problem = WHOLE | {"seed": 5, "train.log_every": 1}, linear(optimizer=rule())
    before = jax.config.values["jax_compilation_cache_dir"], signal.getsignal(signal.SIGINT)
    pb.run(problem, keys | {"train.steps": 2}, out="run", callback=rows.append)
    run = pb.run(problem, keys | {"train.steps": 4}, out="run", resume=True, callback=rows.append)
    assert before == (jax.config.values["jax_compilation_cache_dir"], signal.getsignal(2))
    assert_close(pb.load("run").params, params, rtol=1e-5)
    logged = run.metrics.dropna(subset="loss")
    np.testing.assert_allclose(logged["grad_norm"], norms, rtol=1e-5)
    assert (logged["examples_per_second"] > 0).all() and "lr" not in logged
    pd.testing.assert_frame_equal(pd.DataFrame(rows), run.metrics)
    assert run.results["seconds"] > 0 and run.results["compile_seconds"] > 0
    with pytest.raises(pb.InputError, match="data has changed"):
        other = linear(optimizer=rule(), train={"x": X, "y": -Y})
        pb.run(other, keys | {"train.steps": 6}, out="run", resume=True)


@pytest.mark.slow
def test_a_line_search_sees_the_loss_of_all_devices():
    run = pb.run(linear(optimizer=optax.lbfgs()), WHOLE | {"train.steps": 12, "train.devices": 2})
    assert_close(run.params["layers"], [(np.array([1, -2, 0.5]), 3)], atol=1e-3)


@jax.tree_util.register_pytree_node_class
class Module:
    """As in Equinox, with leaves that are no arrays, and others that have no gradient."""

    def __init__(self, *parts):
        self.parts = parts

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(*parts)


@pytest.mark.slow
def test_state_passes_through_devices_micro_batches_and_a_resume():
    start = Module(jnp.ones(3), jnp.tanh, np.arange(3))

    def stateful(params, state, batch, key):
        weight, squash, order = params.parts
        noise = 0 if key is None else jax.random.normal(key, batch.shape)
        after = {"calls": state["calls"] + 1, "sum": state["sum"] + batch.mean(0)}
        after["key"] = jax.random.fold_in(state["key"], 1)
        return squash((batch + noise)[:, order] @ weight) ** 2, after

    def first(key):
        return start, {"calls": 0, "sum": jnp.zeros(3), "key": key}

    problem = pb.Problem(first, stateful, list(X), X, optax.adam, stateful=True)
    keys = {"train.batch_size": 20, "train.accumulate": 2, "train.devices": 2, "train.lr": 0.1}
    whole = pb.run(problem, keys | {"train.steps": 3})
    pb.run(problem, keys | {"train.steps": 1}, out="parts")
    pb.run(problem, keys | {"train.steps": 3}, out="parts", resume=True)
    np.testing.assert_equal(pb.load("parts").weights(), whole.weights())
    assert whole.state["calls"] == 6 and whole.params.parts[1] is jnp.tanh
    np.testing.assert_allclose(whole.state["sum"], 6 * X.mean(0), atol=1e-5)
    assert start.parts[0].sum() == 3  # the user's own array was not given away

    with pytest.raises(pb.InputError, match="with_problem"):
        _ = pb.load("parts").params
    weight = pb.load("parts").with_problem(problem).params.parts[0]
    expected = np.mean(np.tanh(X @ weight) ** 2)
    assert whole.results["validation_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(capsys):
    def towards(weight, batch, key):  # it cannot do without a key
        return (weight - batch) ** 2 + 0 * jax.random.normal(key)

    # Each step halves the way from 0 to 8, so the second ends at 6.
    problem = pb.Problem(lambda key: 0.0, towards, np.full(4, 8.0), np.full(4, 6.0), optax.sgd)
    keys = {"train.lr": 0.25, "train.tensorboard": True}
    pb.run(problem, keys | {"train.steps": 3}, out="run")
    run = pb.run(problem, keys | {"train.steps": 4}, out="run", resume=True)
    assert (run.params, run.best.params, run.results["best_step"]) == (7.5, 6, 2)
    assert run.best.evaluate(np.array([5.0, 9.0])).to_dict()["loss"] == 5
    said = capsys.readouterr().err
    assert "learning rate of 0.25. Set-up took" in said and "with a fixed key" in said
    events = b"".join(path.read_bytes() for path in Path("run/tensorboard").iterdir())
    assert events.count(b"validation_loss") == 4

    def stop(row):
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        pb.run(problem, keys | {"train.steps": 9}, out="run", resume=True, callback=stop)
    assert pb.load("run").params > 7.5
    with pytest.raises(pb.InputError, match="has no results"):  # those of step 4 are gone
        _ = pb.load("run").results


def test_a_source_gets_the_modules_beside_it_and_not_those_of_an_earlier_one():
    for name in "ab":
        Path(name, "parts").mkdir(parents=True)
        Path(name, "parts/own.py").write_text(f"NAME = {name!r}")
        Path(name, "beside.py").write_text("from parts.own import NAME")
        Path(name, "mine.py").write_text("import beside\nproblem = lambda: beside.NAME")
        assert load_function(Path(name, "mine.py:problem").absolute())[1]() == name


def test_a_config_names_the_source_and_gives_its_arguments(cli):
    Path("mine.py").write_text(SOURCE)
    Path("other.txt").write_text("2\n2\n")
    Path("mine.toml").write_text(
        'task = "train"\nseed = 1\nmodel = {source = "mine.py", slope = 2}\n'
        'train = {steps = 1, optimizer = "sgd", lr = 0.0, callback = "mine.py:record"}'
    )
    done = cli("run", "mine.toml", "model.slope=4", "--out", "run")
    assert "row of step 1" in done.stdout and pb.load("run").params == 1
    scored = cli("evaluate", "run", "--best", "--data", "other.txt", "--json")
    assert json.loads(scored.stdout)["loss"] == (2 - 8) ** 2
    assert cli("gradcheck", "run").exit_code == 0
    timed = json.loads(cli("bench", "run", "--iterations", 3, "--json").stdout)
    assert timed["step"]["iterations"] == 3 and timed["step"]["examples_per_second"] > 0
    assert "Did you mean 'slope'" in cli("run", "mine.toml", "model.slop=1").stderr


@pytest.mark.slow
def test_a_sweep_of_a_function_notices_an_edit_to_its_loss():
    def scores(factor):
        def problem(scale=1):
            return linear(
                loss=lambda *given: factor * scale * loss(*given), validation={"x": X, "y": Y}
            )

        keys = {"sweep.grid.model.scale": [2], "train.steps": 1, "train.lr": 0}
        return pb.sweep(problem, keys, out="s").to_frame()["validation_loss"][0]

    first = scores(1)
    assert scores(1) == first and not Path("s/superseded").exists()
    assert scores(3) == pytest.approx(3 * first)


@pytest.mark.parametrize("kind", [list, pytest.param(deque, marks=pytest.mark.slow)])
def test_a_sweep_and_a_resume_notice_other_examples_of_one_length(kind, capsys):
    def problem(x):
        return pb.Problem(lambda key: 0.0, lambda w, x, key: (w - x) ** 2, kind([1.0, x]))

    keys = {"sweep.seeds": [0], "train.steps": 1}
    frames = [pb.sweep(problem(x), keys, out="s").to_frame() for x in (1.0, 1.0, 3.0)]
    assert [frame["train_loss"][0] for frame in frames] == [1, 1, 5]
    assert len(list(Path("s/superseded").iterdir())) == 1
    assert "Warning" not in capsys.readouterr().err
    pb.run(problem(4.0), {"train.steps": 1}, out=Path("s", frames[-1]["run"][0]), resume=True)
    assert "the examples have changed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_notices_data_that_the_source_loads_by_itself():
    def score(x):
        Path("x.txt").write_text(f"{x}\n{x}")
        config = {"task": "train", "model": {"source": "mine.py", "slope": 1, "path": "x.txt"}}
        keys = {"sweep.seeds": [0], "train.lr": 0}
        return pb.sweep(config, keys, out="s").to_frame()["validation_loss"][0]

    Path("mine.py").write_text(SOURCE)
    assert [score(2), score(2), score(3)] == [4, 4, 9]
    assert len(list(Path("s/superseded").iterdir())) == 1


def test_the_gradient_check_of_a_problem_finds_a_wrong_rule():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2.01 * x * g,))
    assert pb.gradcheck(linear()).passed
    assert not pb.gradcheck(linear(loss=lambda *given: square(loss(*given)))).passed


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"loss": lambda *a: loss(*a).mean()}, {}, r"shape \(32,\), not \(\)\. Leave out the mean"),
        ({"loss": lambda *a: {"error": loss(*a)}}, {}, 'without "loss"'),
        ({"loss": lambda p, batch, key: batch["z"]}, {}, r"test_problem.py, line \d+: KeyError"),
        ({"train": {"x": X, "y": Y[1:]}}, {}, r"train\['y'\] has 39"),
        ({"train": {"x": ["a"]}}, {}, "must hold numbers"),
        ({"train": [np.ones(2), np.ones(3)]}, {}, "pad them"),
        ({"train": iter(X)}, {}, "__len__ and __getitem__"),
        ({"train": np.ma.masked_less(X, 0)}, {}, "has masked entries"),
        ({"muon_excluded": "layer"}, {"train.optimizer": "muon"}, "'layer' matches no tensor"),
        (
            {"init": lambda k: (1.0, 0), "loss": lambda w, s, b, k: (w * b["y"], s + 0.5)}
            | {"stateful": True},
            {},
            r"turns state:value from int\d+ into float",
        ),
        ({"stateful": True}, {}, r"init must return \(params, state\)"),
        ({"optimizer": optax.adam(0.1)}, {"train.lr": 0.5}, "train.lr would have no effect"),
        ({"init": lambda k: jax.tree.map(jnp.float16, init(k))}, {}, "float16 parameters"),
        ({"optimizer": lambda: None}, {}, "optimizer fails"),
        ({}, {"model.width": 8}, "Pass the function"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(change, keys, message):
    with pytest.raises(pb.InputError, match=message):
        pb.run(linear(**change), keys, out="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_float_in_an_equinox_module_is_a_setting_unless_a_stored_run_trained_it():
    import equinox as eqx

    class Scaled(eqx.Module):
        w: jax.Array
        temperature: float

    def loss(model, batch, key):
        return (batch @ model.w / model.temperature - 1) ** 2

    problem = pb.Problem(lambda key: Scaled(jnp.zeros(2), 2.0), loss, np.ones((8, 2), "f"))
    trained = pb.run(problem, {"train.steps": 5, "train.batch_size": 4}).params
    assert trained.temperature == 2.0 and trained.w.all()

    model = Model(problem, 0)
    model.load(lambda: {"w": np.zeros(2), "temperature": np.array(3.0)})
    assert model.params.tree(model.tensors).temperature == 3
