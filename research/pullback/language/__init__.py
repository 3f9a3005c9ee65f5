"""A trained decoder at work: opening it, generating from it and exporting it."""
