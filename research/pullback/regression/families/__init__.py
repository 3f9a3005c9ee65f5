"""The distributions of a regression's response, in brms's names and parameters."""
