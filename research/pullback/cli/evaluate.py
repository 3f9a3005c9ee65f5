"""`pullback evaluate`."""

import os
from pathlib import Path

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.errors import InputError
from pullback.native.xla_cache import cached_xla_programs


@click.command("evaluate")
@click.argument("run")
@click.option("--data", metavar="PATH", help="Other labelled images, or other text or JSON Lines.")
@click.option(
    "--split",
    type=click.Choice(["test", "validation", "train"]),
    help="By default the first of these that there is.",
)
@click.option(
    "--out", metavar="DIR", help="For a classifier's pictures. By default the run folder."
)
@click.option("--window", type=int, help="Score all of --data in windows of this many tokens.")
@best_option
@json_option
@cached_xla_programs()
def command(
    run: str,
    data: str | None,
    split: str | None,
    out: str | None,
    window: int | None,
    best: bool,
    as_json: bool,
) -> None:
    """Score a trained network.

    For a classifier, also draw its confusions and worst mistakes. RUN may also be any language
    model that `generate` takes.
    """
    from pullback.runs.folder import MANIFEST
    from pullback.runs.stored import opened_for

    if window is not None or not os.path.exists(Path(run).expanduser() / MANIFEST):
        from pullback.language.sources import language_model

        if data is None or split is not None:
            cause = "--window is given" if window is not None else f"{run} is not a run folder"
            raise InputError(
                f"{cause}. To score a language model, name a text with --data, and give no --split"
            )
        emit(language_model(run, best=best).evaluate(data, window), as_json)
        return
    folder, evaluate = opened_for(run, lambda task: task.evaluate, best)
    emit(evaluate(folder, data, split, out), as_json)
