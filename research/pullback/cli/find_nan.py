"""`pullback find-nan`."""

import click

from pullback.cli.gradcheck import args_option
from pullback.cli.output import emit, json_option


@click.command("find-nan")
@click.argument("function", metavar="FILE.py:FUNCTION")
@args_option
@json_option
def command(function: str, args: str | None, as_json: bool) -> None:
    """Find where a NaN in a JAX function's value or gradient comes from.

    The gradient is by the first argument. The exit status is 1 if a NaN or an infinity is found.
    """
    from pullback.runs.instruments import find_nan_in_file

    emit(find_nan_in_file(function, args), as_json)
