"""A request too large for memory is refused before it is made."""

import numpy as np
import psutil
import pytest
from numpyro import factor
from tests.reference import free

import pullback as pb
from pullback.native import resources


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux has these limits")
@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_limit_on_the_process_counts(kind, field):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), field) + 2 * 10**8, before[1]))
    try:
        resources.require_memory(1e8, "a little", "")
        with pytest.raises(pb.InputError, match=r"draws would take 0.3 GB .* 0.2 GB are .* Thin"):
            resources.require_memory(3e8, "the draws", "Thin them.")
    finally:
        process.rlimit(kind, before)


def test_an_array_that_would_not_fit_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(resources, "available_bytes", lambda: 10**9)
    x = np.linspace(0, 1, 11_000)
    with pytest.raises(pb.InputError, match=r"'y' .* \(11000, 11000\) at test_memory.* 1.0 GB"):
        pb.lower(lambda: factor("y", -((x[:, None] - free("b") * x) ** 2).sum()))


def test_a_model_that_runs_out_of_memory_by_itself():
    with pytest.raises(pb.InputError, match=r"ran out of memory .*shape"):
        pb.lower(lambda: factor("y", free("b") * np.zeros((10**8, 10**8))))
