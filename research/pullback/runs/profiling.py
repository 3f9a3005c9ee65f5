"""`pb.profile`: the kind of profile that suits what it is given."""

import os
from collections.abc import Mapping
from typing import Any

from pullback.errors import InputError
from pullback.native.xla_cache import cached_xla_programs
from pullback.runs.config import load_config
from pullback.runs.config_sources import Overrides, Source, run_folder_of, source_stem
from pullback.runs.registry import required
from pullback.train.problem import Problem


def profile(model: Any, params: Any = None, **options: Any) -> Any:
    """Show where a gradient's time goes.

    `profile(density)` times a NumPyro model's gradient, whole and by part, beside NumPyro's. It
    takes `points` (rows of unconstrained vectors), `seconds`, `seed` and `listing`.

    `profile(fn, params)` times the gradient of any scalar JAX function, by named scope and source
    line. `profile(problem, overrides)` does so for the training step of a `Problem`, or of a
    network's config or run. Both take `seconds`, which is spent on timing and again on tracing.
    """
    if isinstance(model, Problem | str | os.PathLike | Mapping):
        return profile_step(model, params, _seconds(options))
    if params is not None and callable(model):
        from pullback.measure.network.profile import profile_function

        return profile_function(model, params, _seconds(options))
    if params is not None:
        raise InputError("params are for a function. Give a density's points as points=")

    from pullback.measure.breakdown.profile import profile as profile_density

    return profile_density(model, **options)


def profile_step(source: Source, overrides: Overrides, seconds: float = 1.0) -> Any:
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
