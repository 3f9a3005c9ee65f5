"""A breakdown as tables, as JSON and as a picture."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import pandas as pd

from pullback.agreement import tolerance
from pullback.display.blocks import Block, Code, Fields, Heading, Note, Picture, Table
from pullback.display.result import Result

if TYPE_CHECKING:
    from pullback.display.figures import Plot

_CODE_WIDTH = 44
_NAMES = {"us": "µs", "percent": "%", "cells": "elements"}
_FORMATS = {"µs": ".3f", "%": ".1f", "spread": ".1%", "elements": ",", "first gradient, s": ".2f"}


def _shortened(code: str) -> str:
    return code if len(code) <= _CODE_WIDTH else code[: _CODE_WIDTH - 1] + "…"


class Profile(Result):
    """Where the time of a NumPyro model's gradient goes. `to_dict()` holds every figure.

    Attributes:
        passed (bool): Whether Pullback's value and gradient agree with XLA's, up to rounding.
    """

    def __init__(self, figures: dict[str, Any]) -> None:
        self._figures = figures
        self.passed = figures["passed"]

    def to_dict(self) -> dict[str, Any]:
        return dict(self._figures)

    def to_frame(self) -> pd.DataFrame:
        """A row for each stage, with its microseconds (`us`) and `percent` of one gradient."""
        return self._table("stages")

    def _table(self, name: str) -> pd.DataFrame:
        frame = pd.DataFrame(self._figures[name]).astype({"spread": float})
        at = list(frame.columns).index("us") + 1
        frame.insert(at, "percent", 100 * frame["us"] / self._figures["interpreter_us"])
        return frame if name == "stages" else frame.sort_values("us", ascending=False)

    def blocks(self) -> list[Block]:
        f = self._figures
        totals = [
            (
                label,
                f[f"{key}_us"],
                100 * f[f"{key}_us"] / f["interpreter_us"],
                f[f"{key}_spread"],
                "measured",
            )
            for label, key in (("full gradient", "interpreter"), ("value only", "value_only"))
        ]
        stages = self.to_frame()
        stages = pd.concat([stages, pd.DataFrame(totals, columns=stages.columns)])
        tables = {
            "One gradient in the interpreter, by stage": stages,
            "By site": self._table("sites"),
            "By kind of instruction": self._table("kinds"),
            "Against XLA, the baseline": self._engines(),
        }
        return [
            Heading(f"Gradient of {f['model']}"),
            Fields(self._static()),
            *([Code(f["listing"])] if f["listing"] else []),
            *(
                Table(frame.rename(columns=_NAMES), title, _FORMATS)
                for title, frame in tables.items()
            ),
            *self._by_line(),
            *self._verdict(),
            *map(Note, f["notes"]),
        ]

    def _by_line(self) -> list[Block]:
        if not self._figures["lines"]:
            return []
        lines = self._table("lines")[["line", "us", "percent", "work", "code"]]
        lines = lines.assign(code=lines["code"].map(_shortened)).rename(columns=_NAMES)
        remarks = [
            f"Site {each['site']!r} ({each['line']}): {each['text']}."
            for each in self._figures["rewrites"]
        ]
        return [Table(lines, "By line of the model", _FORMATS), *remarks]

    def _static(self) -> dict[str, Any]:
        f = self._figures
        counts = {
            "Observations": "observations",
            "Parameters": "parameters",
            "Instructions": "instructions",
            "Numbers in scratch memory (the arena)": "arena_cells",
            "Validity checks (guards)": "guards",
        }
        fallback = [f"{site} ({primitive})" for site, primitive in f["residual"].items()]
        return {
            **{label: f"{f[key]:,}" for label, key in counts.items()},
            "JAX fallback": ", ".join(fallback) or "none",
            **({"Passes off": ", ".join(f["passes_off"])} if f["passes_off"] else {}),
        }

    def _engines(self) -> pd.DataFrame:
        f = self._figures
        xla_first = f["xla_initialize_seconds"] + f["xla_compile_seconds"]
        rows = [
            (
                "interpreter, with the JAX fallback"
                if f["residual"]
                else "interpreter, in a native loop",
                "interpreter",
                f["first_gradient_seconds"],
            ),
            ("XLA, in a compiled loop", "xla", xla_first),
            ("interpreter, per Python call", "interpreter_call", None),
            ("XLA, per Python call", "xla_call", None),
        ]
        if f.get("compiled_us"):
            first = f["first_gradient_seconds"] + f["compile_seconds"]
            rows.insert(0, ("compiled program, in a native loop", "compiled", first))
        return pd.DataFrame(
            [(label, f[f"{key}_us"], f[f"{key}_spread"], first) for label, key, first in rows],
            columns=["engine", "us", "spread", "first gradient, s"],
        )

    def _verdict(self) -> list[Block]:
        f = self._figures
        value, gradient = (
            "unknown" if f[key] is None else f"{f[key]:.1e}"
            for key in ("value_difference", "gradient_difference")
        )
        agreement = f"largest difference {value} in value and {gradient} in gradient"
        largest = max(f["value_difference"] or 0.0, f["gradient_difference"] or 0.0)
        if self.passed and largest > tolerance(sys.float_info.epsilon):
            agreement += (
                ", which is rounding: as written, the model is ill-conditioned at these points"
            )
        where = "not pinned" if f["core"] is None else f"pinned to core {f['core']}"
        speedups = f"{f['speedup']:.2f}×"
        if f.get("compiled_us"):
            speedups = f"{f['compiled_speedup']:.2f}× compiled and {speedups} interpreted"
        blocks: list[Block] = [
            f"Speed-up over XLA in a compiled loop (JAX {f['jax']}): {speedups}.",
            f"The engines agree: {agreement}."
            if self.passed
            else Note(f"the engines DISAGREE: {agreement}."),
            f"Medians of {f['rounds']} alternating rounds at {f['points']} rotating points, "
            f"{where}; spread is the interquartile range. Differences are relative. Of "
            f"XLA's first gradient, {f['xla_initialize_seconds']:.2f} s is NumPyro's "
            "initialize_model. The parts are timed one by one in the interpreter, and scaled to "
            "add up to its total."
            + (" The sampler runs the compiled program." if f.get("compiled_us") else ""),
        ]
        if not f["xla_is_finite"]:
            blocks.append(Note("NumPyro's result holds NaN, and those numbers were not compared."))
        return blocks

    def illustrated(self) -> list[Block]:
        return [
            *self.blocks(),
            Picture(self.plot().png(), "The breakdown, and XLA as the baseline"),
        ]

    def plot(self) -> Plot:
        """A Matplotlib figure of the time by stage and by engine."""
        from pullback.measure.breakdown.plot import plot_breakdown

        return plot_breakdown(self._figures)
