"""The tutorials are notebooks in Markdown. Their own assertions keep what they say true."""

from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "docs/tutorials").glob("*.md"))


@pytest.mark.slow
@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_it_runs_and_shows_tables_and_plots(path, tmp_path):
    jupytext, nbclient = pytest.importorskip("jupytext"), pytest.importorskip("nbclient")
    notebook = jupytext.read(path)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert "<table" in pages
    assert "<img" in pages or any("image/png" in data for data in shown)
    if path.stem == "network":
        widgets = [data for data in shown if "application/vnd.jupyter.widget-view+json" in data]
        assert any("training" in data["text/plain"] for data in widgets)
