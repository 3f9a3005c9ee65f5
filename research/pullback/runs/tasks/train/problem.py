"""A user's problem: made from a config, trained, measured, and opened again."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import jax
from jax.sharding import Mesh

from pullback.display.progress import notify
from pullback.display.result import Summary
from pullback.errors import InputError, nearest
from pullback.measure.gradcheck.problem import scalar_loss
from pullback.measure.network.trial import Trial
from pullback.models.code import code_hash, warn_if_changed
from pullback.native.host import cpu_device
from pullback.runs.config import load_config
from pullback.runs.folder import RunFolder
from pullback.runs.provenance import source_file, with_imports
from pullback.runs.python_source import load_function
from pullback.runs.tasks.network.trained import TrainedNetwork, chosen_split
from pullback.runs.tasks.network.training import Training
from pullback.runs.tasks.train.config import Config
from pullback.train import datasets, devices
from pullback.train.checkpoint import Checkpoint
from pullback.train.model import Model, users_code
from pullback.train.problem import Problem
from pullback.train.settings import TrainSettings
from pullback.train.step import Stepper, measure
from pullback.train.tree import from_outline


def prepare(config: Config, folder: RunFolder, saved: Checkpoint | None) -> Training:
    mesh = _connect(config.train)  # before the user's code can start JAX
    made = _make_problem(config)
    problem = _with_digest(made)
    folder.record_data(digest=problem.digest)
    if folder.writable and (examples := _examples_digest(made, config)):
        # No refusal: examples that are computed may be rounded differently on another machine.
        if folder.manifest().get("examples_hash", examples) != examples:
            notify(f"Warning: the examples have changed since {folder.path} was started.")
        else:
            folder.update(examples_hash=examples)
    model = _make_model(problem, config)
    about = {
        "parameters": model.parameter_count,
        "code": _source_hash(config),
        "params": model.params.outline(),
        "state": model.state.outline(),
    }
    model.problem = replace(problem, metadata={**problem.metadata, "problem": about})
    counts = ", ".join(f"{len(data):,} {name}" for name, data in problem.splits.items())
    data = f"{counts} {problem.unit}"
    return Training(model, mesh, config.train, data, (), lambda: TrainedProblem(folder, problem))


def trial(config: Config, saved: Checkpoint | None) -> Trial:
    settings = devices.runnable_here(config.train) if saved else config.train
    mesh = _connect(settings)
    model = _make_model(_make_problem(config), config)
    if saved:
        model.load(saved.mapped_weights)
    return Trial("Training", Stepper(model, settings, mesh, config.seed))


def targets(config: Config) -> dict[str, tuple[Any, Any]]:
    return {"loss": scalar_loss(Model(_make_problem(config), config.seed))}


def fingerprint(config: Config) -> dict[str, str]:
    problem = _make_problem(config)
    found = {"data": _with_digest(problem).digest, "examples": _examples_digest(problem, config)}
    if config._problem is not None:
        found["model"] = _program_hash(problem, config)
    return {key: value for key, value in found.items() if value}


class TrainedProblem(TrainedNetwork):
    """A trained `Problem`. A run of one has these members too.

    A run's folder holds no code, so after `pb.load`, call `with_problem` before `evaluate`. A run
    whose config has `model.source` does not need that.
    """

    _title = "Training"

    def __init__(self, folder: RunFolder, problem: Problem | None = None) -> None:
        super().__init__(folder)
        self._given, self._about = problem, self._saved.metadata["problem"]

    @property
    def best(self) -> Self:
        return type(self)(replace(self._folder, best=True), self._given)

    def with_problem(self, problem: Problem) -> Self:
        """Give its code back to a run that was made from Python and loaded later.

        Args:
            problem: The problem that was trained.

        Returns:
            The same result, which can now be evaluated and has its pytrees.
        """
        return type(self)(self._folder, problem)

    def evaluate(self, data: Any = None, split: str | None = None) -> Summary:
        """Average each of the loss's metrics over some data.

        Args:
            data: Data like the problem's own, or a path to give `model.source` as `data.path`.
            split: Without `data`, the problem's split to use. By default "test", or failing that
                "validation" or "train".

        Returns:
            The means, which `to_dict` gives by name.
        """
        if isinstance(data, str | os.PathLike):
            problem = _make_problem(load_config(self._folder.path, {"data.path": Path(data)}))
            self._compare_code()
            return self.with_problem(problem).evaluate(split=split)
        settings = devices.runnable_here(self._config.train)
        mesh = _connect(settings)
        if data is None:
            name = chosen_split(split, self._problem.splits)
            examples, then = self._problem.splits[name], self._folder.manifest().get("data_hash")
            if self._given is None and _with_digest(self._problem).digest != then:
                notify("Warning: the data has changed since training.")
        else:
            name, examples = "given", datasets.as_dataset(data, "data")
            if split or not len(examples):
                raise InputError("data needs at least one example, and has no splits")
        stepper = Stepper(self._model(), settings, mesh)
        tally, _ = measure(stepper, examples, len(examples), threading.Event())
        return Summary("Evaluation", {"split": name, "examples": tally.count, **tally.means()})

    def _facts(self) -> dict[str, Any]:
        return {"parameters": self._about["parameters"], "epochs": self._saved.position["epoch"]}

    @cached_property
    def _problem(self) -> Problem:
        if self._given is None and self._config.model.source is None:
            raise InputError(
                f"{self._folder.path} was run from Python, and this needs its code: "
                "pb.load(path).with_problem(problem). run.weights() has the tensors by name"
            )
        if self._given:
            return self._given
        problem = _make_problem(self._config)
        self._compare_code()
        return problem

    def _compare_code(self) -> None:
        warn_if_changed(self._about.get("code"), _source_hash(self._config), self._saved.path)

    def _model(self) -> Model:
        model = _make_model(self._problem, self._config)
        model.load(self._saved.weights)
        return model

    def _tree(self, part: str) -> Any:
        if self._about[part] is not None:
            return jax.device_put(from_outline(self._about[part], self.weights()))
        model = self._model()
        return getattr(model, part).tree(jax.device_put(model.tensors))


def _connect(settings: TrainSettings) -> Mesh:
    """One CPU device unless more are asked for: splitting does not speed up every loss."""
    return devices.connect(settings, split_cpu=False, spare=False)


def _make_problem(config: Config) -> Problem:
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


def _make_model(problem: Problem, config: Config) -> Model:
    """Run `init`, on the CPU if the model is to be sharded, since it may not fit on one GPU."""
    with jax.default_device(cpu_device()) if config.train.shard else nullcontext():
        return Model(problem, config.seed)


def _source_hash(config: Config) -> str:
    file = source_file(config)
    return code_hash(with_imports(file) if file and file.is_file() else ())


def _with_digest(problem: Problem) -> Problem:
    return replace(problem, digest=problem.digest or datasets.digest(problem.splits))


def _examples_digest(problem: Problem, config: Config) -> str | None:
    if problem.digest:
        return None
    with users_code("loading a batch"):
        return datasets.examples_digest(problem.splits, config.train.batch_size)


def _program_hash(problem: Problem, config: Config) -> str:
    """A hash of the first weights and the traced step, since a notebook has no source to hash."""
    mesh, model = _connect(config.train), _make_model(problem, config)
    total = hashlib.sha256()
    for tensor in model.tensors.values():
        total.update(tensor.tobytes())
    stepper = Stepper(model, config.train, mesh)
    total.update(stepper.lowered_step(stepper.first_batch()).as_text().encode())
    total.update(stepper.lowered_evaluation().as_text().encode())
    return total.hexdigest()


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
