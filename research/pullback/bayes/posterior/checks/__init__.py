"""`check`: whether a fit can be trusted, and whether its model suits the data."""
