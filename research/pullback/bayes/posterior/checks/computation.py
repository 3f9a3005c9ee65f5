"""Whether the draws are those of the model: the sampler's diagnostics, and NumPyro's density."""

import jax
import numpy as np

from pullback.bayes.posterior.checks.report import Finding, Section
from pullback.bayes.posterior.fitted import Fitted, evenly
from pullback.bayes.posterior.nuts_run import NutsRun
from pullback.bayes.verify.by_numpyro import numpyro_log_density
from pullback.errors import InputError
from pullback.native.precision import in_precision

POINTS = 20
TOLERANCE = 1e-6  # relative; NumPyro may hold a model's constants in float32


def sampler(run: NutsRun, warnings: list[str]) -> Section:
    chains, draws = run.shape
    summary = (
        f"R-hat, effective sample sizes, tree depth and E-BFMI of {chains} × {draws:,} draws, "
        f"with {run.divergences:,} divergences."
    )
    return Section(summary, [Finding(text) for text in warnings])


def density(run: NutsRun, fitted: Fitted) -> Section:
    """The program that the sampler ran, beside NumPyro's own potential energy on XLA."""
    if not fitted.density.is_numpyros_potential:
        raise InputError("NumPyro's potential energy is another function for this model.")
    points = fitted.points(evenly(fitted.latent, POINTS))
    native = fitted.density.native(gradients=run.gradients or 1)
    ours = np.array([native.run(x)[0] for x in points])
    theirs = _by_numpyro(fitted, points)
    gap = np.abs(ours - theirs)
    section = Section(
        f"The log density differs from NumPyro's own by at most {gap.max():.1e} at {len(points)} "
        "of the draws."
    )
    if not np.all(gap <= TOLERANCE * (1 + np.abs(theirs))):
        section.findings.append(
            Finding(
                "The sampled density is not NumPyro's. If the model reads data from outside its "
                "arguments and those have changed, fit it again. Otherwise this is a fault in "
                "Pullback: use NumPyro's sampler for this model, and report it."
            )
        )
    return section


def _by_numpyro(fitted: Fitted, points: np.ndarray) -> np.ndarray:
    source = fitted.density.source
    log_density = numpyro_log_density(source, points[0])
    try:
        with in_precision():
            lowered = jax.jit(lambda x: log_density(source.traced.split(x))).lower(points[0])
    except Exception as error:  # the model's own code runs, under other handlers
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(f"NumPyro fails with {type(error).__name__}: {cause}.") from None
    compiled = lowered.compile({"xla_backend_optimization_level": 0})  # type: ignore[dict-item]
    with in_precision():
        return np.array([compiled(x) for x in points])
