"""`pullback check`: the checks of whatever Bayesian result a folder holds."""

from typing import Any

from pullback.bayes.posterior.checks.report import Check
from pullback.errors import InputError
from pullback.runs.load import load


def check_run(path: str, table: str | None, **options: Any) -> Check:
    """`table` is a fit's, and stands in for the file that a run's config names."""
    result = load(path, table=table)
    if not hasattr(result, "check"):
        raise InputError(
            f"{path} holds no posterior or fit. check takes a sample or fit run; a network's "
            "gradient is checked by `pullback gradcheck`."
        )
    return result.check(**options)
