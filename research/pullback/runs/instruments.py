"""The profile, the gradient check and the benchmark, applied to the model of a config or a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pullback.display.progress import notify
from pullback.display.result import Result
from pullback.errors import InputError
from pullback.native.xla_cache import cached_xla_programs
from pullback.runs.config import load_config
from pullback.runs.config_sources import Overrides, builtin_configs, is_model_file, run_folder_of
from pullback.runs.registry import TASKS, required, task_named
from pullback.train.settings import TrainSettings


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
    from pullback.runs.profiling import profile_step
    from pullback.runs.run import make_folder

    before, path = baseline and NetworkProfile.stored_in(baseline), out and Path(out).expanduser()
    if path:
        require_free(path)
    found = profile_step(source, overrides)
    notify(f"Saved in {found.save(path or make_folder('profile', None))}")
    return found.compare(before) if before else found


def check_config(source: str, overrides: Sequence[str], **options: Any) -> Result:
    """Check a config's model; the bare names "transformer" and "cnn" mean small built-in ones."""
    from pullback.measure.gradcheck.check import Options, check_targets
    from pullback.settings import validated

    checked = validated(Options, options, "gradcheck")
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
