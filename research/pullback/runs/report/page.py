"""`pb.report`: the page around the sections. It has no script and loads nothing."""

import os
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import pullback
from pullback.data.files import write_text
from pullback.display.markup import escape, to_html
from pullback.errors import InputError, cannot_write
from pullback.measure.network.result import STORED
from pullback.runs.folder import RunFolder
from pullback.runs.report.bayes import bayesian_results, check_blocks, model_comparison
from pullback.runs.report.sections import Part, comparison, profile_parts, run_part, sweep_part
from pullback.runs.sweep.plan import MANIFEST
from pullback.runs.sweep.result import Sweep

_OPENING = '<!doctype html>\n<html lang="en" data-generator="pullback">\n'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] = "report.html") -> Path:
    """Write one self-contained HTML page that shows and compares runs.

    Args:
        *runs: Runs, sweeps and saved profiles, or their folders.
        out: The file to write. It may replace an earlier report, but no other file.

    Returns:
        The path of the page.

    Examples:
        >>> pb.report(pb.run(problem, {"train.steps": 5}), out="report.html")
    """
    target = Path(out).expanduser()
    if not runs:
        raise InputError("a report needs at least one run folder")
    if target.exists() and not _is_report(target):
        raise InputError(f"{target} exists and is not a report: choose another file with --out")
    paths = list(dict.fromkeys(Path(run).expanduser().resolve() for run in runs))
    sweeps = [Sweep(path) for path in paths if (path / MANIFEST).exists()]
    others = _named([path for path in paths if not (path / MANIFEST).exists()])
    profiles = {name: path for name, path in others.items() if (path / STORED).exists()}
    folders = {name: RunFolder.open(path) for name, path in others.items() if name not in profiles}

    parts = list(map(sweep_part, sweeps))
    parts += comparison(folders) if folders else []
    results = bayesian_results(folders)
    parts += model_comparison(results)
    for name, folder in folders.items():
        parts.append(run_part(name, folder))
        if name in results:
            parts[-1].blocks.extend(check_blocks(results[name]))
    parts += profile_parts(profiles)
    title = (
        paths[0].name
        if len(paths) == 1
        else f"{len(others) + sum(len(s.to_frame()) for s in sweeps)} runs"
    )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, _page(title, parts))
    except OSError as error:
        raise cannot_write(target, error) from None
    return target


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(_OPENING)) in (_OPENING.encode(), b"")


def _named(paths: Sequence[Path]) -> dict[str, Path]:
    """Folders by their own name, or by their path where two share a name."""
    counts = Counter(path.name for path in set(paths))
    return {path.name if counts[path.name] == 1 else os.path.relpath(path): path for path in paths}


def _page(title: str, parts: Sequence[Part]) -> str:
    style = (resources.files(__package__) / "page.css").read_text("utf-8")
    links = "".join(f'<a href="#part-{n}">{escape(p.title)}</a>' for n, p in enumerate(parts))
    sections = "\n".join(_section(number, part) for number, part in enumerate(parts))
    return f"""{_OPENING}<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Pullback: {escape(title)}</title>
<style>{style}</style>
</head>
<body>
<header><h1>{escape(title)}</h1><nav>{links}</nav></header>
<main>{sections}</main>
<footer>Pullback {pullback.__version__}</footer>
</body>
</html>
"""


def _section(number: int, part: Part) -> str:
    summary = "<summary>Details</summary>"
    folded = f"<details>{summary}{to_html(part.folded)}</details>" if part.folded else ""
    heading = f"<h2>{escape(part.title)}</h2>"
    return f'<section id="part-{number}">{heading}{to_html(part.blocks)}{folded}</section>'
