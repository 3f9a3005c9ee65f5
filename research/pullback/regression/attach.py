"""A fit's link to its NumPyro model: made when it is fitted, and again from the table later."""

from pullback.bayes.mcmc.sample import run_sampler
from pullback.bayes.posterior.fitted import Fitted
from pullback.bayes.posterior.result import Posterior
from pullback.data.tables.table import Table
from pullback.regression.build import Specification
from pullback.regression.layout import Layout
from pullback.regression.legacy import draws as old_draws
from pullback.regression.legacy.layouts import OldLayout
from pullback.regression.reported import Draws


def reopened(
    layout: Layout, table: Table, posterior: Posterior, latent: Draws
) -> tuple[Specification, Draws]:
    """A stored fit's model, and the draws of its sites. Another table is refused."""
    if isinstance(layout, OldLayout):
        return old_draws.reopened(layout, table, posterior, latent)
    return Specification.of_fit(layout, table, layout.given_priors), latent


def fitted(spec: Specification, latent: Draws, posterior: Posterior) -> Fitted:
    """The lowered model with the draws of all its latent sites."""
    density, latent = spec.density, spec.with_effects(latent, posterior.draws)
    latent = {name: latent[name] for name in density.sites}

    def row_name(row: int) -> str:
        return spec.design.where(row).rpartition(", ")[2]

    response = spec.layout.formula.partition("~")[0].partition("|")[0].strip()
    settings = posterior.settings
    return Fitted(density, latent, settings, run_sampler, row_name, spec.in_user_units, response)
