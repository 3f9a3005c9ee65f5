"""`pullback fit`."""

import re
from pathlib import Path
from typing import Any

import click

from pullback.cli.output import emit, json_option
from pullback.errors import InputError


@click.command("fit")
@click.argument("formula")
@click.argument("table", metavar="CSV")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--family",
    default="gaussian",
    metavar="F",
    help="gaussian (the default), or another of brms's names: student, poisson, cumulative, ...",
)
@click.option("--link", metavar="L", help="The mean's link, such as probit, if not the default.")
@click.option(
    "--prior",
    "priors",
    multiple=True,
    metavar="NAME=PRIOR",
    help="Replace a default prior, as in 'x=normal(0, 1)'. May be repeated.",
)
@click.option("--seed", type=int, default=0, help="The same seed gives the same draws.")
@click.option("--out", metavar="DIR", help="The run folder. By default a new one under runs/.")
@json_option
def command(
    formula: str,
    table: str,
    overrides: tuple[str, ...],
    family: str,
    link: str | None,
    priors: tuple[str, ...],
    seed: int,
    out: str | None,
    as_json: bool,
) -> None:
    """Fit a mixed model from a formula and a table.

    FORMULA is in the language of lme4 and brms, as in 'y ~ s(x) + (1 + x | g); sigma ~ x'.
    Overrides look like sampler.draws=4000.
    """
    from pullback.runs.run import run

    config: dict[str, Any] = {
        "task": "fit",
        "seed": seed,
        "model": {"formula": formula, "family": family, "priors": dict(map(_named, priors))},
        "data": {"path": str(Path(table).expanduser().absolute())},
    }
    if link is not None:
        config["model"]["link"] = link
    emit(run(config, overrides, out=out), as_json)


def _named(option: str) -> tuple[str, str]:
    # Both a name, as in bs(x, df=4)[1], and a prior may hold an equals sign of their own.
    named = re.fullmatch(r"(.+)=(\s*\w+\s*\([^()]*\)\s*|[^=()]*)", option)
    if not named:
        raise InputError(f"--prior {option!r} should read NAME=PRIOR, as in 'x=normal(0, 1)'.")
    return named[1].strip(), named[2]
