"""The public name of the NumPyro model that every formula becomes."""

from pullback.regression.model import Regression

__all__ = ["Regression"]
