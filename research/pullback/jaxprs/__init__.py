"""Reading JAX's traced programs: an interpreter, raised precision, and where a NaN comes from."""
