"""The work that `pullback bench` times, for setting beside another library's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pullback.errors import InputError
from pullback.runs.config import load_config
from pullback.runs.config_sources import Overrides, Source
from pullback.runs.registry import task_named

if TYPE_CHECKING:
    from pullback.measure.throughput import Workloads


def workloads(config: Source, overrides: Overrides = None) -> Workloads:
    """A network's "forward", "forward_backward" and "step", as contenders for `time_contenders`."""
    settings = load_config(config, overrides)
    build = task_named(settings.task).trial
    if build is None:
        raise InputError(f"a {settings.task} config has no workloads: it trains no network")
    return build(settings, None).workloads()
