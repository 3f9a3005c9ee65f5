"""The outcome of a gradient check."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import pandas as pd

from pullback.agreement import Comparison
from pullback.display.blocks import Block, Code, Fields, Heading, Note, Table
from pullback.display.result import Result
from pullback.jaxprs.source import Line
from pullback.measure.gradcheck.coverage import is_confirmed
from pullback.measure.gradcheck.probes import Method, Probe
from pullback.measure.gradcheck.rules import Culprit

_SEVERITY = {"agrees": 0, "inconclusive": 1, "wrong": 2}
_FORMATS = {"analytic": ".8g", "numeric": ".8g", "error": ".1e", "step": ".1e"}
_COMPARISON_FORMATS = {"found": ".12g", "expected": ".12g", "difference": ".1e", "allowed": ".1e"}


@dataclass(repr=False)
class GradCheck(Result):
    """The result of a gradient check. `to_frame` has a row for each probe.

    Attributes:
        passed: Whether the verdict is "passed".
        culprits: The rules and operations that make the gradient wrong.
        worst: The probe with the largest error, with its `tensor` and `index`.
        counts: How many probes agreed, were wrong or were inconclusive.
        resolution: The smallest error that the check could detect. It is the tolerance, unless
            the finite differences were less accurate than that.
        zero_gradients: For each implementation, the tensors whose gradient is all zero.
        why_zero: The reason for each of those tensors.
        comparisons: The differences between two implementations, by their pair of names.
        coverage: The inputs and kernels that a network was checked on.
    """

    precision: str
    method: Method
    verbose: bool = False
    probes: dict[str, list[Probe]] = field(default_factory=dict)
    comparisons: dict[tuple[str, str], list[Comparison]] = field(default_factory=dict)
    zero_gradients: dict[str, list[str]] = field(default_factory=dict)
    why_zero: dict[str, str] = field(default_factory=dict)
    culprits: list[Culprit] = field(default_factory=list)
    coverage: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        """One of "failed", "inconclusive" (some tensor is unconfirmed) and "passed"."""
        if self.counts["wrong"] or self.disagreements or self.culprits:
            return "failed"
        return "inconclusive" if self.unconfirmed else "passed"

    @property
    def passed(self) -> bool:  # type: ignore[override]
        return self.verdict == "passed"

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(probe.status for _, probe in self._all())
        return {status: found[status] for status in _SEVERITY}  # type: ignore[index]

    @property
    def worst(self) -> Probe:
        return max((probe for _, probe in self._all()), key=_badness)

    @property
    def unconfirmed(self) -> list[str]:
        """The tensors whose gradient could not be confirmed, at the point or near it."""
        names = (
            tensor
            for probes in self.probes.values()
            for tensor, own in _by_tensor(probes).items()
            if not any(is_confirmed([p for p in own if p.nearby == at]) for at in (False, True))
        )
        return list(dict.fromkeys(names))

    @property
    def resolution(self) -> float:
        relied_on = (p for _, p in self._all() if p.covers and p.status == "agrees")
        return max([self.method.tolerance, *(max(p.error, p.uncertainty) for p in relied_on)])

    @property
    def disagreements(self) -> list[tuple[str, str]]:
        """Each implementation that differs from its reference, with that reference."""
        return [pair for pair, own in self.comparisons.items() if not all(c.agrees for c in own)]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame([{"target": label, **asdict(probe)} for label, probe in self._all()])

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "verdict": self.verdict,
            "precision": self.precision,
            "tolerance": self.method.tolerance,
            "resolution": self.resolution,
            "counts": self.counts,
            "worst": asdict(self.worst),
            "unconfirmed": self.unconfirmed,
            "comparisons": [
                {"target": name, "reference": reference, **asdict(each), "agrees": each.agrees}
                for (name, reference), own in self.comparisons.items()
                for each in own
            ],
            "zero_gradients": self.zero_gradients,
            "why_zero": self.why_zero,
            "culprits": [*map(asdict, self.culprits)],
            "coverage": dict(self.coverage),
            "notes": list(self.notes),
            "probes": self.to_frame().to_dict("records"),
        }

    def blocks(self) -> list[Block]:
        title = f"Gradient check in {self.precision}, tolerance {self.method.tolerance:g}"
        blocks: list[Block] = [Heading(title)]
        for label, probes in self.probes.items():
            worst = [max(own, key=_badness) for own in _by_tensor(probes).values()]
            rows = pd.DataFrame(map(_row, probes if self.verbose else worst))
            scope = "every probe" if self.verbose else "the worst probe of each tensor"
            blocks.append(Table(rows, f"{label}: {scope}", _FORMATS))
        for (name, reference), (value, *slopes) in self.comparisons.items():
            slopes = slopes if self.verbose else _furthest(slopes)
            rows = pd.DataFrame(map(_comparison_row, [value, *slopes]))
            blocks.append(Table(rows, f"{name} against {reference}", _COMPARISON_FORMATS))
        blocks += self._zero_notes()
        reasons = Counter(p.reason for _, p in self._all() if p.status == "inconclusive")
        blocks += [Note(f"{count} inconclusive ({reason}).") for reason, count in reasons.items()]
        blocks += map(Note, self.notes)
        blocks += [Heading("Where it goes wrong")] if self.culprits else []
        for each in self.culprits:
            code = Line(each.file, each.line).code
            blocks += [each.text, Code(f"{each.file}:{each.line}\n    {code}".rstrip())]
        worst_case = f"{self.worst.tensor} {_place(self.worst)}, error {self.worst.error:.1e}"
        summary = {
            **{key.replace("_", " ").capitalize(): text for key, text in self.coverage.items()},
            "Probes": "{agrees} agree, {wrong} wrong, {inconclusive} inconclusive".format(
                **self.counts
            ),
            "Worst": worst_case,
            "Verdict": self.verdict.upper() + self._qualification(),
        }
        return [*blocks, Fields(summary)]

    def _zero_notes(self) -> list[Block]:
        groups: dict[str, list[str]] = {}
        for tensor in dict.fromkeys(t for own in self.zero_gradients.values() for t in own):
            reason = self.why_zero.get(tensor, "it may lie behind weights that are zero")
            groups.setdefault(reason, []).append(tensor)
        return [
            Note(f"The gradient of {_some(tensors)} is all zero: {reason}.")
            for reason, tensors in groups.items()
        ]

    def _qualification(self) -> str:
        faults = [f"{each.name} at {Line(each.file, each.line)}" for each in self.culprits]
        if faults := faults + [f"{a} differs from {b}" for a, b in self.disagreements]:
            return ": " + "; ".join(faults)
        if self.verdict == "inconclusive":
            return f": nothing is wrong, but nothing confirms {_some(self.unconfirmed)}"
        text = ""
        if self.passed and self.resolution > 2 * self.method.tolerance:
            text += f", but only to within {self.resolution:.0e}"
        if self.passed and any(probe.nearby for _, probe in self._all()):
            text += ", with kinks at this point; next to them the gradient is right"
        return text

    def _all(self) -> list[tuple[str, Probe]]:
        return [(label, probe) for label, probes in self.probes.items() for probe in probes]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _furthest(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """The tensors that differ or, if all agree, the one that comes closest to it."""
    ranked = sorted(comparisons, key=lambda each: -(each.difference or 0.0) / each.allowed)
    return [each for each in ranked if not each.agrees] or ranked[:1]


def _comparison_row(each: Comparison) -> dict[str, Any]:
    status = "agrees" if each.agrees else "differs"
    return {
        "of": each.label,
        "found": each.found,
        "expected": each.expected,
        "difference": each.difference,
        "allowed": each.allowed,
        "status": "not compared" if each.difference is None else status,
    }


def _by_tensor(probes: Sequence[Probe]) -> dict[str, list[Probe]]:
    grouped: dict[str, list[Probe]] = {}
    for probe in probes:
        grouped.setdefault(probe.tensor, []).append(probe)
    return grouped


def _badness(probe: Probe) -> tuple[int, bool, float]:
    """Among wrong probes an entry comes before a direction, since it says where to look."""
    located = probe.status == "wrong" and probe.index is not None
    return _SEVERITY[probe.status], located, math.inf if math.isnan(probe.error) else probe.error


def _place(probe: Probe) -> str:
    place = "direction" if probe.index is None else str(list(probe.index))
    return f"{place} nearby" if probe.nearby else place


def _row(probe: Probe) -> dict[str, Any]:
    return {
        "tensor": probe.tensor,
        "shape": "×".join(map(str, probe.shape)) or "scalar",
        "index": _place(probe),
        "analytic": probe.analytic,
        "numeric": probe.numeric,
        "error": probe.error,
        "status": probe.status if math.isfinite(probe.analytic) else f"gradient {probe.analytic}",
    }
