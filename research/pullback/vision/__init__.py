"""A trained image classifier at work: published weights, prediction and evaluation."""
