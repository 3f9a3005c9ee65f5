"""The trainer computes the user's loss on the user's examples, as a plain Optax loop does."""

import itertools
from collections import namedtuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pullback as pb
from pullback.train import loop
from pullback.train.batches import training_order
from pullback.train.matrices import Matrix
from pullback.train.model import EVALUATION_SEED, Model

X = np.random.default_rng(0).normal(size=(19, 4)).astype("f")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "plot_loss", lambda *_: None)


class Graphs:
    """Packed as in jraph: graph i has the first three features of X[i] as its nodes."""

    def __len__(self):
        return len(X)

    def load(self, indices, seed):
        graph = np.arange(len(indices)).repeat(3)
        return {"graph": graph, "nodes": X[indices, :3].ravel(), "y": X[indices, 3], "scale": 2.0}


def diffusion(w, state, x, key):
    noise = jax.random.normal(key, x.shape)
    return (((x + noise) @ w - noise) ** 2).mean(1), state


def contrastive(w, state, x, key):
    return -jnp.diag(jax.nn.log_softmax(x @ w @ x.T)), state


def graph(w, state, batch, key):
    nodes = jnp.tanh(batch["scale"] * batch["nodes"][:, None] * w[0]).sum(1)
    return (jax.ops.segment_sum(nodes, batch["graph"], len(batch["y"])) - batch["y"]) ** 2, state


def batch_norm(w, state, x, key):
    h = x @ w
    mean = state if key is None else jax.lax.pmean(h.mean(0), "batch")
    return ((jnp.tanh(h - mean) - x) ** 2).mean(1), 0.5 * (state + mean)


def experts(w, state, x, key):
    gates = jax.nn.softmax(x @ w)
    chosen = jax.nn.one_hot(gates.argmax(1), 4)
    kept = chosen * (chosen.cumsum(0) <= 2)  # each expert's capacity
    return ((kept * gates - x) ** 2).mean(1) + chosen.mean(0) @ gates.mean(0), state


def gathering(w, state, x, key):
    return jax.nn.logsumexp(x @ w @ jax.lax.all_gather(x, "batch", tiled=True).T, 1), state


def init(key):
    return 0.5 * jax.random.normal(key, (4, 4)), jnp.zeros(4)


def plain_loop(loss, data, rule, steps, accumulate):
    """Batches of 8, with the trainer's order of examples and its keys."""
    loss = jax.jit(jax.vmap(loss, None, axis_name="batch", axis_size=1))
    (w, state), seed = init(jax.random.key(0)), np.random.SeedSequence(0).generate_state(2)
    moments = rule.init(w)
    for step, (indices, _) in zip(
        range(steps), training_order(19, 8 * accumulate, 0), strict=False
    ):
        key, total = jax.random.wrap_key_data(seed + np.uint32([0, step])), 0
        for at in range(0, len(indices), 8):
            given = state, data.load(indices[at : at + 8], 0), jax.random.fold_in(key, at)
            losses, back, [state] = jax.vjp(lambda w: loss(w, *given), w, has_aux=True)  # noqa: B023
            total += back(np.ones(losses.shape, "f") / len(indices))[0]
        updates, moments = rule.update(total, moments, w)
        w += updates

    def validation(at):
        key = jax.random.fold_in(jax.random.key(EVALUATION_SEED), at)
        key = key if loss.__name__ == "diffusion" else None
        return loss(w, state, data.load(np.arange(19)[at : at + 8], None), key)[0][0]

    return w, state, np.concatenate([validation(at) for at in (0, 8, 16)]).mean()


def cases():
    losses = (diffusion, contrastive, graph, batch_norm, experts, gathering)
    for loss, (devices, accumulate) in itertools.product(losses, [(1, 1), (2, 1), (2, 2)]):
        quick = (loss, devices, accumulate) in [(diffusion, 1, 1), (graph, 2, 2)]
        yield pytest.param(loss, devices, accumulate, marks=() if quick else slow)


@pytest.mark.parametrize(("loss", "devices", "accumulate"), list(cases()))
def test_a_run_equals_a_plain_optax_loop(loss, devices, accumulate):
    data, rule = Graphs() if loss is graph else X, optax.sgd(0.3, 0.5)
    problem = pb.Problem(init, loss, data, data, rule, stateful=True)
    keys = {"batch_size": 8, "steps": 4, "devices": devices, "accumulate": accumulate}
    run = pb.run(problem, {f"train.{key}": value for key, value in keys.items()})
    w, state, validation = plain_loop(loss, problem.splits["train"], rule, 4, accumulate)
    np.testing.assert_allclose(run.params, w, atol=1e-5)
    np.testing.assert_allclose(run.state, state, atol=1e-5)
    assert run.results["validation_loss"] == pytest.approx(validation, rel=1e-5)


