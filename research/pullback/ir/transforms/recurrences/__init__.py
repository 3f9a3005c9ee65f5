"""Faster ways to run the kinds of `scan` that people write."""
