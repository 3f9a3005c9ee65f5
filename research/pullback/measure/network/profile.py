"""Profile a scalar function's gradient, or the trainer's step, as XLA really compiles it."""

import linecache
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pullback.errors import InputError
from pullback.jaxprs.layers import layer_scopes
from pullback.measure.network.flops import flops_by_scope, peak_rate
from pullback.measure.network.origins import NO_SCOPE, origins
from pullback.measure.network.result import IDLE, PHASES, NetworkProfile
from pullback.measure.network.trace import traced
from pullback.measure.network.trial import Trial
from pullback.measure.timer import Contender, time_contenders, timed
from pullback.train.allocator import keep_freed_memory
from pullback.train.model import users_code
from pullback.train.tree import Structure

_MOST_TRACED_STEPS = 50


def profile_function(fn: Callable[[Any], Any], params: Any, seconds: float) -> NetworkProfile:
    """Of `jax.jit(jax.value_and_grad(fn))`. Leaves that are not floating-point are constants."""
    structure = Structure(params)
    fixed = {name: jnp.asarray(value) for name, value in structure.tensors(params).items()}
    free = {n: fixed.pop(n) for n in structure.names if jnp.issubdtype(fixed[n].dtype, jnp.inexact)}
    if not free:
        raise InputError("there is nothing to profile: params holds no floating-point number")

    def scalar(tensors: Mapping[str, Any]) -> jax.Array:
        with users_code("the function"):
            out = fn(structure.tree({**fixed, **tensors}))
        if getattr(out, "shape", None) != ():
            found = getattr(out, "shape", type(out).__name__)
            raise InputError(f"the function must return one real number, not {found}")
        return out

    with _full_origins():
        with layer_scopes():
            step = jax.jit(jax.value_and_grad(scalar)).trace(free)
        compiled, compiling = timed(step.lower().compile)

        def repeat(count: int) -> None:
            running = None
            for _ in range(count):
                running, _ = compiled(free), jax.block_until_ready(running)
            jax.block_until_ready(running)

        facts = {
            "model": getattr(fn, "__name__", type(fn).__name__),
            "step": "value and gradient",
            "parameters": sum(value.size for value in free.values()),
            "compile_seconds": compiling,
        }
        devices = list(next(iter(free.values())).devices())
        return _measure(repeat, compiled, step.jaxpr.jaxpr, devices, seconds, facts)


def profile_trial(trial: Trial, name: str, seconds: float) -> NetworkProfile:
    """Of a whole training step, with the optimiser's update."""
    stepper, batch = trial.stepper, trial.stepper.first_batch()
    with _full_origins(), layer_scopes():
        compiled, compiling = timed(stepper.lowered_step(batch).compile)
        facts = {"model": name, "step": "training", **trial.facts, "compile_seconds": compiling}
        devices = list(stepper.mesh.devices.flat)
        repeat = stepper.contenders(batch)["step"]
        return _measure(repeat, compiled, trial.plain_gradient(), devices, seconds, facts)


def _measure(
    repeat: Contender,
    compiled: jax.stages.Compiled,
    jaxpr: Any,
    devices: list[Any],
    seconds: float,
    facts: Mapping[str, Any],
) -> NetworkProfile:
    """The trace gives each part's share, and a run without the profiler the step's time."""
    sources = origins(compiled.as_text() or "")
    with keep_freed_memory():
        timing = time_contenders({"step": repeat}, seconds=seconds, rounds=5, pin=False)["step"]
        count = int(np.clip(seconds / timing.median, 3, _MOST_TRACED_STEPS))
        spent, whole = traced(lambda: repeat(count), sources)
    ms, busy = 1e3 * timing.median, sum(spent.values())
    flops = flops_by_scope(jaxpr)
    scopes = {scope: dict.fromkeys(PHASES, 0.0) for scope in flops if scope != NO_SCOPE}
    lines: dict[tuple[str, int], dict[str, float]] = defaultdict(lambda: dict.fromkeys(PHASES, 0.0))
    for name, own in spent.items():
        scope, phase, line = sources[name]
        scopes.setdefault(scope, dict.fromkeys(PHASES, 0.0))[f"{phase}_ms"] += ms * own / whole
        if line:
            lines[line][f"{phase}_ms"] += ms * own / whole
    scopes[IDLE] = dict.fromkeys(PHASES, 0.0) | {"other_ms": ms * max(1 - busy / whole, 0.0)}

    on_cpu, memory = devices[0].platform == "cpu", compiled.memory_analysis()
    rate = sum(flops.values()) / timing.median
    peak = max(peak_rate(devices, facts.get("precision", "float32")), rate)
    return NetworkProfile(
        {
            **facts,
            "device": devices[0].device_kind,
            "step_ms": ms,
            "spread": timing.spread,
            "traced_step_ms": 1e3 * whole / count,
            "traced_operations_ms": 1e3 * busy / count,
            "flops": sum(flops.values()),
            "flops_per_second": rate,
            "peak_flops_per_second": peak,
            "peak_memory_bytes": _peak_bytes(memory) * (len(devices) if on_cpu else 1),
            "scopes": [
                {"scope": s, **own, "flops": flops.get(s, 0.0)} for s, own in scopes.items()
            ],
            "lines": [
                {
                    "line": f"{Path(file).name}:{n}",
                    "code": linecache.getline(file, n).strip(),
                    **own,
                }
                for (file, n), own in lines.items()
            ],
        }
    )


def _peak_bytes(memory: Any) -> int:
    """Of one device, as XLA plans it: inputs, outputs that do not reuse them, and scratch."""
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return int(held - memory.alias_size_in_bytes)


@contextmanager
def _full_origins() -> Iterator[None]:
    """Keep stacks deep enough to leave a library, and take no cached program with other lines."""
    wanted = {
        "jax_traceback_in_locations_limit": -1,
        "jax_compilation_cache_include_metadata_in_key": True,
    }
    before = {name: jax.config.values[name] for name in wanted}
    try:
        for name, value in wanted.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
