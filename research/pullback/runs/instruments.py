"""The profile, the benchmark and the checks, applied to the model of a config or a run."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pullback.display.progress import notify
from pullback.display.result import Result
from pullback.errors import InputError
from pullback.native.xla_cache import cached_xla_programs
from pullback.runs.config import load_config
from pullback.runs.config_sources import (
    Overrides,
    Source,
    builtin_configs,
    is_model_file,
    run_folder_of,
    source_stem,
)
from pullback.runs.load import load
from pullback.runs.task import TASKS, required, task_named
from pullback.train.settings import TrainSettings

if TYPE_CHECKING:
    from pullback.measure.throughput import Workloads


def profile_source(
    source: str, overrides: Sequence[str], out: str | None, baseline: str | None = None
) -> Result:
    """Profile a network's step, or run the breakdown of FILE.py:FUNCTION or of a config's model."""
    from pullback.runs.run import run

    config = None if is_model_file(source) else load_config(source)
    if config and task_named(config.task).trial:
        return _profile_network(source, overrides, out, baseline)
    if baseline:
        raise InputError("--baseline is for networks. `pullback report` compares other profiles")
    if config is None:
        return run({"task": "profile", "model.source": source}, overrides, out=out)
    if not (profile_config := task_named(config.task).profile_config):
        raise InputError(f"{source} is a {config.task} config. `pullback bench {source}` times it.")
    return run(profile_config(source, config), overrides, out=out)


def _profile_network(
    source: str, overrides: Sequence[str], out: str | None, baseline: str | None
) -> Result:
    from pullback.measure.network.result import NetworkProfile, require_free
    from pullback.runs.run import make_folder

    before, path = baseline and NetworkProfile.stored_in(baseline), out and Path(out).expanduser()
    if path:
        require_free(path)
    found = _profile_step(source, overrides)
    notify(f"Saved in {found.save(path or make_folder('profile', None))}")
    return found.compare(before) if before else found


def check_config(
    source: str, overrides: Sequence[str], args: str | None = None, **options: Any
) -> Result:
    """Check a config's model; the bare names "transformer" and "cnn" mean small built-in ones."""
    from pullback.measure.gradcheck.check import Options, check_targets
    from pullback.settings import validated

    checked = validated(Options, options, "gradcheck")
    if is_model_file(source) and not overrides:
        from pullback.train.model import users_code

        targets = _targets_in_file(source, args)
        with users_code(source):
            return check_targets(targets, checked)
    if args:
        raise InputError("--args is for a JAX function in FILE.py:FUNCTION, with no overrides")
    if source in TASKS and task_named(source).builtin_gradcheck:
        if not overrides:
            return check_targets(_targets(source, None, source), checked)
        if source not in builtin_configs():
            raise InputError(f"the built-in {source} check takes no overrides; name a config")
    if is_model_file(source):
        config = load_config({"task": "profile", "model.source": source}, overrides)
    else:
        config = load_config(source, overrides)
    targets = _targets(config.task, config, source)
    if not isinstance(train := getattr(config, "train", None), TrainSettings):
        return check_targets(targets, checked)

    from pullback.train.devices import placed

    with placed(train):
        return check_targets(targets, checked)


def _targets_in_file(source: str, variables: str | None) -> dict[str, Any]:
    """A JAX function of its first argument, or a NumPyro model that needs no table."""
    import jax

    from pullback.runs.python_source import load_call

    table = "Give a table with --data, if it is a NumPyro model. "
    function, args = load_call(Path(source), variables, table)
    try:
        is_model = not args or jax.eval_shape(lambda: function(*args)) is None
    except Exception as error:  # a model fails at its first site, which has no random key
        files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
        is_model = any(Path(file).match("numpyro/primitives.py") for file in files)
    if is_model:
        from pullback.bayes.model.density import lower

        return {"density": (lower(function, *args), None)}
    of_first = functools.wraps(function, updated=())(lambda params: function(params, *args[1:]))
    return {getattr(function, "__name__", "function"): (of_first, args[0])}


def find_nan_in_file(source: str, variables: str | None) -> Result:
    from pullback.jaxprs.nan import find_nan
    from pullback.runs.python_source import load_call
    from pullback.train.model import users_code

    function, args = load_call(Path(source), variables)
    with users_code(source):
        return find_nan(function, *args)


