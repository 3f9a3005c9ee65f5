"""What the trainer says of a step that is not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pullback as pb

X = np.random.default_rng(0).uniform(1, 2, (64, 3)).astype(np.float32)


def squares(params, batch, key):
    return (batch @ params["w"]) ** 2


def spoiled(row, value):
    data = X.copy()
    data[row, 2] = value
    return data


def problem(loss, *data, **options):
    return pb.Problem(
        lambda key: {"w": jnp.ones(3), "offset": jnp.zeros(3)}, loss, *data, **options
    )


@pytest.fixture
def failure(tmp_path):
    def run(problem, **settings):
        overrides = {
            f"train.{k}": v for k, v in ({"batch_size": 8, "epochs": 1} | settings).items()
        }
        with pytest.raises(pb.RunFailed) as caught:
            pb.run(problem, overrides, out=tmp_path / "run")
        return str(caught.value)

    return run


@pytest.mark.slow
def test_a_bad_row_is_named_and_the_last_checkpoint_is_kept(failure, tmp_path):
    message = failure(problem(squares, spoiled(37, np.nan)), checkpoint_every=1, devices=2)
    assert "row 37 of the train data" in message and "data[37, 2] is nan" in message
    assert "is kept" in message and "train.lr" not in message
    assert np.isfinite(pb.load(tmp_path / "run").params["w"]).all()


@pytest.mark.slow
def test_a_row_whose_gradient_alone_is_not_finite_is_named_with_the_line(failure):
    def loss(params, batch, key):
        return jnp.sqrt(jnp.abs(batch[:, 2] * params["w"][0]))

    message = failure(problem(loss, spoiled(50, 0)), accumulate=2)
    assert "the gradient is not finite" in message and "row 50 of" in message
    assert f"test_replay.py:{loss.__code__.co_firstlineno + 1}" in message


@pytest.mark.slow
def test_a_nan_in_the_state_has_the_users_name(failure):
    def loss(params, state, batch, key):
        return batch @ (params * state["v"]), {"v": jnp.log(state["v"] - jnp.array([0, 2, 0]))}

    message = failure(
        pb.Problem(lambda key: (jnp.ones(3), {"v": jnp.ones(3)}), loss, X, stateful=True)
    )
    assert "state['v'][1] is nan" in message
    assert "earlier step" in message


@pytest.mark.slow
def test_a_tensor_that_fails_on_any_row_is_named_and_no_row_is(failure):
    message = failure(problem(lambda p, b, k: squares(p, b, k) + jnp.linalg.norm(p["offset"]), X))
    assert "at step 1." in message and "gradient of params['offset']" in message
    assert " row" not in message and "train.lr" not in message


@pytest.mark.slow
def test_batch_statistics_put_no_blame_on_a_sound_row(failure):
    def loss(params, batch, key):
        h = batch * params["w"]
        return (((h - h.mean(0)) / h.std(0)) ** 2).sum(1) + jnp.log(h[:, 2])

    assert "from row 20 of" in failure(problem(loss, spoiled(20, 0)), batch_size=64)


@pytest.mark.slow
def test_no_row_is_blamed_for_the_noise(failure):
    def loss(params, batch, key):
        return squares(params, batch, key) * jnp.log(jax.random.uniform(key, (len(batch),)) - 0.02)

    message = failure(problem(loss, X))
    assert "log(-" in message and " row" not in message


@pytest.mark.slow
def test_a_finite_gradient_whose_norm_overflows_is_called_that(failure):
    message = failure(problem(lambda p, b, k: b @ p["w"], spoiled(37, 1e30)), clip=1)
    assert "norm is inf" in message and "entries are finite" in message and "row 37 of" in message


@pytest.mark.slow
def test_a_bad_validation_row_is_named(failure):
    assert "row 61 of the validation" in failure(problem(squares, X, spoiled(61, np.inf)))


@pytest.mark.slow
def test_a_lower_rate_is_advised_when_the_loss_has_blown_up(failure):
    message = failure(problem(squares, X), optimizer="sgd", lr=1e4, clip=0)
    assert "diverged" in message and "had risen" in message and "lower train.lr" in message


@pytest.mark.slow
def test_an_optimizer_that_skips_such_gradients_goes_on(tmp_path):
    def loss(params, batch, key):
        return jnp.sqrt(jnp.abs(batch[:, 2] * params["w"][0]))

    skipping = problem(loss, spoiled(50, 0), optimizer=optax.apply_if_finite(optax.sgd(0.01), 3))
    run = pb.run(skipping, {"train.batch_size": 8, "train.epochs": 1}, out=tmp_path / "run")
    assert 0.9 < run.params["w"][0] < 0.97


@pytest.mark.slow
def test_the_state_passes_from_one_micro_batch_to_the_next(failure):
    def loss(params, state, batch, key):
        return batch @ params * jnp.sqrt(state), state - 1

    stateful = pb.Problem(lambda key: (jnp.ones(3), jnp.float32(0.5)), loss, X, stateful=True)
    message = failure(stateful, accumulate=2)
    assert "at step 1." in message and "sqrt(-0.5) is nan" in message


@pytest.mark.slow
def test_a_loss_for_one_device_is_replayed_on_each_share(failure):
    def loss(params, batch, key):
        return squares(params, batch, key) * batch[:, 2] / batch[:, 2].sum()

    one_row = problem(loss, spoiled(np.arange(1, 64), 0), per_device=True)
    assert "div(0, 0) is nan" in failure(one_row, batch_size=64, devices=2)


@pytest.mark.slow
def test_a_nan_of_the_optimizers_own_is_not_called_divergence(failure):
    message = failure(problem(squares, X, optimizer=optax.adam(1e-9, eps=0.0)))
    assert "optimizer's update made offset not finite" in message
    assert "diverged" not in message and "train.lr" not in message and ".py" not in message
