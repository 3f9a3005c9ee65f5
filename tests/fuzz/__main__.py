"""The command behind `make fuzz`."""

import contextlib
import signal
import sys
from pathlib import Path

import click

from . import campaign, compare, models


@click.group()
def main():
    """Compare Pullback with XLA on random NumPyro models."""


@main.command()
@click.option("--count", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--first", type=click.IntRange(0), default=0, help="The first seed.")
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    default=campaign.default_log,
    help="Where outcomes are kept. By default, a file for this version of the code.",
)
def run(count, first, log):
    """Check the seeds that have not passed yet, and print a summary of all."""
    seeds = range(first, first + count)
    click.echo(f"Outcomes are kept in {log}. After Ctrl-C, the same command continues.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        for outcome in campaign.run(seeds, log):
            if outcome.faults:
                click.echo(f"Seed {outcome.seed}: {outcome.faults[0]}")
                click.echo(f"  To repeat it: make fuzz FIRST={outcome.seed} COUNT=1")
            if (done := outcome.seed - first + 1) % 100 == 0:
                click.echo(f"{done:,} of {count:,}")
    outcomes = campaign.logged(seeds, log).values()
    click.echo(campaign.summary(outcomes))
    if len(outcomes) < count:
        sys.exit(f"Stopped with {count - len(outcomes):,} still to check.")
    sys.exit(any(outcome.faults for outcome in outcomes))


@main.command()
@click.argument("seed", type=click.IntRange(0))
def show(seed):
    """Print a seed's model and data, as a Python module."""
    click.echo(models.source(seed), nl=False)


@main.command()
@click.argument("seed", type=click.IntRange(0))
@click.argument("file", required=False, type=click.File())
def check(seed, file):
    """Check one seed in this process, or FILE, an edited copy of its module, in its place."""
    outcome = compare.check(seed, file and file.read())
    click.echo("\n".join(outcome.faults) or ("Skipped." if outcome.skipped else "All agree."))
    sys.exit(bool(outcome.faults))


if __name__ == "__main__":
    main()
