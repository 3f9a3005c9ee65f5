"""`pullback export`."""

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.display.result import Summary


@click.command("export")
@click.argument("source", metavar="RUN")
@click.argument("folder", metavar="DIR")
@best_option
@json_option
def command(source: str, folder: str, best: bool, as_json: bool) -> None:
    """Write a trained transformer as a Llama-format Hugging Face folder."""
    from pullback.language.sources import language_model

    model = language_model(source, best=best)
    facts = {"folder": model.export(folder), "parameters": model.shape.parameter_count}
    emit(Summary("Exported", facts), as_json)
