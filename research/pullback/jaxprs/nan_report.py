"""What `pb.find_nan` found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from pullback.display.blocks import Block, Code, Fields, Heading, Note
from pullback.display.result import Result, Summary
from pullback.jaxprs.source import Line

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class NanReport(Result):
    """The origin of a NaN or an infinity.

    Attributes:
        found: Whether one reaches the value or the gradient.
        summary: What happened, in a clause.
        reaches: The element of the value or of the gradient that was followed back, in a clause.
        operation: The operation that made it, as `jax.lax` names it.
        file: The file of the innermost line of your own code.
        line: That line.
        scope: The `jax.named_scope` around the operation.
        phase: "backward" if only the gradient is affected, else "forward".
        iterations: The iteration of each loop around the operation, outermost first, from 0.
            In a `scan` it is the position in `xs`, also in reverse; a `fori_loop` counts from 0
            whatever its lower bound.
        index: The element of the operation's result, or of `input`.
        inputs: The numbers that an elementwise operation read there.
        input: The argument that held the NaN from the start, if one did.
        cause: The kind of a recognised cause, such as "unused branch" or "overflow".
        advice: What to write instead.
    """

    found: bool
    summary: str = ""
    reaches: str = ""
    operation: str = ""
    file: str = ""
    line: int = 0
    scope: str = ""
    phase: str = ""
    iterations: tuple[int, ...] = ()
    index: tuple[int, ...] = ()
    inputs: tuple[float, ...] = ()
    input: str = ""
    cause: str = ""
    advice: str = ""

    @property
    def passed(self) -> bool:  # type: ignore[override]
        return not self.found

    @property
    def iteration(self) -> int | None:
        """The iteration, from 0, of the innermost loop around the operation, or None."""
        return self.iterations[-1] if self.iterations else None

    def sentence(self) -> str:
        """The report on one line, for an error message."""
        place = f"It starts at {Line(self.file, self.line)}" if self.file else "It starts here"
        place += f", in scope {self.scope}" if self.scope else ""
        place += f", in iteration {self.iteration}" if self.iterations else ""
        origin = f" {place}: {self.summary}." if self.summary else ""
        return f"T{self.reaches[1:]}.{origin} {self.advice}".strip() if self.found else ""

    def blocks(self) -> list[Block]:
        advice: list[Block] = [self.advice] if self.advice else []
        if not self.found:
            return [*map(Note, map(str, advice)), f"Nothing found: {self.summary}."]
        facts = {
            "Found": self.reaches,
            "Origin": self.summary,
            "Line": f"{self.file}:{self.line}" if self.file else "",
            "Scope": self.scope,
            "Pass": self.phase,
            "Iteration": ", ".join(map(str, self.iterations)),
            "Index": str(list(self.index)) if self.index else "",
        }
        title = "A NaN or an infinity" + (f": {self.cause}" if self.cause else "")
        code = Line(self.file, self.line).code
        shown = Fields({name: text for name, text in facts.items() if text})
        return [Heading(title), shown, *([Code(code)] if code else []), *advice]

    def to_frame(self) -> pd.DataFrame:
        return Summary("", self.to_dict()).to_frame()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
