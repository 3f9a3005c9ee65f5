import os
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from . import turn

ROOT = Path(__file__).parents[1]
TURN = turn.current()

# Trainer tests split batches over two devices on any machine.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Processes that tests start must find this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(ROOT / "research"), os.environ.get("PYTHONPATH")])
)


def pytest_addoption(parser):
    parser.addoption("--poison", action="store_true", help="run programs in poisoned memory")


def pytest_make_parametrize_id(val, argname):
    """Bytes make unreadable names, and gzip's hold the time, on which parallel workers differ."""
    return argname if isinstance(val, bytes) else None


def pytest_report_header():
    return f"PULLBACK_TURN={TURN.number}"


def pytest_terminal_summary(terminalreporter, exitstatus):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:  # a quiet run has no header
        terminalreporter.write_line(f"PULLBACK_TURN={TURN.number} chooses the same cases again")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lists = defaultdict(list)
    for item in items:
        if not TURN.has_slow_tests_of(item.path.name):
            item.add_marker("other_half")
        peer = item.get_closest_marker("peer")
        if peer or item.get_closest_marker("exhaustive"):
            extra = "".join(peer.args) if peer else "exhaustive"
            if extra not in turn.EXTRAS:
                raise pytest.UsageError(f"{item.nodeid} must name its peer, one of turn.EXTRAS")
            if extra == TURN.extra:
                item.add_marker("in_turn")
        elif mark := item.get_closest_marker("one_in"):
            lists[item.function, mark.args[0]].append(item)
    for (_, one_in), cases in lists.items():
        for item in set(cases).difference(TURN.share(cases, one_in)):
            item.add_marker("exhaustive" if item.get_closest_marker("slow") else "slow")


@pytest.fixture
def cli():
    """Run `pullback ARGS...` in this process. A traceback fails the test."""
    from pullback.cli.main import main

    return lambda *args: CliRunner().invoke(main, [str(a) for a in args], catch_exceptions=False)


@pytest.fixture(scope="session")
def reference_data():
    """The folder of benchmark and reference data."""
    if not os.environ.get("PULLBACK_DATA"):
        pytest.skip("PULLBACK_DATA is not set")
    return Path(os.environ["PULLBACK_DATA"]).absolute()


@pytest.fixture(autouse=True, scope="session")
def verified_graphs():
    """Every graph that any test lowers is verified after each pass."""
    from pullback.ir.build import Builder

    from .graphs import verify

    with mock.patch.object(Builder, "after_pass", lambda self, name, roots: verify(roots)):
        yield


@pytest.fixture(autouse=True, scope="session")
def checked_padding():
    """No program that any test builds or compiles lets a whole vector overrun a number."""
    from pullback.ir.backends.compiled import plan
    from pullback.ir.codegen import layout

    from .poison import check_padding

    def checked(body):
        check_padding(body)
        return body

    pool, with_shards = layout.pool, plan.with_shards
    with (
        mock.patch.object(layout, "pool", lambda body, kept: pool(checked(body), kept)),
        mock.patch.object(plan, "with_shards", lambda body: checked(with_shards(body))),
    ):
        yield


@pytest.fixture(autouse=True)
def poisoned_memory(request):
    from .poison import poisoned

    with poisoned() if request.config.getoption("poison") else nullcontext():
        yield
