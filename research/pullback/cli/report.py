"""`pullback report`."""

import click

from pullback.cli.output import emit, json_option
from pullback.native.xla_cache import cached_xla_programs


@click.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--out", metavar="FILE", default="report.html", show_default=True)
@json_option
@cached_xla_programs()
def command(runs: tuple[str, ...], out: str, as_json: bool) -> None:
    """Write one self-contained HTML page about runs or sweeps."""
    from pullback.display.result import Summary
    from pullback.runs.report.page import report

    emit(Summary("Report", {"report": report(*runs, out=out)}), as_json)
