"""What the draws of older fits mean. `migrations/posteriors.py` updates their files."""
