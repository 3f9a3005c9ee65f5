"""Each setting's results over its seeds, and their difference from the baseline case's."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pullback.display.blocks import format_value


def setting_names(runs: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """What to call each run's values of `keys`."""
    names = [
        ", ".join(str(row[key]) if key == "case" else f"{key}={row[key]}" for key in keys)
        for row in runs.to_dict("records")
    ]
    return pd.Series(names, index=runs.index)


def summarize(
    runs: pd.DataFrame, keys: Sequence[str], results: Sequence[str], baseline: str | None
) -> pd.DataFrame:
    """A row for each setting of `keys` and each result.

    A difference is from the baseline case at the same point of the grid and the same seed. Its
    standard error is that of the mean of these pairs.
    """
    grid = [key for key in keys if key != "case"]
    pair = setting_names(runs, [*grid, "seed"])
    rows = []
    for result in results:
        for _, own in runs.groupby(setting_names(runs, keys), sort=False):
            values = own[result].dropna()
            row = {key: own[key].iloc[0] for key in keys} | {"result": result, "seeds": len(values)}
            row |= {"mean": values.mean(), "sd": values.std()}
            if baseline is not None:
                theirs = runs[result].set_axis(pair)[(runs["case"] == baseline).to_numpy()]
                changes = (values - theirs.reindex(pair[values.index]).to_numpy(float)).dropna()
                if row["case"] == baseline:
                    changes = changes[:0]
                row |= {"difference": changes.mean(), "difference_se": changes.sem()}
            rows.append(row)
    return pd.DataFrame(rows)


def readable(summary: pd.DataFrame, keys: Sequence[str], baseline: str | None) -> pd.DataFrame:
    """`summarize`'s table with each spread beside its mean, and each result named once."""
    shown = summary[["result", *keys, "seeds"]].copy()
    shown["result"] = shown["result"].mask(shown["result"].duplicated(), "")
    shown["mean ± sd"] = list(map(_with_spread, summary["mean"], summary["sd"]))
    if baseline is not None:
        changes = zip(summary["difference"], summary["difference_se"], strict=True)
        shown[f"change from {baseline} ± se"] = [_with_spread(*pair, sign="+") for pair in changes]
    if shown["seeds"].max() <= 1:
        shown = shown.drop(columns="seeds").rename(columns=lambda name: name.partition(" ±")[0])
    return shown


def _with_spread(value: float, spread: float, sign: str = "") -> str:
    text = (sign if value > 0 else "") + format_value(value)
    return (
        text
        if np.isnan(spread) or not spread
        else f"{text} ± {format_value(float(f'{spread:.2g}'))}"
    )
