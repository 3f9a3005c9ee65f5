"""`pullback evaluate`."""

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.native.xla_cache import cached_xla_programs


@click.command("evaluate")
@click.argument("run")
@click.option(
    "--data", metavar="PATH", help="Other labelled images (IDX or folders), or other text."
)
@click.option(
    "--split",
    type=click.Choice(["test", "validation", "train"]),
    help="By default the first of these that there is.",
)
@click.option(
    "--out", metavar="DIR", help="For a classifier's pictures. By default the run folder."
)
@best_option
@json_option
@cached_xla_programs()
def command(
    run: str, data: str | None, split: str | None, out: str | None, best: bool, as_json: bool
) -> None:
    """Score a trained network.

    For a classifier, also draw its confusions and worst mistakes.
    """
    from pullback.runs.stored import opened_for

    folder, evaluate = opened_for(run, lambda task: task.evaluate, best)
    emit(evaluate(folder, data, split, out), as_json)
