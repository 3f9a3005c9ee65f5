"""What all native code shares: Numba's cache, the vector type and XLA's foreign calls."""