@slow
@pytest.mark.parametrize("separable", [False, True])
def test_a_key_in_the_state_gives_each_batch_and_device_its_own_noise(separable):
    graph_of, rngs = nnx.split(nnx.Rngs(0))

    def loss(w, state, x, key):
        stream, (after, own) = (
            nnx.merge(graph_of, state["nnx"], copy=True),
            jax.random.split(state["old"]),
        )
        keys = {"nnx": stream(), "old": own, "folded": fold(state["folded"], state["calls"])}
        keys["fixed"] = fold(state["fixed"], 7)
        noises = {k: jax.random.uniform(v) + jax.lax.pmean(x, "batch") for k, v in keys.items()}
        state |= {"nnx": nnx.state(stream), "old": after, "calls": state["calls"] + 1}
        return {"loss": w * x, **noises}, state

    fold = jax.jit(jax.random.fold_in)
    first = {"nnx": rngs, "old": jax.random.PRNGKey(1), "fixed": jax.random.key(2)}
    first |= {"folded": jax.random.key(3), "calls": 0}
    x = np.zeros(1024, "f")
    problem = pb.Problem(lambda key: (1.0, first), loss, x, x, stateful=True, separable=separable)
    results = pb.run(problem, {"train.steps": 2, "train.batch_size": 2, "train.devices": 2}).results
    for name in "nnx", "old", "folded":
        assert results[f"validation_{name}"] == pytest.approx(0.5, abs=4 / (12 * 512) ** 0.5)
    assert results["validation_fixed"] == pytest.approx(jax.random.uniform(fold(first["fixed"], 7)))


def test_the_noise_of_an_evaluation_is_not_that_of_data_simulated_with_seed_0():
    def loss(w, x, key):
        return w * x * jax.random.normal(key, x.shape)

    x = jax.random.normal(jax.random.split(jax.random.key(0))[0], (400,))
    model = Model(pb.Problem(lambda key: 1.0, loss, x), 0)
    assert abs(model.metrics(model.tensors, x, np.arange(400), None)[0]["loss"].mean()) < 0.2


@slow
def test_complex_parameters_are_trained():
    target = np.complex64([1 + 2j, -1j, 3, 0])

    def loss(params, x, key):
        return abs(x @ (params[0] - target)) ** 2 + (params[1] - 1) ** 2

    problem = pb.Problem(lambda key: (0 * target, 0.0), loss, X, optimizer=optax.sgd(0.3))
    run = pb.run(problem, {"train.steps": 60, "train.eval_every": 60, "train.devices": 2})
    np.testing.assert_allclose(np.hstack(run.params), [*target, 1], atol=1e-3)


@pytest.mark.parametrize(
    "rule", [optax.inject_hyperparams(optax.sgd), pytest.param(optax.rprop, marks=slow)]
)
def test_an_optimizer_may_keep_its_rate_in_its_state(rule):
    problem = pb.Problem(lambda key: 0.0, lambda w, x, key: w * x, np.ones(2, "f"), optimizer=rule)
    warmup = 0 if rule is optax.rprop else 4
    run = pb.run(problem, {"train.steps": 3, "train.lr": 0.4, "train.warmup_steps": warmup})
    w, state = jnp.zeros(()), rule(0.4).init(jnp.zeros(()))
    for _ in range(3):
        update, state = rule(0.4).update(jnp.ones(()), state, w)
        w += update
    assert run.params == pytest.approx(-(0.1 + 0.2 + 0.3) if warmup else w)


def test_a_resume_takes_the_injected_rate_that_it_is_given():
    for steps, rate in ((1, 0.5), (2, 0.25)):
        rule = optax.inject_hyperparams(optax.sgd)(rate)
        problem = pb.Problem(lambda key: 0.0, lambda w, x, key: w * x, np.ones(2), optimizer=rule)
        run = pb.run(problem, {"train.steps": steps}, out="run", resume=True)
    assert run.params == -0.75


def test_parameters_may_be_called_hyperparams():
    first, rule = namedtuple("Kernel", "hyperparams")(0.0), lambda lr: optax.sgd(lr, 0.5)
    problem = pb.Problem(lambda key: first, lambda w, x, key: w[0] * x, np.ones(2), optimizer=rule)
    assert pb.run(problem, {"train.steps": 2, "train.lr": 1}).params.hyperparams == -2.5


