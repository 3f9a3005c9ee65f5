"""What the checks found, as one page."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from pullback.display.blocks import Block, Heading, Note, Picture, Table
from pullback.display.result import Result
from pullback.errors import InputError, nearest

if TYPE_CHECKING:
    from pullback.display.figures import Plot

FIT = "posterior predictive"


class Finding(NamedTuple):
    """`text` ends with what to do. One that is no `problem` is worth knowing, and fails nothing."""

    text: str
    problem: bool = True


class Drawing(NamedTuple):
    """A function of `plots` and its arguments. Matplotlib is imported only when it is called."""

    function: str
    args: tuple[Any, ...]

    def __call__(self) -> Plot:
        from pullback.bayes.posterior.checks import plots

        return getattr(plots, self.function)(*self.args)  # type: ignore[no-any-return]


@dataclass
class Section:
    """One check. `summary` says what it looked at, or why some or all was `skipped`.

    `unjudged` names what it could not judge, if that is not the whole.
    """

    summary: str
    findings: list[Finding] = field(default_factory=list)
    table: Table | None = None
    plot: Drawing | None = None
    skipped: bool = False
    unjudged: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        if any(finding.problem for finding in self.findings):
            return "problem"
        return "skipped" if self.skipped else "note" if self.findings else "ok"


@dataclass(repr=False, eq=False)
class Check(Result):
    """What `check` found.

    Attributes:
        sections: Each check's summary, findings and table, by its name.
        passed: Whether the fit to the data was checked, and no check found a problem.
    """

    sections: dict[str, Section]

    def __post_init__(self) -> None:
        self.passed = not self.problems and not self.sections[FIT].skipped

    @property
    def problems(self) -> list[str]:
        """A text for each problem that was found, with what to try."""
        return [f.text for each in self.sections.values() for f in each.findings if f.problem]

    @property
    def unjudged(self) -> list[str]:
        """What could not be judged. Each check's summary says why."""
        found = []
        for name, each in self.sections.items():
            whole = "the fit to the data" if name == FIT else f"the {name}"
            found += each.unjudged or [whole] * each.skipped
        return found

    def plot(self, name: str = FIT) -> Plot:
        """Plot one of the checks.

        Args:
            name: "posterior predictive", "prior predictive", "rows" or "calibration".

        Returns:
            A Matplotlib figure.
        """
        plots = {name: each.plot for name, each in self.sections.items() if each.plot}
        if name not in plots:
            raise InputError(f"There is no picture of {name!r}.{nearest(str(name), plots)}")
        return plots[name]()

    def blocks(self) -> list[Block]:
        return self._page(pictures=False)

    def illustrated(self) -> list[Block]:
        return self._page(pictures=True)

    def _page(self, pictures: bool) -> list[Block]:
        count = len(self.problems)
        verdict = f"{count} problem{'s' if count > 1 else ''}" if count else "no problem found"
        if unjudged := self.unjudged:
            listed = ", ".join(unjudged[:5]) + ", ..." * (len(unjudged) > 5)
            verdict = f"could not judge {listed}; {verdict} in the rest"
        blocks: list[Block] = [Heading(f"Model check: {verdict}")]
        for name, section in self.sections.items():
            blocks += [Heading(f"{name.capitalize()}: {section.status}"), section.summary]
            blocks += [Note(f.text) if f.problem else f.text for f in section.findings]
            if section.table:
                blocks.append(section.table)
            if pictures and section.plot:
                blocks.append(Picture(section.plot().png(), name.capitalize()))
        return blocks

    def to_frame(self) -> pd.DataFrame:
        """A row for each check, with its `status`, `summary` and `findings`."""
        rows = [
            (each.status, each.summary, " ".join(finding.text for finding in each.findings))
            for each in self.sections.values()
        ]
        index = pd.Index(list(self.sections), name="check")
        return pd.DataFrame(rows, index, ["status", "summary", "findings"])

    def to_dict(self) -> dict[str, Any]:
        checks = {
            name: {
                "status": each.status,
                "summary": each.summary,
                "findings": [finding.text for finding in each.findings],
                "table": each.table.frame if each.table else None,
            }
            for name, each in self.sections.items()
        }
        found = {"problems": self.problems, "unjudged": self.unjudged, "checks": checks}
        return {"passed": self.passed, **found}
