"""Sizes on both sides of every threshold in the code that a density passes through."""

import functools
import importlib
import pkgutil

PACKAGES = ("pullback.ir", "pullback.bayes.model", "pullback.bayes.reparam")
LARGEST = 2**16


@functools.cache
def thresholds():
    """The whole-number constants of their modules, so that a new limit is met without an edit."""
    found = set()
    for package in PACKAGES:
        for module in pkgutil.walk_packages(
            importlib.import_module(package).__path__, package + "."
        ):
            constants = vars(importlib.import_module(module.name)).items()
            found |= {value for name, value in constants if name.isupper() and type(value) is int}
    return sorted(value for value in found if 1 < value <= LARGEST)


def size(rng, low, high):
    """From `low` to `high`: beside a threshold or twice one, or anywhere on a log scale."""
    anywhere = int(low * ((high + 1) / low) ** rng.random())
    edges = [each * times for each in thresholds() for times in (1, 2)]
    # The nearest edge, so that a new threshold changes only the programs that lie near it.
    edge = min(edges, key=lambda each: max(each / anywhere, anywhere / each))
    beside = edge + int(rng.choice([-1, 0, 0, 1, 1, 7]))
    return beside if rng.random() < 0.7 and low <= beside <= high else anywhere
