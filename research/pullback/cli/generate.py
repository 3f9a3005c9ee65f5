"""`pullback generate`."""

from typing import Any

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.display.blocks import printable
from pullback.display.result import Summary
from pullback.native.xla_cache import cached_xla_programs


@click.command("generate")
@click.argument("source", metavar="RUN")
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--chat", is_flag=True, help="Answer the prompt, through the chat template.")
@click.option("--system", metavar="TEXT", help="A system message. It implies --chat.")
@click.option("--tokens", "-n", type=int, default=200, show_default=True, help="Most new tokens.")
@click.option("--temperature", type=float, default=0.8, show_default=True, help="0 is greedy.")
@click.option("--greedy", is_flag=True, help="Always take the likeliest token.")
@click.option("--top-k", type=int, help="Draw among this many likeliest tokens.")
@click.option("--top-p", type=float, default=1.0, help="Draw among the likeliest with this mass.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--stream/--no-stream", default=True, help="Print as it comes (default), or whole.")
@best_option
@json_option
@cached_xla_programs()
def command(
    source: str, prompt: str, greedy: bool, stream: bool, best: bool, as_json: bool, **options: Any
) -> None:
    """Continue a prompt with a trained transformer.

    RUN may also be a Llama or Qwen folder, or a model's name on Hugging Face.
    """
    from pullback.language.sources import language_model

    if greedy:
        options["temperature"] = 0.0
    chat, system = options.pop("chat"), options.pop("system")
    turns = [] if system is None else [{"role": "system", "content": system}]
    if chat or turns:
        turns.append({"role": "user", "content": prompt})
    model = language_model(source, best=best)
    pieces = model.stream_chat(turns, **options) if turns else model.stream(prompt, **options)
    if as_json:
        emit(Summary("Generated", {"prompt": prompt, "text": "".join(pieces), **options}), True)
        return
    click.echo("" if turns else printable(prompt), nl=False)
    for piece in pieces if stream else ["".join(pieces)]:
        click.echo(printable(piece), nl=False)
    click.echo()
