"""Measure a density's gradient on every engine, and check that they agree."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pullback.agreement import compare
from pullback.bayes.model.bound import BoundModel
from pullback.bayes.model.density import Density, as_density
from pullback.bayes.verify.as_written import AsWritten
from pullback.errors import InputError
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.graph import Stage
from pullback.measure.breakdown.parts import FALLBACK_STAGE, in_microseconds, looped, time_parts
from pullback.measure.breakdown.result import Profile
from pullback.measure.breakdown.xla import XlaGradient
from pullback.measure.timer import Contender, time_contenders, timed
from pullback.native.host import NO_CPU, cpu_device
from pullback.native.precision import in_precision

PROBES = 16
_EPSILON = float(np.finfo(np.float64).eps)


def profile(
    density: Density | BoundModel,
    *,
    points: Any = None,
    seconds: float = 0.5,
    seed: int = 0,
    listing: bool = False,
) -> Profile:
    """Time one gradient, whole and by stage, line, site and instruction, beside NumPyro's.

    `points` are rows of unconstrained vectors; by default 16 seeded ones in the support.
    `seconds` is spent on each whole gradient, and a tenth of it on each part.
    """
    density = as_density(density, "profile")
    if not density.size:
        raise InputError("the model has no latent site, so there is no gradient to profile")
    probes = _probe_points(density, seed) if points is None else _checked(density, points)
    first = timed(lambda: density.interpreted(probes[0]))[1]
    contenders = {
        "interpreter": looped(Interpreter(density.program), probes),
        "interpreter_call": _per_call(density.interpreted, probes),
    }
    fastest, compile_seconds = timed(density.native)
    if compiled := not isinstance(fastest, Interpreter):
        contenders["compiled"] = looped(fastest, probes)
    with in_precision(), jax.default_device(cpu := cpu_device()):
        xla = XlaGradient(density, probes)
        agreement = _agreement(density, [density.interpreted, fastest.run], xla, probes)
        contenders |= {"xla": xla.in_loop, "xla_call": xla.per_call}
        timings = time_contenders(contenders, seconds=seconds)

    whole = in_microseconds(timings["interpreter"])
    parts = time_parts(density, probes, seconds / 10, whole["us"])
    facts = density.facts()
    as_compiled = in_microseconds(timings["compiled"]) if compiled else {}
    return Profile(
        {
            "model": getattr(density.model, "__name__", type(density.model).__name__),
            **facts,
            "interpreter_us": whole["us"],
            "interpreter_spread": whole["spread"],
            **{
                f"{name}_{key}": number
                for name in ("interpreter_call", "xla", "xla_call")
                for key, number in in_microseconds(timings[name]).items()
            },
            "speedup": 1e6 * timings["xla"].median / whole["us"],
            "compiled_us": as_compiled.get("us"),
            "compiled_spread": as_compiled.get("spread"),
            "compiled_speedup": 1e6 * timings["xla"].median / as_compiled["us"]
            if compiled
            else None,
            "compile_seconds": compile_seconds if compiled else None,
            "value_only_us": parts["value_only"]["us"],
            "value_only_spread": parts["value_only"]["spread"],
            "first_gradient_seconds": facts["lower_seconds"] + first,
            "xla_initialize_seconds": xla.initialize_seconds,
            "xla_compile_seconds": xla.compile_seconds,
            **agreement,
            "stages": _stages(parts),
            "lines": parts["line"],
            "rewrites": parts["rewrites"],
            "sites": parts["site"],
            "kinds": parts["kind"],
            "points": len(probes),
            "rounds": len(timings["xla"].samples),
            "core": timings["xla"].core,
            "jax": jax.__version__,
            "notes": xla.notes if cpu else [*xla.notes, f"XLA was not timed on a CPU: {NO_CPU}."],
            "listing": str(density.program) if listing else None,
        }
    )


def _per_call(function: Callable[[np.ndarray], Any], points: np.ndarray) -> Contender:
    rows = list(points)

    def contender(count: int) -> None:
        for x in itertools.islice(itertools.cycle(rows), count):
            function(x)

    return contender


def _stages(parts: dict[str, Any]) -> list[dict[str, Any]]:
    measured = {row["stage"]: row for row in parts["stage"]}

    def row(name: str, us: float, how: str, spread: float | None = None) -> dict[str, Any]:
        return {"stage": name, "us": us, "spread": spread, "how": how}

    def timed_row(stage: Stage | str, remark: str = "") -> dict[str, Any]:
        name = stage if isinstance(stage, str) else stage.value
        if found := measured.get(name):
            return row(name, found["us"], "measured" + remark, found["spread"])
        return row(name, 0.0, "none" + remark)

    clearing = f"; the whole arena would take {parts['clearing_us']:.2f} µs"
    return [
        timed_row(Stage.CONSTRAIN),
        row("arena allocation", 0.0, f"reused; a new one takes {parts['allocating_us']:.2f} µs"),
        timed_row(Stage.FORWARD),
        timed_row(Stage.GUARD, f"; input check ({parts['input_check_us']:.2f} µs) is in rest"),
        timed_row(Stage.CLEAR, clearing),
        timed_row(Stage.BACKWARD),
        timed_row(FALLBACK_STAGE),
        timed_row(Stage.CHAIN),
        row("rest", parts["copies_us"], "measured: the call, and copying in and out"),
    ]


def _agreement(
    density: Density, engines: Sequence[Callable[..., Any]], xla: XlaGradient, points: np.ndarray
) -> dict[str, Any]:
    """The largest differences where XLA has a number, and whether rounding explains them all."""
    traced, comparisons, finite = density.source.traced, [], True
    trials = AsWritten(density.source.traced, density.keys).trials
    for x in points:
        expected = xla.evaluate(point := traced.split(x))
        finite &= math.isfinite(expected[0]) and bool(np.isfinite(traced.join(expected[1])).all())
        for value, gradient in (engine(x) for engine in engines):
            found = value, traced.split(gradient)
            comparisons += compare(found, expected, xla.evaluate, point, _EPSILON, trials)

    def largest(of_value: bool) -> float | None:
        own = (each.difference for each in comparisons if (each.tensor is None) == of_value)
        return max((difference for difference in own if difference is not None), default=None)

    return {
        "value_difference": largest(of_value=True),
        "gradient_difference": largest(of_value=False),
        "xla_is_finite": finite,
        "passed": all(each.agrees for each in comparisons),
    }


def _usable(density: Density, x: np.ndarray) -> bool:
    value, gradient = density.interpreted(x)
    return math.isfinite(value) and bool(np.isfinite(gradient).all())


def _probe_points(density: Density, seed: int) -> np.ndarray:
    rng, found = np.random.default_rng(seed), []
    for radius in (2.0, 0.5, 0.1):
        for _ in range(20 * PROBES):
            x = rng.uniform(-radius, radius, density.size)
            found += [x] if _usable(density, x) else []
            if len(found) == PROBES:
                return np.array(found)
    if not found:
        raise InputError(
            f"no random point has a finite gradient. {density.explain(x)} Correct the model, or "
            "pass points to pb.profile."
        )
    return np.array(found)


def _checked(density: Density, points: Any) -> np.ndarray:
    probes = np.array(points, np.float64, order="C")
    if probes.ndim != 2 or probes.shape[1] != density.size or not len(probes):
        raise InputError(f"points must have shape (count, {density.size}), not {probes.shape}")
    for number, x in enumerate(probes):
        if not _usable(density, x):
            raise InputError(f"point {number} cannot be used. {density.explain(x)}")
    return probes
