"""Every family, by name."""

from pullback.regression.families import categories, continuous, counts, delays, zeros

FAMILIES = {
    family.name: family
    for family in (
        continuous.GAUSSIAN,
        continuous.STUDENT,
        continuous.LOGNORMAL,
        continuous.GAMMA,
        continuous.WEIBULL,
        continuous.EXPONENTIAL,
        delays.SHIFTED_LOGNORMAL,
        delays.EXGAUSSIAN,
        continuous.BETA,
        counts.BERNOULLI,
        counts.BINOMIAL,
        counts.BETA_BINOMIAL,
        counts.POISSON,
        counts.NEGATIVE_BINOMIAL,
        *zeros.WITH_ZEROS,
        categories.CUMULATIVE,
        categories.CATEGORICAL,
    )
}
