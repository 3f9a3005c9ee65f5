"""What all native code shares: caches of machine code, the vector type, XLA's foreign calls."""
