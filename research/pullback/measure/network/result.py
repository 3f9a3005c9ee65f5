"""A network's profile, and the difference between two."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.display.blocks import Block, Fields, Heading, Note, Picture, Table
from pullback.display.figures import Plot, figure, literal
from pullback.display.result import Result
from pullback.errors import InputError, cannot_write
from pullback.migrations.runs import NETWORK_PROFILE

STORED = "profile.json"
PHASES = ("forward_ms", "backward_ms", "other_ms")
IDLE = "(between operations)"

_MOST_SCOPES, _MOST_LINES, _CODE_WIDTH = 30, 10, 38
_TOLERANCE = 0.1


@dataclass(repr=False)
class NetworkProfile(Result):
    """One step's time, by `jax.named_scope` and by source line.

    A scope's time leaves out that of the scopes inside it. `to_dict()` holds every figure.
    """

    figures: dict[str, Any]

    @classmethod
    def stored_in(cls, folder: str | os.PathLike[str]) -> "NetworkProfile":
        figures = NETWORK_PROFILE.read(Path(folder).expanduser() / STORED)
        del figures["format"]
        return cls(figures)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write profile.json and profile.png, for `pb.load`.

        Args:
            folder: Where to write them. It must be new or empty.

        Returns:
            The folder's path.
        """
        path = Path(folder).expanduser()
        require_free(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            NETWORK_PROFILE.write(path / STORED, self.figures)
            self.plot().write(path / "profile.png")
        except OSError as error:
            raise cannot_write(path, error) from None
        return path

    def compare(self, baseline: "NetworkProfile | str | os.PathLike[str]") -> "ProfileChange":
        """Set this profile beside an earlier one.

        Args:
            baseline: A profile, or the folder of a saved one.

        Returns:
            A result whose `to_frame` has each scope's `before_ms`, `after_ms` and `change_ms`.
        """
        before = baseline if isinstance(baseline, NetworkProfile) else self.stored_in(baseline)
        return ProfileChange(before, self)

    def to_frame(self) -> pd.DataFrame:
        """A row for each scope, in the model's order, with its milliseconds and FLOPs."""
        frame = self._timed("scopes")
        rate = 1e3 * frame["flops"] / frame["ms"]
        # Beyond the peak, XLA has merged the scope's work with another's, which got the time.
        possible = (rate > 0) & (rate <= self.figures["peak_flops_per_second"])
        frame["flops_per_second"] = rate.where(possible)
        return frame

    def lines(self) -> pd.DataFrame:
        """A row for each source line, the slowest first, with its milliseconds and code."""
        return self._timed("lines").sort_values("ms", ascending=False, ignore_index=True)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.figures)

    def blocks(self) -> list[Block]:
        own, scopes, lines = self.figures, self.to_frame(), self.lines().head(_MOST_LINES)
        rate, peak = own["flops_per_second"], own["peak_flops_per_second"]
        scopes["GFLOP/s"] = scopes.pop("flops_per_second") / 1e9
        scopes["of peak"] = 1e9 * scopes["GFLOP/s"] / peak
        lines["code"] = lines.pop("code").str.slice(0, _CODE_WIDTH)
        sums = scopes[list(PHASES)].sum()
        parts = ", ".join(f"{name.removesuffix('_ms')} {sums[name]:.3g}" for name in PHASES)
        facts = {
            **{key.capitalize(): own[key] for key in ("parameters", "batch") if key in own},
            "Step": f"{own['step_ms']:.4g} ms ± {own['spread']:.0%}: {parts}",
            "Arithmetic": f"{rate / 1e9:,.1f} GFLOP/s, {rate / peak:.0%} of the "
            f"{peak / 1e9:,.0f} measured for a large product on this {own['device']}",
            "Peak memory": f"{own['peak_memory_bytes'] / 1e6:,.1f} MB",
        }
        digits = ".3f" if own["step_ms"] < 20 else ".2f"
        formats = dict.fromkeys(("forward ms", "backward ms", "ms"), digits)
        formats |= {"share": ".1%", "GFLOP/s": ",.1f", "of peak": ".0%"}
        tables = {"By layer": _slowest(scopes).drop(columns="flops"), "The slowest lines": lines}
        blocks: list[Block] = [Heading(f"One step of {own['model']}: {own['step']}"), Fields(facts)]
        for title, frame in tables.items():
            shown = frame.drop(columns="other_ms").rename(columns=lambda n: n.replace("_", " "))
            blocks += [Table(shown, title, formats)] if len(shown) else []
        if len(scopes) > _MOST_SCOPES:
            blocks.append(f"These are the slowest {_MOST_SCOPES} of {len(scopes)} scopes.")
        if abs(own["traced_step_ms"] / own["step_ms"] - 1) > _TOLERANCE:
            blocks.append(
                Note(
                    f"under the profiler a step took {own['traced_step_ms']:.4g} ms, so the shares "
                    "are rough. Its operations are very short, or the machine is busy."
                )
            )
        return blocks

    def illustrated(self) -> list[Block]:
        return [*self.blocks(), Picture(self.plot().png(), "Time by layer")]

    def plot(self) -> Plot:
        frame = _slowest(self.to_frame())
        plot = figure(7, 1.3 + 0.24 * len(frame))
        axes, left = plot.subplots(), 0 * frame["ms"]
        for phase, colour in zip(PHASES, ("C0", "C1", "C7"), strict=True):
            label = phase.removesuffix("_ms")
            axes.barh(
                frame["scope"].map(literal), frame[phase], left=left, color=colour, label=label
            )
            left = left + frame[phase]
        axes.invert_yaxis()
        axes.margins(y=0.01)
        axes.set_xlim(0, 1.03 * left.max())
        axes.set_xlabel(f"ms, of a step of {self.figures['step_ms']:.4g}")
        plot.legend(loc="outside upper center", ncols=3, frameon=False)
        return plot

    def _timed(self, table: str) -> pd.DataFrame:
        frame = pd.DataFrame(self.figures[table] or {k: [] for k in ("line", "code", *PHASES)})
        frame["ms"] = frame[list(PHASES)].sum(axis=1)
        frame["share"] = frame["ms"] / self.figures["step_ms"]
        return frame.astype({"code": str}) if "code" in frame else frame


