"""`pullback profile`."""

import click

from pullback.cli.output import emit, json_option


@click.command("profile")
@click.argument("words", nargs=-1, metavar="[CONFIG | RUN | FILE.py:FUNCTION] [KEY=VALUE]...")
@click.option("--data", metavar="CSV", help="The table whose columns the model takes by name.")
@click.option("--listing", is_flag=True, help="Print every instruction.")
@click.option("--out", metavar="DIR", help="The run folder. By default a new one under runs/.")
@click.option("--baseline", metavar="DIR", help="An earlier profile of a network, to compare with.")
@json_option
def command(
    words: tuple[str, ...],
    data: str | None,
    listing: bool,
    out: str | None,
    baseline: str | None,
    as_json: bool,
) -> None:
    """Show where a NumPyro model's gradient, or a network's step, spends its time.

    The default is the radon model. Overrides look like passes.fuse=false.
    """
    from pullback.runs.instruments import profile_source

    named = bool(words) and "=" not in words[0]
    source, overrides = words[0] if named else "radon", list(words[named:])
    if data is not None:
        overrides.append(f"data.path={data}")
    if listing:
        overrides.append("profile.listing=true")
    emit(profile_source(source, overrides, out, baseline), as_json)
