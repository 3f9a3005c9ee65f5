"""Every kind of term that is written as a call, by its name."""

from pullback.regression.terms.smooths import Smooth

TERMS = {"s": Smooth}
