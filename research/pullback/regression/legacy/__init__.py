"""What the draws of fits from earlier versions mean. `migrations/fits.py` updates their files."""
