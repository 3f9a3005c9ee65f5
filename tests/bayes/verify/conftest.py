"""Faults to plant in Pullback, each of a kind that a check is meant to catch."""

import dataclasses

import numpy as np
import pytest

from pullback.ir.backends.compiled import executable
from pullback.ir.transforms import differentiate


@pytest.fixture
def wrong_kernel(monkeypatch):
    """In the compiled tier, a sorted gather writes each row one cell too far."""
    right = executable.encode

    def encode(body, address):
        rows = right(body, address)
        rows[0, 2] += 8 * (body[0].kernel == "repeat_runs")
        return rows

    monkeypatch.setattr(executable, "encode", encode)


@pytest.fixture
def wrong_rewrite(monkeypatch):
    """Sufficient statistics weigh every long term 1% too much."""
    right = differentiate.sufficient_statistics

    def sufficient_statistics(f, objective):
        summands = [
            dataclasses.replace(each, weights=each.weights * np.where(each.node.size > 99, 1.01, 1))
            for each in objective.summands
        ]
        return right(f, dataclasses.replace(objective, summands=summands))

    monkeypatch.setattr(differentiate, "sufficient_statistics", sufficient_statistics)
