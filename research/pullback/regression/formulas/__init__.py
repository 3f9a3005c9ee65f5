"""The formula language of R, lme4 and brms: its grammar, its terms and their design matrices."""
