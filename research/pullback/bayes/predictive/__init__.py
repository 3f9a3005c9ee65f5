"""Draws from a model at given values of its parameters, on the fitted data or on new."""
