"""The format of a fit's fit.json. `regression/legacy/` knows what the draws of older ones mean."""

from pullback.migrations.format import Document, Format
from pullback.migrations.posteriors import posterior_1_to_2, posterior_2_to_3

# The first release's families: the link of each, and its parameters beside the mean.
_FIRST_FAMILIES = {
    "gaussian": ("identity", ["sigma"]),
    "bernoulli": ("logit", []),
    "binomial": ("logit", []),
    "poisson": ("log", []),
    "negative_binomial": ("log", ["shape"]),
}


def _fit_1_to_2(fit: Document) -> Document:
    """Only the mean had a predictor, and its link was the family's default."""
    layout = dict(fit["layout"])
    link, scalars = _FIRST_FAMILIES[layout["family"]]
    mean = {"link": link} | {key: layout.pop(key) for key in ("coefficients", "groups")}
    layout |= {"link": link, "predictors": {"mu": mean}, "scalars": list(scalars), "format1": True}
    return posterior_1_to_2(fit) | {"layout": layout}


def _fit_2_to_3(fit: Document) -> Document:
    """Format 3 has checksums of the table, and other latent sites. Both need the table.

    So a fit keeps the sites that it has, and records which format they are of.
    """
    layout = dict(fit["layout"])
    layout["made_in_format"] = 1 if layout.pop("format1") else 2
    return posterior_2_to_3(fit) | {"layout": layout}


FIT = Format(_fit_1_to_2, _fit_2_to_3)
