"""`pullback sweep`."""

import click

from pullback.cli.output import emit, json_option


def _shard(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    try:
        index, count = map(int, text.split("/"))
    except ValueError:
        raise click.BadParameter(f"expected INDEX/COUNT, such as 0/4, not {text!r}") from None
    return index, count


@click.command("sweep")
@click.argument("config")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--out", metavar="DIR", help="The sweep's folder. By default runs/CONFIG.")
@click.option("--shard", metavar="I/N", callback=_shard, help="Do share I of N, counted from 0.")
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1),
    default=1,
    help="Runs at once, each on its own cores or GPUs.",
)
@json_option
def command(
    config: str,
    overrides: tuple[str, ...],
    out: str | None,
    shard: tuple[int, int] | None,
    jobs: int,
    as_json: bool,
) -> None:
    """Run a config over its grid and seeds.

    The same command again continues: finished runs are kept unless their code or data have changed,
    and the others are resumed. CONFIG may be a sweep's folder,
    to continue it or, with --out, to repeat it.
    """
    from pullback.runs.sweep.runner import sweep

    emit(sweep(config, overrides, out=out, shard=shard, jobs=jobs), as_json)