@dataclass(repr=False)
class ProfileChange(Result):
    """Two profiles side by side, by scope."""

    before: NetworkProfile
    after: NetworkProfile

    def to_frame(self) -> pd.DataFrame:
        """A row for each scope of either, the largest change first."""
        sides = {"before_ms": self.before, "after_ms": self.after}
        times = {name: side.to_frame().set_index("scope")["ms"] for name, side in sides.items()}
        frame = pd.DataFrame(times).fillna(0.0)
        frame["change_ms"] = frame["after_ms"] - frame["before_ms"]
        return frame.sort_values("change_ms", key=abs, ascending=False).reset_index()

    def to_dict(self) -> dict[str, Any]:
        sides = {"before": self.before.to_dict(), "after": self.after.to_dict()}
        return {**sides, "scopes": self.to_frame()}

    def blocks(self) -> list[Block]:
        def change(key: str, unit: float, name: str) -> str:
            old, new = self.before.figures[key] / unit, self.after.figures[key] / unit
            return f"{old:,.4g} to {new:,.4g} {name}" + (f", {new / old - 1:+.1%}" if old else "")

        facts = {
            "Step": change("step_ms", 1, "ms"),
            "Spread": " and ".join(f"{p.figures['spread']:.0%}" for p in (self.before, self.after)),
            "Arithmetic": change("flops", 1e9, "GFLOP"),
            "Peak memory": change("peak_memory_bytes", 1e6, "MB"),
        }
        frame = self.to_frame().head(_MOST_SCOPES).rename(columns=lambda n: n.replace("_", " "))
        formats = {"before ms": ".3f", "after ms": ".3f", "change ms": "+.3f"}
        return [Heading("Change from the baseline"), Fields(facts), Table(frame, formats=formats)]


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists: save a profile in a new or empty folder")


def _slowest(scopes: pd.DataFrame) -> pd.DataFrame:
    return scopes.nlargest(_MOST_SCOPES, "ms").sort_index()
