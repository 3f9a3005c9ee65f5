"""Blocks as terminal text. Tables keep their width, so that no number is cut or folded."""

import shutil
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pullback.display.blocks import (
    Block,
    Code,
    Fields,
    Heading,
    Note,
    Picture,
    Table,
    format_value,
    printable,
)

_PROSE_WIDTH = 100


def print_blocks(blocks: Iterable[Block]) -> None:
    console = Console(force_jupyter=False)
    width = min(shutil.get_terminal_size((_PROSE_WIDTH, 0)).columns, _PROSE_WIDTH)
    with console.capture() as styled:  # rich itself would exit with 1 on a closed pipe
        console.print(_text(blocks, console, width), soft_wrap=True)
    print(styled.get(), end="", flush=True)


def plain_text(blocks: Iterable[Block]) -> str:
    return _text(blocks, Console(force_jupyter=False), _PROSE_WIDTH).plain


def _text(blocks: Iterable[Block], console: Console, width: int) -> Text:
    lines: list[Text] = []
    after_heading = True
    for block in blocks:
        if isinstance(block, Picture):
            continue
        if not after_heading:
            lines.append(Text())
        lines.extend(_lines(block, console, width))
        after_heading = isinstance(block, Heading)
    return Text("\n").join(lines)


def _lines(block: Block, console: Console, width: int) -> Iterator[Text]:
    match block:
        case Heading(text):
            yield Text(printable(text), style="bold cyan")
        case Code(text):
            yield Text(printable(text))
        case Fields(values):
            keys = _padded(list(values), right=False)
            for key, value in zip(keys, values.values(), strict=True):
                yield Text.assemble((key, "dim"), "  ", printable(format_value(value)))
        case Table():
            columns = [_padded([name, *cells], numeric) for name, numeric, cells in block.columns()]
            rows = ["  ".join(row) for row in zip(*columns, strict=True)] or [""]
            if block.title:
                yield Text(printable(block.title), style="bold")
            yield Text(rows[0].rstrip())
            yield Text("─" * cell_len(rows[0]), style="dim")
            yield from (Text(row.rstrip()) for row in rows[1:])
        case Note(text):
            yield from _wrapped(Text(printable(f"Warning: {text}"), "yellow"), console, width)
        case str():
            yield from _wrapped(Text(printable(block)), console, width)


def _wrapped(text: Text, console: Console, width: int) -> Iterator[Text]:
    for line in text.wrap(console, width, overflow="fold"):
        line.rstrip()
        yield line


def _padded(cells: Sequence[str], right: bool) -> list[str]:
    cells = [printable(str(cell)).replace("\n", "\\n").replace("\t", " ") for cell in cells]
    width = max(map(cell_len, cells), default=0)
    gaps = (" " * (width - cell_len(cell)) for cell in cells)
    return [gap + cell if right else cell + gap for cell, gap in zip(cells, gaps, strict=True)]
