"""Quick answers from the peak of a density."""