def bench(source: str, overrides: Overrides = None, iterations: int | None = None) -> Result:
    """Time the model of a config, or of a run with its own weights."""
    config = load_config(source, overrides)
    task = task_named(config.task)
    if task.trial:
        from pullback.measure.throughput import measure
        from pullback.train.devices import memory_advice, out_of_memory

        with cached_xla_programs(), out_of_memory(memory_advice(config.train)):
            trial = task.trial(config, run_folder_of(source))
            return measure(trial.workloads(), iterations=iterations)
    if iterations:
        raise InputError("--iterations is for networks. Set a density's time with profile.seconds")

    from pullback.measure.breakdown.profile import profile
    from pullback.measure.breakdown.result import Profile

    [(density, _)] = _targets(config.task, config, source).values()
    options = dict(getattr(config, "profile", {}))
    return Profile(profile(density, seed=config.seed, **options).to_dict() | {"model": source})


def _targets(name: str, config: Any, source: str) -> dict[str, Any]:
    return required(name, lambda task: task.gradcheck_targets, source, "config")(config)


def profile(model: Any, params: Any = None, **options: Any) -> Any:
    """Show where a gradient's time goes.

    A lowered model is timed by stage, site and line, beside XLA. Anything else is timed by
    `jax.named_scope` and by line.

    Args:
        model: A lowered model, a scalar JAX function of `params`, a `Problem`, or a network's
            config or run. For a problem, config or run, the whole training step is timed.
        params: A function's parameters, or else overrides such as `{"train.batch_size": 64}`.
        **options: `seconds` to spend on timing. A lowered model also takes `points` (rows of
            unconstrained vectors), `seed`, and `listing=True` to print its program.

    Returns:
        A `Profile` of a lowered model, or else a `NetworkProfile`.

    Examples:
        >>> print(pb.profile(density, seconds=0.1))
        >>> print(pb.profile(lambda w: jnp.sum(jnp.tanh(w @ w)), jnp.eye(200), seconds=0.1))
    """
    from pullback.train.problem import Problem

    if isinstance(model, Problem | str | os.PathLike | Mapping):
        return _profile_step(model, params, _seconds(options))
    if params is not None and callable(model):
        from pullback.measure.network.profile import profile_function

        return profile_function(model, params, _seconds(options))
    if params is not None:
        raise InputError("params are for a function. Give a density's points as points=")

    from pullback.measure.breakdown.profile import profile as profile_density

    return profile_density(model, **options)


def _profile_step(source: Source, overrides: Overrides, seconds: float = 1.0) -> Any:
    from pullback.measure.network.profile import profile_trial
    from pullback.train.devices import memory_advice, out_of_memory

    config, folder = load_config(source, overrides), run_folder_of(source)
    name = folder.path.resolve().name if folder else source_stem(source, "the problem")
    make_trial = required(config.task, lambda task: task.trial, name, "config")
    with cached_xla_programs(), out_of_memory(memory_advice(config.train)):
        return profile_trial(make_trial(config, folder), name, seconds)


def _seconds(options: dict[str, Any]) -> float:
    if other := options.keys() - {"seconds"}:
        raise InputError(f"a network's profile takes seconds, and not {min(other)}")
    return float(options.get("seconds", 1.0))


def workloads(config: Source, overrides: Overrides = None) -> Workloads:
    """Give the work that `pullback bench` times for a network, to time beside another library's.

    Args:
        config: A network's config, a run folder or a `Problem`.
        overrides: Dotted keys, such as `{"train.batch_size": 64}`.

    Returns:
        Contenders for `time_contenders`, by name: "forward" (the loss of one batch),
            "forward_backward", "step" (with the optimiser's update) and, for a transformer,
            "generate". The `items` of each are the tokens or examples in one repeat.

    Examples:
        >>> step = pb.workloads("lenet5", {"train.batch_size": 64})["step"]
        >>> timing = pb.time_contenders({"step": step}, pin=False)["step"]
        >>> print(step.items / timing.median, "images a second")
    """
    settings = load_config(config, overrides)
    build = task_named(settings.task).trial
    if build is None:
        raise InputError(f"a {settings.task} config has no workloads: it trains no network")
    return build(settings, None).workloads()


def check_run(path: str, table: str | None, **options: Any) -> Result:
    """The checks of a stored posterior or fit. `table` stands in for the file of a fit's config."""
    result = load(path, table=table)
    if not hasattr(result, "check"):
        raise InputError(
            f"{path} holds no posterior or fit. check takes a sample or fit run; a network's "
            "gradient is checked by `pullback gradcheck`."
        )
    return result.check(**options)
