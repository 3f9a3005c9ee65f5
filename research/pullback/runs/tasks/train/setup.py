"""From a config to the user's problem, and to the devices that train it."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from pullback.errors import InputError, nearest
from pullback.native.host import cpu_device
from pullback.runs.folder import RunFolder
from pullback.runs.python_source import load_function
from pullback.runs.tasks.train.config import Config
from pullback.train import checkpoint, datasets, devices
from pullback.train.model import Model, users_code
from pullback.train.problem import Problem
from pullback.train.settings import TrainSettings
from pullback.train.step import Stepper


def connect(settings: TrainSettings) -> Mesh:
    """One CPU device unless more are asked for: a loss may relate the examples of a batch."""
    return devices.connect(settings, split_cpu=False, spare=False)


def make_problem(config: Config) -> Problem:
    made, name = config._problem, "the problem"
    if made is None and config.model.source is None:
        raise InputError(
            "the problem is not known: set model.source to FILE.py:FUNCTION, or give the "
            "pb.Problem from Python"
        )
    if made is None and config.model.source:
        made, name = load_function(config.model.source, "problem")[1], config.model.source.name
    given = {f"model.{key}": value for key, value in (config.model.model_extra or {}).items()}
    given |= {f"data.{k}": v for k, v in dict(config.data).items() if k != "path" or v}
    if callable(made):
        arguments = _arguments(made, name, given, config.seed)
        with users_code(name):
            made = made(**arguments)
    elif given and isinstance(made, Problem):
        raise InputError(
            f"{next(iter(given))} is an argument for a function that makes the problem, "
            "and this one is already made. Pass the function"
        )
    if not isinstance(made, Problem):
        raise InputError(f"expected a config or a pb.Problem, not a {type(made).__name__}")
    return made


def make_model(problem: Problem, config: Config) -> Model:
    """A model that is sharded may not fit on one GPU, so its `init` runs on the CPU."""
    with jax.default_device(cpu_device()) if config.train.shard else nullcontext():
        return Model(problem, config.seed)


def with_digest(problem: Problem) -> Problem:
    return replace(problem, digest=problem.digest or datasets.digest(problem.splits))


def program_hash(problem: Problem, config: Config) -> str:
    """Of the first weights and the traced step, since a notebook has no source to hash."""
    mesh, model = connect(config.train), make_model(problem, config)
    total = hashlib.sha256()
    for tensor in model.tensors.values():
        total.update(tensor.tobytes())
    stepper = Stepper(model, config.train, mesh)
    total.update(stepper.lowered_step(stepper.first_batch()).as_text().encode())
    total.update(stepper.lowered_evaluation().as_text().encode())
    return total.hexdigest()


def make_stepper(config: Config, folder: RunFolder | None) -> Stepper:
    """With the weights of the run in `folder`, or else with the first ones."""
    settings = devices.runnable_here(config.train) if folder else config.train
    mesh = connect(settings)
    model = make_model(make_problem(config), config)
    if folder:
        model.load(checkpoint.latest(folder.path, folder.best).mapped_weights)
    return Stepper(model, settings, mesh, config.seed)


def _arguments(
    function: Callable[..., Any], name: str, given: dict[str, Any], seed: int
) -> dict[str, Any]:
    """`given` by the keys' last parts, and the run's `seed` if the function takes one."""
    signature = inspect.signature(function)
    known = signature.parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in known.values())
    arguments: dict[str, Any] = {}
    for key, value in given.items():
        table, _, own = key.partition(".")
        if own in arguments:
            raise InputError(f"{own} is in both the model and the {table} table")
        if own not in known and not takes_any:
            raise InputError(f"{key}: {name} has no parameter {own!r}.{nearest(own, known)}")
        arguments[own] = value
    arguments = ({"seed": seed} if "seed" in known else {}) | arguments
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"{name} is {error}. Set it in the config's model table") from None
    return arguments
