"""`pullback effects`."""

from pathlib import Path
from typing import Any

import click

from pullback.cli.output import emit, json_option
from pullback.errors import InputError


@click.command("effects")
@click.argument("run")
@click.argument("of", required=False, metavar="[PREDICTOR]")
@click.option("--value", "values", multiple=True, help="One to compare. Give two or more.")
@click.option("--pairwise", is_flag=True, help="Compare every pair, not each with the first.")
@click.option("--ratio", is_flag=True, help="Divide, and do not subtract.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Average within its levels.")
@click.option("--table", metavar="CSV", help="The rows to average over. By default those fitted.")
@click.option("--level", default=0.9, show_default=True, help="The interval's probability.")
@click.option(
    "--groups/--no-groups", default=True, help="With group effects, or with them at zero."
)
@click.option("--parameter", metavar="NAME", help="One such as sigma, and not the response.")
@click.option("--plot", metavar="PNG", help="Also draw the predictor's effect over the data.")
@json_option
def command(run: str, table: str | None, plot: str | None, as_json: bool, **asked: Any) -> None:
    """Give a fit's average marginal effects or contrasts, on the response's scale."""
    from pullback.display.result import TableResult
    from pullback.regression.result import Fit
    from pullback.runs.effects import EffectConfig
    from pullback.runs.load import load
    from pullback.settings import validated

    question, opened = validated(EffectConfig, asked, "effects"), load(run)
    fit = getattr(opened, "result", opened)
    if not isinstance(fit, Fit):
        raise InputError(f"{run} is not a fit of a formula, so it has no effects.")
    if table is None and fit.posterior.model is None:
        raise InputError(f"{run} was saved without its table. Give the rows with --table.")
    frame = question.answer(fit, table)
    if plot:
        question.plot(fit, table).write(Path(plot).expanduser())
    title = f"Average effects, with {100 * question.level:g}% intervals"
    emit(TableResult(title, frame.set_index("predictor")), as_json)
