"""From a NumPyro model to its log density and gradient."""
