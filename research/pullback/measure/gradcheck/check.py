"""`pb.gradcheck`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from pullback.agreement import Tensors, compare
from pullback.errors import InputError
from pullback.measure.gradcheck.coverage import probe_objective
from pullback.measure.gradcheck.culprits import Diagnosis, find_nan_in
from pullback.measure.gradcheck.objective import Implementations, Objective, of_function
from pullback.measure.gradcheck.probes import ALL, Method, Probe
from pullback.measure.gradcheck.problem import scalar_loss
from pullback.measure.gradcheck.result import GradCheck
from pullback.settings import Section, validated
from pullback.train.model import Model
from pullback.train.problem import Problem

_METHODS = {"float64": Method(4, 1e-5, None), "float32": Method(3, 0.05, 1e-2)}
_LOSES_DIGITS = (
    "As the model is written, and as XLA and NumPyro compute it, the density {} at this point. "
    "The engine rewrites it, and the verdict rests on central differences of the engine's value."
)
_JOINTLY = (
    "With over a million parameters, the tensors were probed together, along a few directions. "
    "Give `probes` to probe each by itself."
)


class Options(Section):
    precision: Literal["float64", "float32"] = "float64"
    probes: int | None = Field(None, ge=1)
    tolerance: float | None = Field(None, gt=0)
    seed: int = Field(0, ge=0)
    verbose: bool = False


def gradcheck(
    fn: Any,
    params: Any = None,
    *,
    precision: str = "float64",
    probes: int | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> GradCheck:
    """Compare a gradient with central differences, and say where it is wrong.

    Each `custom_vjp`, `custom_jvp` and foreign primitive is also checked by itself. For a lowered
    model, the interpreter, the compiled program and XLA are also compared with each other.

    Args:
        fn: A scalar JAX function of `params`, a lowered model, or a `Problem`, which is checked on
            a few training examples. Of `(loss, aux)`, or a dict with "loss", the loss is checked.
        params: Any pytree. It is optional for a lowered model, where it is an unconstrained point,
            and for a problem, which has its first parameters.
        precision: "float64" raises the function to that precision and tries several steps.
            "float32" is the classic quick check, with a step of 0.01.
        probes: How many random entries of each tensor to test. By default 4 and a random
            direction, or 3 in float32.
        tolerance: The largest error allowed, relative to the RMS of the tensor's gradient. By
            default 1e-5, or 5% in float32.
        seed: Chooses the entries, and the point of a lowered model.
        verbose: Print every probe, and not only each tensor's worst.

    Returns:
        The verdict as `passed`, and the wrong rules or `stop_gradient`s as `culprits`.

    Examples:
        >>> check = pb.gradcheck(lambda w: jnp.sum(w * jax.lax.stop_gradient(w)), jnp.ones(3))
        >>> print(check.passed, check.culprits[0].text)
    """
    given = {"precision": precision, "probes": probes, "tolerance": tolerance, "seed": seed}
    options = validated(Options, given | {"verbose": verbose}, "gradcheck")
    if isinstance(fn, Problem):
        fn, params = scalar_loss(Model(fn, seed), params)
    return check_targets({getattr(fn, "__name__", "function"): (fn, params)}, options)


def check_targets(targets: Mapping[str, tuple[Any, Any]], options: Options) -> GradCheck:
    """Check labelled targets, each with its parameters, and give one verdict for them all.

    A target is a function, a Density or `Implementations`. Each gradient is compared with central
    differences, and each implementation of a target with its reference, in value and gradient.
    """
    usual = _METHODS[options.precision]
    entries, tolerance = options.probes or usual.entries, options.tolerance or usual.tolerance
    method = Method(entries, tolerance, usual.step, jointly=not options.probes)
    check = GradCheck(options.precision, method, options.verbose)
    for label, (target, params) in targets.items():
        objectives = _objectives(label, target, params, options, check.notes)
        _check_implementations(objectives, options.seed, check)
        if isinstance(target, Implementations):
            check.coverage |= target.coverage
            if target.also:
                objectives = _objectives(label, target.also, params, options, check.notes)
                _check_implementations(objectives, options.seed, check)
        if _is_density(target):
            from pullback.measure.gradcheck.density import add_numpyros_terms

            add_numpyros_terms(target, objectives["XLA"].point, check)
    if options.precision == "float32" and any(_is_density(f) for f, _ in targets.values()):
        check.notes.append(
            "A density is always float64; only the step and tolerance are float32's."
        )
    return check


def _check_implementations(
    objectives: Mapping[str, Objective], seed: int, check: GradCheck
) -> None:
    """Add to `check` what these objectives of one function show. The first is the reference."""
    first, reference = next(iter(objectives.items()))
    point = reference.point
    expected = reference.evaluate(point)
    written = reference.as_written
    if not math.isfinite(expected[0]) and written and written.breaks_down(point):
        check.notes.append(_LOSES_DIGITS.format(f"is {expected[0]}"))
        others = {name: each for name, each in objectives.items() if not each.as_written}
        return _check_implementations(others, seed, check)
    if not math.isfinite(expected[0]):
        why = find_nan_in(reference.program, point).sentence() if reference.program else ""
        raise InputError(f"{first} is {expected[0]} at this point, so it has no gradient. {why}")
    gradients = {}
    for name, objective in objectives.items():
        value, gradient = found = expected if name == first else objective.evaluate(point)
        if name != first:
            epsilon = max(objective.epsilon, reference.epsilon)
            check.comparisons[name, first] = compare(
                found,
                expected,
                reference.evaluate,
                point,
                epsilon,
                written.trials if written else None,
            )
        if gradient and math.isfinite(value):
            gradients[name] = gradient
            check.probes[name] = probe_objective(objective, gradient, check.method, seed, name)
        if zero := [tensor for tensor, g in gradient.items() if tensor in point and not g.any()]:
            check.zero_gradients[name] = zero
        if objective.arithmetic.itemsize < np.dtype(check.precision).itemsize:
            check.notes.append(
                f"{name} computes partly in {objective.arithmetic}, which blunts the check. "
                "A callback, a kernel, an untraceable function or an operation on bits, as in "
                "some of JAX's special functions, keeps the types that it has."
            )
    if written:
        _excuse([name for name, each in objectives.items() if each.as_written], expected[1], check)
    for name in (name for name in gradients if name in check.probes):
        _diagnose(name, objectives[name], gradients[name], seed, check)


def _diagnose(
    name: str, objective: Objective, gradient: Tensors, seed: int, check: GradCheck
) -> None:
    def probe(held: Objective) -> list[Probe]:
        return probe_objective(held, gradient, check.method, seed, name)

    if any(each.tensor == ALL for each in check.probes[name]) and _JOINTLY not in check.notes:
        check.notes.append(_JOINTLY)
    if not objective.program:
        return
    diagnosis = Diagnosis(objective, gradient, check.method.tolerance, seed)
    diagnosis.check_rules(objective.recording, sample=True)
    check.probes[name] = diagnosis.explain(check.probes[name], probe)
    known = {each.text for each in check.culprits}
    check.culprits += [each for each in diagnosis.culprits if each.text not in known]
    check.notes += [note for note in diagnosis.notes if note not in check.notes]
    if zero := [t for t in check.zero_gradients.get(name, ()) if t not in check.why_zero]:
        check.why_zero |= diagnosis.zeros(zero)


def _excuse(written: Sequence[str], gradient: Tensors, check: GradCheck) -> None:
    """Drop the probes of `written` if only rounding, or a NaN, sets them apart from the engine."""
    own = [c for (_, other), found in check.comparisons.items() if other in written for c in found]
    has_nan = not all(np.isfinite(g).all() for g in gradient.values())
    differs = any((c.difference or 0.0) > check.method.tolerance for c in own)
    others = [p for name, probes in check.probes.items() if name not in written for p in probes]
    sound = all(c.agrees for c in own) and all(p.status != "wrong" for p in others)
    if sound and (has_nan or differs):
        for name in written:
            check.probes.pop(name, None)
        check.notes.append(_LOSES_DIGITS.format("has no gradient" if has_nan else "loses digits"))


def _is_density(function: Any) -> bool:
    """Told by its attributes, so that checking a plain function does not import NumPyro."""
    return hasattr(function, "sites") and hasattr(function, "value_and_grad")


def _objectives(
    label: str, function: Any, params: Any, options: Options, notes: list[str]
) -> dict[str, Objective]:
    if _is_density(function):
        from pullback.measure.gradcheck.density import density_objectives

        return density_objectives(function, params, options.seed, notes)
    if isinstance(function, Implementations):
        return {
            name: of_function(each, params, options.precision, name in function.value_only, True)
            for name, each in {**function.functions, **function.value_only}.items()
        }
    return {label: of_function(function, params, options.precision)}
