"""A fit's link to its NumPyro model: made when it is fitted, and again from the table later."""

import numpy as np

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.model.density import Density, lower
from pullback.bayes.posterior.fitted import Drawn, Fitted, fingerprint, same_fingerprint
from pullback.bayes.posterior.result import Posterior
from pullback.data.tables.table import Table
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.regression.build import Problem
from pullback.regression.layout import Layout

MOST_ERRORS = 6.0  # Monte Carlo standard errors between two runs of one model


def fitted(problem: Problem, density: Density, posterior: Posterior, latent: Drawn) -> Fitted:
    """Without the `latent` draws, the sampler runs again from the same seed."""
    if not latent:
        notify("Sampling again, for the draws of the model's own sites.")
        again = run_sampler(density, posterior.settings, posterior.seed)
        latent = {name: again.draws[name].copy() for name in density.sites}
        again.draws = problem.in_user_units(again.draws)
        _check_agreement(problem, posterior, again)

    def row_name(row: int) -> str:
        return problem.design.where(row).rpartition(", ")[2]

    settings, response = posterior.settings, problem.layout.formula.partition("~")[0]
    response = response.partition("|")[0].strip()
    return Fitted(density, latent, settings, run_sampler, row_name, problem.in_user_units, response)


def rebuilt(layout: Layout, table: Table, posterior: Posterior) -> tuple[Problem, Density]:
    """The problem that a stored fit came from. Another table is refused."""
    problem = Problem(layout.formula, table, layout.family, layout.given_priors, layout.link)
    if layout.given_priors is None:  # not recorded: they are those that differ from the defaults
        given = {k: v for k, v in layout.priors.items() if problem.layout.priors.get(k, v) != v}
        problem = Problem(layout.formula, table, layout.family, given)
    density = lower(problem.model)
    same = (problem.layout.rows, problem.layout.parameters) == (layout.rows, layout.parameters)
    stored = posterior.fingerprint
    if not same or (stored and not same_fingerprint(stored, fingerprint(density))):
        raise _other_table(table)
    return problem, density


def _check_agreement(problem: Problem, stored: Posterior, again: Posterior) -> None:
    one, other = (run.summary(problem.layout.parameters) for run in (stored, again))
    error = np.hypot(one["mcse_mean"], other["mcse_mean"])
    if ((one["mean"] - other["mean"]).abs() > MOST_ERRORS * error).any():
        raise _other_table(problem.design.table)


def _other_table(table: Table) -> InputError:
    return InputError(f"The fit was made on other data than {table.name}, or on other rows of it.")
