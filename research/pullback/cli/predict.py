"""`pullback predict`."""

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.native.xla_cache import cached_xla_programs


@click.command("predict")
@click.argument("run")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "--top", default=5, type=click.IntRange(1), show_default=True, help="Classes to list."
)
@click.option("--invert", is_flag=True, help="Swap dark and light, as for ink on paper.")
@best_option
@json_option
@cached_xla_programs()
def command(
    run: str, inputs: tuple[str, ...], top: int, invert: bool, best: bool, as_json: bool
) -> None:
    """Classify images, or predict a table's rows from a fit.

    For an image classifier, each INPUT is an image or a folder of them. For a fit it is one table.
    """
    from pullback.runs.stored import opened_for

    folder, predict = opened_for(run, lambda task: task.predict, best)
    emit(predict(folder, inputs, top, invert), as_json)
