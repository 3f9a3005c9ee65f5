"""`pullback gradcheck`."""

from typing import Any

import click

from pullback.cli.output import emit, json_option

args_option = click.option(
    "--args", metavar="NAME,...", help="The variables of FILE.py to call a JAX function with."
)


@click.command("gradcheck")
@click.argument("model")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--data", metavar="CSV", help="The table whose columns the model takes by name.")
@args_option
@click.option(
    "--precision",
    type=click.Choice(["float64", "float32"]),
    default="float64",
    help="float64 is strict and the default; float32 is the classic quick check.",
)
@click.option("--probes", type=int, help="Entries to probe in each tensor.")
@click.option("--tolerance", type=float, help="Largest error, over the RMS of a tensor's gradient.")
@click.option("--seed", type=int, default=0, help="Chooses the probes.")
@click.option("--verbose", is_flag=True, help="List every probe.")
@json_option
def command(
    model: str, overrides: tuple[str, ...], data: str | None, as_json: bool, **options: Any
) -> None:
    """Check a gradient against central differences, and say where it is wrong.

    MODEL is transformer or cnn (small models with every kind of layer), radon, any config, or
    FILE.py:FUNCTION for a NumPyro model or a JAX function.
    """
    from pullback.runs.instruments import check_config

    if data is not None:
        overrides += (f"data.path={data}",)
    emit(check_config(model, overrides, **options), as_json)
