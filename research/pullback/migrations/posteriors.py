"""The format of posterior.json, whose entries a fit's fit.json holds too."""

from pullback.migrations.format import Document, Format


def posterior_1_to_2(posterior: Document) -> Document:
    """The sampler did not reparameterise, and nothing was kept of the model."""
    settings = {"reparameterize": False, **posterior["settings"]}
    return {"labels": {}, "clues": {}, "fingerprint": None} | posterior | {"settings": settings}


def posterior_2_to_3(posterior: Document) -> Document:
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


POSTERIOR = Format(posterior_1_to_2, posterior_2_to_3)
