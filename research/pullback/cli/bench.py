"""`pullback bench`."""

import click

from pullback.cli.output import emit, json_option


@click.command("bench")
@click.argument("source", metavar="CONFIG|RUN")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--iterations",
    "-n",
    type=click.IntRange(1),
    help="Of each part of a network. By default a second's worth.",
)
@json_option
def command(source: str, overrides: tuple[str, ...], iterations: int | None, as_json: bool) -> None:
    """Measure a model's speed, forward and backward.

    A network gives tokens or images per second, a Bayesian model its gradient's breakdown.
    """
    from pullback.runs.instruments import bench

    emit(bench(source, overrides, iterations), as_json)
