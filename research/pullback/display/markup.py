"""Blocks as HTML, for a notebook or a report. Whatever a block holds is escaped."""

import base64
import html
from collections.abc import Iterable
from pathlib import Path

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


def to_html(blocks: Iterable[Block]) -> str:
    return '<div class="pullback tex2jax_ignore mathjax_ignore">{}</div>'.format(
        "\n".join(map(_block_html, blocks))
    )


def _block_html(block: Block) -> str:
    match block:
        case Heading(text):
            return f"<h3>{escape(text)}</h3>"
        case Note(text):
            return f'<p class="note"><strong>Warning:</strong> {escape(text)}</p>'
        case Code(text):
            return f"<pre>{escape(text)}</pre>"
        case Fields(values):
            rows = (
                _row([_cell("th", key), _cell("td", format_value(value))])
                for key, value in values.items()
            )
            return f'<table class="fields">{"".join(rows)}</table>'
        case Table():
            columns = block.columns()
            head = _row(_cell("th", name, numeric) for name, numeric, _ in columns)
            cells = ([_cell("td", c, numeric) for c in texts] for _, numeric, texts in columns)
            body = "".join(map(_row, zip(*cells, strict=True)))
            title = f"<h4>{escape(block.title)}</h4>" if block.title else ""
            return f"{title}<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        case Picture(png, caption):
            data = base64.b64encode(png if isinstance(png, bytes) else Path(png).read_bytes())
            image = f'<img alt="{escape(caption)}" src="data:image/png;base64,{data.decode()}">'
            return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"
    return f"<p>{escape(block)}</p>"


def escape(text: str) -> str:
    return html.escape(printable(str(text)))


def _cell(tag: str, text: str, numeric: bool = False) -> str:
    side = "right" if numeric else "left"
    return f'<{tag} style="text-align:{side};white-space:pre-wrap">{escape(text)}</{tag}>'


def _row(cells: Iterable[str]) -> str:
    return f"<tr>{''.join(cells)}</tr>"
