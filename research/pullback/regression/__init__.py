"""Bayesian regression: from a formula and a table to a model, its draws and its predictions."""
