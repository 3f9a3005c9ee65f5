"""Posterior draws: their diagnostics, plots and files."""
