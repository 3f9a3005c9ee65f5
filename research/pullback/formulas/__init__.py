"""From an lme4 formula and a table to a mixed model, and from its draws to predictions."""
