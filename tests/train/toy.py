"""A small classifier with dropout, for testing the trainer apart from any real model."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from pullback.train import checkpoint, devices, loop
from pullback.train.model import Model
from pullback.train.problem import Problem
from pullback.train.settings import TrainSettings


class Points:
    def __init__(self, size, seed=0, on_load=None):
        self.x = np.random.default_rng(seed).normal(size=(size, 4)).astype(np.float32)
        self.y = (self.x[:, 0] > self.x[:, 1]).astype(np.int32)
        self.on_load = on_load

    def __len__(self):
        return len(self.x)

    def load(self, indices, seed):
        batch = {"x": self.x[indices], "y": self.y[indices]}
        if self.on_load and seed is not None:
            self.on_load(batch)
        return batch


def init():
    rng = np.random.default_rng(1)
    shapes = {"hidden.weight": (4, 8), "hidden.bias": (8,), "out.weight": (8, 2)}
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def loss(params, batch, keys):
    hidden = jnp.tanh(batch["x"] @ params["hidden.weight"] + params["hidden.bias"])
    if keys is not None:
        hidden *= jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, (8,)))(keys) / 0.9
    logits = hidden @ params["out.weight"]
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), batch["y"][:, None], 1)[:, 0]
    return {"loss": -picked, "accuracy": logits.argmax(1) == batch["y"]}


class Record:
    """The least that the trainer needs of a run folder."""

    def __init__(self, path):
        self.path, self.rows = path, []
        path.mkdir(exist_ok=True)

    def log(self, row):
        self.rows.append(json.loads(json.dumps(row)))

    def update(self, **entries):
        raise AssertionError(f"a run of one process lost another: {entries}")

    def rewind(self, key, last):
        self.rows = [row for row in self.rows if row[key] <= last]

    def metrics(self):
        return pd.DataFrame(self.rows)

    def weights(self):
        return checkpoint.latest(self.path).weights()


def train(record, data=None, resume=False, loss=loss, **keys):
    settings = TrainSettings(**{"batch_size": 8, "lr": 0.03, "log_every": 5, **keys})
    splits = data or Points(43), Points(21, seed=2)
    model = Model(
        Problem(lambda key: init(), loss, *splits, key_per_example=True, separable=True), 0
    )
    return loop.train(model, settings, devices.connect(settings), record, resume=resume)
