"""`pullback generate`."""

from typing import Any

import click

from pullback.cli.output import best_option, emit, json_option
from pullback.display.blocks import printable
from pullback.display.result import Summary
from pullback.native.xla_cache import cached_xla_programs


@click.command("generate")
@click.argument("source", metavar="RUN")
@click.option("--prompt", multiple=True, help="The text to continue. Repeat it for a batch.")
@click.option("--chat", is_flag=True, help="Answer the prompt, through the chat template.")
@click.option("--system", metavar="TEXT", help="A system message. It implies --chat.")
@click.option("--tokens", "-n", type=int, default=200, show_default=True, help="Most new tokens.")
@click.option("--temperature", type=float, default=0.8, show_default=True, help="0 is greedy.")
@click.option("--greedy", is_flag=True, help="Always take the likeliest token.")
@click.option("--top-k", type=int, help="Draw among this many likeliest tokens.")
@click.option("--top-p", type=float, default=1.0, help="Draw among the likeliest with this mass.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this. It may be repeated.")
@click.option(
    "--precision",
    type=click.Choice(["float32", "bfloat16"]),
    default="float32",
    help="Of the weights.",
)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--stream/--no-stream", default=True, help="Print as it comes (default), or whole.")
@best_option
@json_option
@cached_xla_programs()
def command(
    source: str,
    prompt: tuple[str, ...],
    greedy: bool,
    stream: bool,
    best: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue a prompt with a trained transformer.

    RUN may also be a Llama or Qwen folder, or a model's name on Hugging Face.
    """
    from pullback.language.sources import language_model

    if greedy:
        options["temperature"] = 0.0
    chat, system = options.pop("chat"), options.pop("system")
    model = language_model(source, best=best, precision=options.pop("precision"))
    prompts = list(prompt or [""])
    given: list[Any] = prompts
    if chat := chat or system is not None:
        first = [] if system is None else [{"role": "system", "content": system}]
        given = [model.chat_prompt([*first, {"role": "user", "content": own}]) for own in prompts]
        options = model.chat_options(options)
    if len(prompts) == 1 and stream and not as_json:
        replies: list[Any] = [model.stream(given[0], **options)]
    else:
        replies = [[text] for text in model.generate(given, **options)]
    if as_json:
        texts = [text for [text] in replies]
        made = {"prompt": prompts, "text": texts}
        single = {key: values[0] for key, values in made.items()}
        emit(Summary("Generated", (made if len(prompts) > 1 else single) | options), True)
        return
    for number, (own, pieces) in enumerate(zip(prompts, replies, strict=True)):
        click.echo(("---\n" if number else "") + ("" if chat else printable(own)), nl=False)
        for piece in pieces:
            click.echo(printable(piece), nl=False)
        click.echo()
