"""From a NumPyro model to a jaxpr, with abstract values only, so that nothing is compiled."""
