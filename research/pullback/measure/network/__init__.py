"""Where the time of a compiled JAX function goes, by named scope and by source line."""
