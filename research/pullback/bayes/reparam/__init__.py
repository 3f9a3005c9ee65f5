"""Coordinates that are easier to sample than the model's own, found from its graph.

One construction serves twice. Where the log density is quadratic in some effects u,

    log p = -u' Q u / 2 + b' u + ...,    Q = L D L',    u = Q^-1 b + L'^-1 D^-1/2 e,

and e is standard normal whatever the other parameters are, so `marginal` leaves it out of the
sampler. Where it is not, `centring` fits a quadratic during warm-up and has the sampler move e.
"""
