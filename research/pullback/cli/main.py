"""The `pullback` command: finds the subcommand, and turns errors into messages and exit codes."""

import importlib
import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn, TextIO, cast

import click

import pullback
from pullback.cli.output import BAD_INPUT, FAILED, INTERRUPTED, whether_read_or_not
from pullback.display.progress import notify, stderr
from pullback.errors import InputError, RunFailed, nearest
from pullback.train.signals import interruptible

COMMANDS = (
    "run",
    "profile",
    "gradcheck",
    "find-nan",
    "bench",
    "fit",
    "check",
    "generate",
    "export",
    "evaluate",
    "predict",
    "effects",
    "sweep",
    "report",
)


class Commands(click.Group):
    """Each command is `command` in the module of its name, which defers its heavy imports."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        module = f"pullback.cli.{name.replace('-', '_')}"
        return importlib.import_module(module).command if name in COMMANDS else None

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and (hint := nearest(args[0], COMMANDS)):
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands = {name: self.get_command(ctx, name) for name in COMMANDS}
        with formatter.section("Commands"):
            formatter.write_dl([(n, c.get_short_help_str(200)) for n, c in commands.items() if c])

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        # What a user's model or a library prints must stay clear of the JSON document.
        ctx.meta["stdout"], chatter = sys.stdout, stderr if as_json else sys.stdout
        try:
            with _command_line_manners(), redirect_stdout(cast(TextIO, chatter)):
                return super().invoke(ctx)
        except click.UsageError as error:
            if as_json:
                click.echo(json.dumps({"error": error.format_message()}))
            raise
        except RunFailed as error:
            _stop(str(error), FAILED, as_json)
        except InputError as error:
            _stop(str(error), BAD_INPUT, as_json)
        except BrokenPipeError:
            raise
        except OSError as error:
            _stop(str(error), FAILED, as_json)
        except MemoryError as error:
            _stop(f"out of memory. {error}".strip(), FAILED, as_json)
        except KeyboardInterrupt:
            _stop("interrupted", INTERRUPTED, as_json)


@contextmanager
def _command_line_manners() -> Iterator[None]:
    """Any text can be printed, a warning is one line, and a scheduler's SIGTERM is Ctrl-C."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with interruptible(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: notify(f"Warning: {message}")
        yield


def _stop(message: str, status: int, as_json: bool) -> NoReturn:
    if status != INTERRUPTED:
        notify(f"Error: {message}")
    if as_json:
        with whether_read_or_not():
            click.echo(json.dumps({"error": message}))
    raise click.exceptions.Exit(status)


@click.group("pullback", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(pullback.__version__, prog_name="pullback")
def main() -> None:
    """Check a JAX model's gradient, see where its time goes, and run it faster.

    Start with `pullback profile`. Every command takes --json. The exit status is 0 for success, 1
    for a failed check or run, 2 for bad input and 130 after Ctrl-C.
    """
