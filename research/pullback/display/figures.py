"""Matplotlib figures that leave the user's backend, style and open figures alone."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from pullback.atomic import replacing
from pullback.display.blocks import printable


class Plot(Figure):
    """A figure that a notebook shows whether or not pyplot was ever imported."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            self.savefig(partial, format="png")

    _repr_png_ = png


def figure(width: float = 7.0, height: float = 4.0) -> Plot:
    """An empty figure; the size is in inches."""
    return Plot(figsize=(width, height), dpi=120, layout="constrained")


def literal(name: object) -> str:
    """A user's name as a label. Matplotlib reads what stands between dollar signs as TeX."""
    return printable(str(name)).replace("$", r"\$")
