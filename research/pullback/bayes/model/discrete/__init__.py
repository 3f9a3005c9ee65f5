"""Discrete latent sites, summed out of the joint density and drawn given the continuous ones.

Each element of such a site is one variable. `dependence` proves which variables each element of a
term reads, `tables` evaluates the terms at every combination of those, `elimination` and `schedule`
plan the sum, and `contraction` carries it out as plain JAX code. `conditionals` draws the variables
and gives each observation's log likelihood. `marginal` joins them.
"""