def test_a_run_minds_half_precision_idle_keys_and_an_undefined_accuracy(capsys):
    def loss(w, mean, x, key):
        return {"loss": w * x, "accuracy": x * jnp.nan}, 0.999 * mean.astype("f") + 0.001 * x[0]

    data, one = np.full(2, 2.0), jnp.ones((), jnp.bfloat16)
    problem = pb.Problem(lambda key: (one, one), loss, data, data, stateful=True)
    keys = {"train.steps": 2, "train.optimizer": "sgd", "train.beta2": 0.5, "train.lr": 0.25}
    run = pb.run(problem, keys)
    assert run.state == pytest.approx(2 - 0.999**2)
    assert run.results["best_step"] == 2
    said = capsys.readouterr().err
    assert "train.beta2 has no effect" in said and "rounds small updates away" in said


@pytest.mark.parametrize("setting", [{"train.warmup_steps": 2}, {"train.schedule": "cosine"}])
def test_a_schedule_is_refused_if_the_optimizer_reads_its_rate_only_at_the_start(setting):
    data = np.ones(2, "f")
    problem = pb.Problem(lambda key: 0.0, lambda w, x, key: w * x, data, optimizer=optax.rprop)
    with pytest.raises(pb.InputError, match=f"{next(iter(setting))} would have no effect"):
        pb.run(problem, {"train.steps": 3} | setting)


def test_matrices_are_known_by_their_use():
    attention, x = nn.MultiHeadDotProductAttention(2), np.ones((2, 3, 4), "f")
    shapes = {"w": (2, 4, 4), "b": (2, 4), "c": (2, 4), "v": (2, 4, 4), "experts": (5, 4, 4)}
    shapes |= {"filter": (4, 3, 1), "table": (7, 4), "column": (4, 1), "ln_1.weight": (3, 4)}
    shapes |= {"place": (3, 4), "head_shift": (2, 2), "log_size": (2, 4), "noisy": (4, 4)}

    def init(key):
        own = {name: np.ones(shape, "f") for name, shape in shapes.items()}
        return own | jax.tree.map(lambda x: np.ones(x.shape, "f"), variables["params"])

    def loss(p, x, key):
        x = attention.apply({"params": p}, x) + p["table"][np.arange(3)]
        x = (x.reshape(2, 3, 2, 2) + p["head_shift"]).reshape(x.shape) * jnp.exp(p["log_size"][0])
        x = (x + p["place"]) @ p["v"][0].T
        x = jnp.einsum("bti,bio->bto", x, p["noisy"] + jax.random.normal(key, (2, 4, 4)))
        x, _ = jax.lax.scan(lambda x, own: (x @ own[0] + own[1], None), x, (p["w"], p["b"]))
        x = jnp.einsum("bti,eio->bto", x @ p["v"][1].T * p["c"][1], p["experts"]) * p["ln_1.weight"]
        return (jax.lax.conv(x, p["filter"], (1,), "SAME") @ p["column"]).sum((1, 2))

    variables = jax.eval_shape(attention.init, jax.random.key(0), x)
    stacked, plain = Matrix((1,), (2,)), Matrix((0,), (1,))
    assert Model(pb.Problem(init, loss, x), 0).matrices(2) == {
        **{f"{name}.kernel": Matrix((0,), (1, 2)) for name in ("query", "key", "value")},
        **{"out.kernel": Matrix((0, 1), (2,)), "filter": Matrix((1, 2), (0,))},
        **{"w": stacked, "v": Matrix((2,), (1,)), "experts": stacked},
        **{"table": plain, "column": plain, "noisy": plain},
    }


@slow
@pytest.mark.parametrize("devices", [1, 2])
def test_muon_and_weight_decay_treat_a_stack_as_its_layers(devices):
    rng = np.random.default_rng(0)
    stack = [rng.normal(size=(2, *shape)).astype("f") for shape in ((4, 4), (4,))]

    def loss(params, x, key):
        for layer in range(2):
            x = jnp.tanh(x @ params[0][layer] + params[1][layer])
        return (x**2).mean(1)

    keys = {"steps": 2, "optimizer": "muon", "lr": 0.1, "weight_decay": 0.5, "devices": devices}
    keys = {f"train.{key}": value for key, value in keys.items()}
    stacked = pb.run(pb.Problem(lambda key: stack, loss, X), keys, out="stacked")
    apart = pb.run(pb.Problem(lambda key: list(map(list, stack)), loss, X), keys)
    for ours, theirs in zip(stacked.params, apart.params, strict=True):
        np.testing.assert_allclose(ours, np.stack(theirs), atol=1e-4)

    # An earlier release gave the stacked biases to Muon.
    old = pb.run(pb.Problem(lambda key: stack, loss, X, plain_kernels=True), keys, out="old")
    before, more = old.results["train_loss"], keys | {"train.steps": 3}
    resumed = pb.run(pb.Problem(lambda key: stack, loss, X), more, out="old", resume=True)
    assert resumed.results["train_loss"] < before
