"""Cross-validation: PSIS-LOO, K-fold, and the comparison of models by either."""
