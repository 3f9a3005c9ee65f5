"""`pullback check`."""

import click

from pullback.cli.output import emit, json_option
from pullback.native.xla_cache import cached_xla_programs


@click.command("check")
@click.argument("run")
@click.option("--data", metavar="CSV", help="The fit's table, if it is not where the run read it.")
@click.option(
    "--calibrate",
    type=int,
    default=0,
    metavar="N",
    help="Add simulation-based calibration with N refits, such as 200.",
)
@click.option("--seed", type=int, default=0, help="Of the simulated data.")
@json_option
@cached_xla_programs()
def command(run: str, data: str | None, calibrate: int, seed: int, as_json: bool) -> None:
    """Check a Bayesian run: its sampler, its fit to the data and its priors.

    The exit status is 1 if a problem is found. `pullback report RUN` has the pictures.
    """
    from pullback.runs.instruments import check_run

    emit(check_run(run, data, calibrate=calibrate, seed=seed), as_json)
