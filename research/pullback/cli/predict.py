"""`pullback predict`."""

from typing import Any

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.native.xla_cache import cached_xla_programs


@click.command("predict")
@click.argument("run")
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option("--top", type=click.IntRange(1), help="Images: classes to list, by default 5.")
@click.option(
    "--invert",
    flag_value=True,
    default=None,
    help="Images: swap dark and light, as for ink on paper.",
)
@click.option("--level", type=float, help="A fit: the interval's probability, by default 0.9.")
@click.option(
    "--noise", flag_value=True, default=None, help="A fit: a new observation, and not its mean."
)
@click.option("--trials", metavar="N|COLUMN", help="A binomial fit: counts out of so many.")
@click.option(
    "--groups/--no-groups", default=None, help="A fit: with group effects, or with them at zero."
)
@click.option("--parameter", metavar="NAME", help="A fit: one such as sigma, and not the response.")
@click.option("--seed", type=int, help="A fit: for new groups and for noise.")
@click.option(
    "--draws", metavar="FILE", help="A fit: also save every draw, in NumPy's .npy format."
)
@best_option
@json_option
@cached_xla_programs()
def command(run: str, inputs: tuple[str, ...], best: bool, as_json: bool, **options: Any) -> None:
    """Classify images, or predict a table's rows from a fit.

    For an image classifier, each INPUT is an image or a folder of them. For a fit it is one table.
    """
    from pullback.runs.stored import opened_for

    given = {name: value for name, value in options.items() if value is not None}
    if given.get("trials", "").isdecimal():
        given["trials"] = int(given["trials"])
    folder, predict = opened_for(run, lambda task: task.predict, best)
    emit(predict(folder, inputs, given), as_json)
