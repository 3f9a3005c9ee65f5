import pytest

from pullback.native.xla_cache import cached_xla_programs


@pytest.fixture(autouse=True)
def shared_programs():
    """Most of these tests compile the same few steps."""
    with cached_xla_programs():
        yield
