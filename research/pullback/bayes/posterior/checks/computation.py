"""Whether the draws are those of the model: the sampler's diagnostics, and NumPyro's density."""

from pullback.bayes.posterior.checks.report import Finding, Section
from pullback.bayes.posterior.draws import evenly
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.method import Method
from pullback.bayes.verify.by_numpyro import POINTS, compare_with_numpyro, objections
from pullback.native.resources import usable_cores


def sampler(method: Method, warnings: list[str]) -> Section:
    summary = " ".join([method.description(), *method.notes])
    return Section(summary, [Finding(text) for text in warnings])


def density(fitted: Fitted) -> Section:
    """The model's fastest program, beside NumPyro's own density as the caller would run it."""
    points = fitted.model.points(evenly(fitted.latent, POINTS))
    gradients = fitted.method.facts().get("gradients") or 1
    program = fitted.density.native(gradients=gradients, threads=usable_cores())
    comparisons = compare_with_numpyro(fitted.density, points, program)
    gap = max(each.difference or 0.0 for each in comparisons)
    summary = (
        f"At {len(points)} of the draws, no term of the log density differs from NumPyro's own, "
        f"in {comparisons[0].precision}, by more than {gap:.1e} of its size."
    )
    return Section(summary, [Finding(text) for text in objections(comparisons)])
