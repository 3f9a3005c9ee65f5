"""NumPyro's inference classes on the native sampler. `pullback.infer` is their public name."""
