"""The formats of posterior.json, and of a fit's fit.json, which holds the same entries and more.

`regression/legacy/` knows what the draws of older fits mean.
"""

import copy
import re

from pullback.migrations.format import Document, Format

# The first release's families: the link of each, and its parameters beside the mean.
_FIRST_FAMILIES = {
    "gaussian": ("identity", ["sigma"]),
    "bernoulli": ("logit", []),
    "binomial": ("logit", []),
    "poisson": ("log", []),
    "negative_binomial": ("log", ["shape"]),
}
# In format 3, gr(cor=FALSE) meant ||, and a column that was to equal a date had labels' checksums.
_UNCORRELATED = re.compile(r"\|+(\s*gr\s*\([^()]*?(?:cor\s*=|,)\s*)(?:FALSE|False|F|0)(?=\s*[,)])")
_EQUALS_DATE = re.compile(r"""(`[^`]*`|[\w.]+)\s*(?:[=!]=|%in%\s*c\()\s*["']\d{4}[-/.]\d+[-/.]""")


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


def _fit_3_to_4(fit: Document) -> Document:
    """Some terms had another meaning, which the fit now states."""
    layout = copy.deepcopy(fit["layout"])
    factors, predictors = layout["state"].get("factors", {}), layout["predictors"]
    parts = [name.removeprefix(f"{k}_") for k, own in predictors.items() for name in own["parts"]]
    for key, learnt in list(factors.items()):
        if key.startswith("gp(") and "span" in learnt:
            # Its frequencies were evenly spaced, and all its curves had the span of all the rows.
            learnt.setdefault("crowded", 0)
            learnt["spans"] = dict.fromkeys(parts, learnt["span"])
        elif key.startswith("mo("):
            # Its steps were not centred, and its products were margins of the plain terms.
            learnt |= {"centred": False, "apart": False}
        elif key.startswith("dates of "):
            factors[key.replace("dates of", "column", 1)] = factors.pop(key)
    if not any("correlated" in group for own in predictors.values() for group in own["groups"]):
        layout["formula"] = _UNCORRELATED.sub(r"||\1TRUE", layout["formula"])
    for name in _EQUALS_DATE.findall(layout["formula"]):
        layout.get("checksums", {}).pop(name.strip("`"), None)
    return fit | {"layout": layout}


FIT = Format(_fit_1_to_2, _fit_2_to_3, _fit_3_to_4)
SAMPLING = Format()  # a checkpoint of NUTS
