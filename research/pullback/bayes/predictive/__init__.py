"""A model run again at constrained values: its terms row by row, and draws from it."""
