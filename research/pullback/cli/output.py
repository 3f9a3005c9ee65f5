"""How every command ends: a result on stdout, as text or as one JSON document, and a status."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from pullback.display.progress import discard
from pullback.display.result import Result

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
best_option = click.option("--best", is_flag=True, help="Use the best checkpoint, not the last.")


@contextmanager
def whether_read_or_not() -> Iterator[None]:
    """A reader of stdout that has left, as `head` does, leaves the exit status as it is."""
    stdout = click.get_current_context().meta["stdout"]
    try:
        yield
    except BrokenPipeError:
        discard(stdout)


def emit(result: Result, as_json: bool) -> None:
    with whether_read_or_not():
        if as_json:
            click.echo(result.to_json(), click.get_current_context().meta["stdout"])
        else:
            result.show()
    if result.interrupted or not result.passed:
        raise click.exceptions.Exit(INTERRUPTED if result.interrupted else FAILED)
