"""The formats of posterior.json, and of a fit's fit.json, which holds the same entries and more.

`regression/legacy/` knows what the draws of older fits mean.
"""

from pullback.migrations.format import Document, Format

# The first release's families: the link of each, and its parameters beside the mean.
_FIRST_FAMILIES = {
    "gaussian": ("identity", ["sigma"]),
    "bernoulli": ("logit", []),
    "binomial": ("logit", []),
    "poisson": ("log", []),
    "negative_binomial": ("log", ["shape"]),
}


def _posterior_1_to_2(posterior: Document) -> Document:
    """The sampler did not reparameterise, and nothing was kept of the model."""
    settings = {"reparameterize": False, **posterior["settings"]}
    return {"labels": {}, "clues": {}, "fingerprint": None} | posterior | {"settings": settings}


def _posterior_2_to_3(posterior: Document) -> Document:
    """NUTS was the only method, and the fingerprint was the log density at two fixed points."""
    document = dict(posterior)
    moved = ("settings", "gradients", "seconds", "seed", "notes")
    record = {key: document.pop(key) for key in moved} | {"interrupted": document["interrupted"]}
    found = dict(document.pop("clues"))
    record["derived"], found["boundary"] = found.pop("derived", []), found.pop("wall", None)
    log_densities = document["fingerprint"]
    return document | {
        "method": "sample",
        "record": record | {"model_diagnostics": found},
        "fingerprint": {"fixed_points": log_densities} if log_densities else {},
    }


POSTERIOR = Format(_posterior_1_to_2, _posterior_2_to_3)


def _fit_1_to_2(fit: Document) -> Document:
    """Only the mean had a predictor, and its link was the family's default."""
    layout = dict(fit["layout"])
    link, scalars = _FIRST_FAMILIES[layout["family"]]
    mean = {"link": link} | {key: layout.pop(key) for key in ("coefficients", "groups")}
    layout |= {"link": link, "predictors": {"mu": mean}, "scalars": list(scalars), "format1": True}
    return _posterior_1_to_2(fit) | {"layout": layout}


def _fit_2_to_3(fit: Document) -> Document:
    """Format 3 has checksums of the table, and other latent sites. Both need the table.

    So a fit keeps the sites that it has, and records which format they are of.
    """
    layout = dict(fit["layout"])
    layout["made_in_format"] = 1 if layout.pop("format1") else 2
    predictors = layout["predictors"] = {k: dict(v) for k, v in layout["predictors"].items()}
    for own in predictors.values():
        own["parts"] = {name: [f"sds({name})"] for name in own.pop("smooths", [])}
    return _posterior_2_to_3(fit) | {"layout": layout}


FIT = Format(_fit_1_to_2, _fit_2_to_3)
SAMPLING = Format()  # a checkpoint of NUTS
