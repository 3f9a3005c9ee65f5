"""The picture of a breakdown."""

from typing import Any

from pullback.display.figures import Plot, figure, literal

_OURS, _THEIRS = "#1f77b4", "#999999"
_MOST_BARS = 10


def plot_breakdown(figures: dict[str, Any]) -> Plot:
    plot = figure(11, 5.2)
    parts: list[Any] = ["stage", "line" if figures.get("lines") else "site", "kind"]
    axes = plot.subplot_mosaic([["engines"] * 3, parts], height_ratios=[1, 2.5])
    engines = {
        "compiled": "compiled program",
        "interpreter": "interpreter",
        "xla": "XLA, compiled loop",
    }
    whole = {label: us for key, label in engines.items() if (us := figures.get(f"{key}_us"))}
    speedup = figures.get("compiled_speedup") or figures["speedup"]
    title = f"One gradient of {literal(figures['model'])}: {speedup:.1f} times XLA's speed"
    _bars(axes["engines"], whole, title, [_OURS] * (len(whole) - 1) + [_THEIRS])
    for by in parts:
        rows = figures[f"{by}s"]
        rows = rows if by == "stage" else sorted(rows, key=lambda row: -row["us"])[:_MOST_BARS]
        _bars(axes[by], {row[by]: row["us"] for row in rows}, f"Interpreter, by {by}", [_OURS])
    return plot


def _bars(axis: Any, times: dict[str, float], title: str, colours: list[str]) -> None:
    bars = axis.barh([literal(name)[:28] for name in times], list(times.values()), color=colours)
    axis.bar_label(
        bars,
        [f"{us:.3g}" if us < 1000 else f"{us:,.0f}" for us in times.values()],
        padding=3,
        fontsize=8,
    )
    axis.invert_yaxis()
    axis.margins(x=0.25)
    axis.set(title=title, xlabel="µs")
    axis.spines[["top", "right"]].set_visible(False)
