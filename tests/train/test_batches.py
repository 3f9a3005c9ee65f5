import itertools

import jax
import numpy as np
import pytest

from pullback.errors import InputError
from pullback.train.batches import (
    Request,
    Share,
    Unpadded,
    evaluation_order,
    load_ahead,
    shuffled,
    training_order,
)
from pullback.train.datasets import as_dataset
from pullback.train.schedule import Plateau, learning_rate
from pullback.train.settings import TrainSettings


class Numbers:
    def load(self, indices, seed):
        return {"n": indices}


@pytest.mark.parametrize("size", [1, 2, 255, 257, 5000])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, seed=size)) == list(range(size))


def test_epochs_differ_and_any_position_resumes_the_same_order():
    whole = [r.indices.tolist() for r in itertools.islice(training_order(50, 8, 0), 14)]
    first, second = (list(itertools.chain(*part)) for part in (whole[:7], whole[7:]))
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    rest = itertools.islice(training_order(50, 8, 0, epoch=1, position=16), 5)
    assert [request.indices.tolist() for request in rest] == whole[9:]


@pytest.mark.parametrize("count", [1, 5, 12])
def test_processes_load_disjoint_shares_with_the_real_rows_first(count):
    request = Request(np.arange(count) + 100, 0)
    rows = [Share(12, rank, 3).load(Numbers(), request).arrays["n"] for rank in range(3)]
    assert [len(share) for share in rows] == [4, 4, 4]
    assert np.concatenate(rows)[:count].tolist() == request.indices.tolist()


def test_a_dataset_is_read_through_the_load_that_takes_a_seed():
    class Augmented(Numbers, list):
        pass

    class Stored(list):
        def load(self, path, kind): ...

    assert as_dataset(Augmented([7, 8]), "train").load(np.array([1]), 0) == {"n": 1}
    assert as_dataset(Stored([7, 8]), "train").load(np.array([1]), 0) == 8


def test_loading_ahead_keeps_the_order():
    requests = [Request(np.array([n]), 0) for n in range(20)]
    assert [b.arrays["n"][0] for b in load_ahead(Numbers(), requests, Share(1), 3)] == [*range(20)]


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "decay_fraction": 0.5}, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"schedule": "linear", "schedule_steps": 10}, [1, 0.9, 0.8, 0.7, 0.6, 0.5]),
        ({"schedule": "cosine", "final_lr_fraction": 0.2}, [1, 0.9464, 0.8, 0.6, 0.4, 0.2536]),
    ],
)
def test_schedules(keys, rates):
    settings = TrainSettings(lr=1, **keys)
    found = [learning_rate(settings, step, 6, Plateau()) for step in range(6)]
    assert found == pytest.approx(rates, abs=1e-4)


def test_integers_that_would_wrap_round_are_refused():
    times = np.array([0, 1_700_000_000_000])
    listed = as_dataset(list(times), "train")
    with jax.enable_x64(False):
        assert len(as_dataset(np.array([-(2**31), 2**31 - 1]), "train")) == 2
        with pytest.raises(InputError, match=r"train\['time'\] holds integers .* int32"):
            as_dataset({"time": times}, "train")
        for share, prefetch in ((Share(2), 0), (Unpadded(2), 2)):
            with pytest.raises(InputError, match="1,700,000,000,000"):
                next(load_ahead(listed, evaluation_order(2, 2), share, prefetch))
    with jax.enable_x64():
        assert len(as_dataset(times, "train")) == 2
        assert next(load_ahead(listed, evaluation_order(2, 2), Share(2), 2)).arrays[1] == times[1]


def test_a_column_that_float32_would_flatten_is_refused():
    steps = np.arange(11.0)
    times = np.stack([steps, 1.7e9 + 10 * steps], 1)
    kept = np.stack([1.7e9 + 86400 * steps, 100 + 1e-14 * steps, 1 - 1e-9 * steps, 0 * steps], 1)
    assert len(np.unique(np.float32(times[:, 1]))) == 2
    with jax.enable_x64(False):
        assert len(as_dataset(kept, "train")) == 11
        with pytest.raises(InputError, match=r"from 1700000000\.0 to 1700000100\.0"):
            as_dataset(times, "train")
    with jax.enable_x64():
        assert len(as_dataset(times, "train")) == 11
