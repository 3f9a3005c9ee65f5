"""The draws of today's model for a fit of format 1 or 2, and the proof that a table is its own.

Those formats have no checksums, but they have the log density at every draw. Today's model, built
from a table, gives the same only if that table is the one that was fitted.
"""

import numpy as np

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.posterior.draws import evenly, pooled
from pullback.bayes.posterior.result import Posterior
from pullback.data.tables.table import DataTable
from pullback.display.progress import notify
from pullback.regression.build import Specification, other_data
from pullback.regression.legacy.information import information
from pullback.regression.legacy.layouts import OldLayout
from pullback.regression.priors import vector_sites
from pullback.regression.reported import Coefficients, Scalar
from pullback.regression.terms.groups import Grouping
from pullback.regression.terms.smooths import Wiggle
from pullback.regression.terms.term import Draws

COMPARED_DRAWS = 15
ROUNDING, ROUNDED_PRIORS = 1e-4, 0.02  # how far the log densities may differ for each
MOST_ERRORS = 6.0  # Monte Carlo standard errors between two runs of one model


def reopened(
    layout: OldLayout, table: DataTable, posterior: Posterior, kept: Draws
) -> tuple[Specification, Draws]:
    """The fit's model and the draws of its sites. `kept` has those that its file held, if any."""
    spec, tolerance = Specification.of_fit(layout, table, layout.given_priors), ROUNDING
    if layout.made_in_format == 1:  # It has all priors to four digits, and not which were given.
        defaults = spec.layout.priors
        if given := {k: text for k, text in layout.priors.items() if defaults.get(k, text) != text}:
            spec, tolerance = Specification.of_fit(layout, table, given), ROUNDED_PRIORS
    latent = spec.with_effects(_sites(spec, posterior.draws) | kept, posterior.draws)
    if not latent.keys() >= spec.density.sites.keys():
        return spec, _sampled_again(spec, posterior)

    stored = {"log density": posterior.method.per_draw("log_density")}
    some = evenly({name: pooled(v) for name, v in (latent | stored).items()}, COMPARED_DRAWS)
    found, expected = _log_density(spec, some, layout.made_in_format), some["log density"]
    if not np.median(np.abs(found - expected) - 1e-9 * np.abs(expected)) <= tolerance:
        raise other_data(table, "Its draws have another log density on these rows.")
    return spec, latent


def _log_density(spec: Specification, draws: Draws, made_in_format: int) -> np.ndarray:
    """As that format had it, at each of the pooled draws."""
    density, model = spec.density, spec.model
    points = density.source.points({name: draws[name] for name in density.sites})
    total = np.array([density.value_and_grad(x)[0] for x in points])
    # An effect with sd s and information h was a site with sd sqrt(1 + s² h / 2), in place of 1.
    informed = information(model, made_in_format)
    for term in spec.reported:
        if isinstance(term, Grouping) and term.suffix in informed:
            s = np.linalg.diagonal(term.root(draws))[:, None]
            total -= np.log1p(s**2 * informed[term.suffix] / 2).sum(axis=(1, 2)) / 2
    if made_in_format == 1:  # A Gaussian response was in standard units too.
        total += len(model.response) * np.log(model.predictors["mu"].unit)
    return total


def _sites(spec: Specification, named: Draws) -> Draws:
    """The inverse of `in_user_units`, less the groups' effects and any horseshoe's scales."""
    draws: Draws = {}
    for term in spec.reported:
        match term:
            case Scalar(name, unit):
                draws[name] = named[name] / unit
            case Coefficients() if term.names or term.thresholds:
                draws |= _coefficient_sites(term, named)
            case Wiggle(name=name, suffix=suffix, unit=unit):
                draws[f"sds{suffix}"] = named[f"sds({name})"] / unit
                draws[f"w{suffix}"] = named[f"b({name})"] / named[f"sds({name})"][..., None]
            case Grouping(group=group, suffix=suffix, scaling=scaling, unit=unit):
                # Any square root of the covariance, scaled and made triangular, is diag(tau) L.
                upper = np.linalg.qr(scaling.redo(group.covariance_root(named).mT)).R
                root = upper.mT * np.where(np.linalg.diagonal(upper) < 0, -1, 1)[..., None, :]
                lengths = np.linalg.norm(root, axis=-1)
                draws |= {f"tau{suffix}": lengths / unit, f"L{suffix}": root / lengths[..., None]}
    for own in spec.model.predictors.values():
        vectors = {f"tau{grouping.suffix}": grouping.scale_priors for grouping in own.groupings}
        for name, priors in (vectors | {f"beta{own.suffix}": own.coefficient_priors}).items():
            draws |= {site: draws[name][..., k] for site, k in vector_sites(name, priors).items()}
    return draws


def _coefficient_sites(term: Coefficients, named: Draws) -> Draws:
    columns = [named[name] for name in term.names]
    if term.thresholds:
        columns.insert(0, np.zeros_like(named[term.thresholds[0]]))
    columns[0] = columns[0] - term.origin
    beta = term.scaling.redo(np.stack(columns, axis=-1)) / term.unit
    if not term.thresholds:
        return {term.site: beta}
    cuts = np.stack([named[name] for name in term.thresholds], axis=-1)
    return {"thresholds": cuts - beta[..., :1], term.site: beta[..., 1:]}


def _sampled_again(spec: Specification, stored: Posterior) -> Draws:
    """A large fit did not keep its horseshoe's scales. New draws must agree with its summary."""
    notify("Sampling again, for the draws of the horseshoe's scales.")
    again = run_sampler(spec.density, stored.settings, stored.seed)
    latent, again.draws = again.draws, spec.in_user_units(dict(again.draws))
    one, other = (run.summary(spec.layout.parameters) for run in (stored, again))
    error = np.hypot(one["mcse_mean"], other["mcse_mean"])
    if ((one["mean"] - other["mean"]).abs() > MOST_ERRORS * error).any():
        raise other_data(spec.design.table, "These rows give other estimates.")
    return latent
