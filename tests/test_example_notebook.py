"""The shipped notebook runs in a real kernel, with its first cell's sizes cut down."""

import pathlib

import pytest

import mimo_jax

ROOT = pathlib.Path(__file__).parents[1]
SMALL = f"import sys; sys.path.insert(0, {str(ROOT)!r}); STEPS, PROMPTS, HELD_OUT = 2, 2, 8"


@pytest.mark.oracle
def test_it_trains_compares_and_samples(tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "examples/compare_two_runs.ipynb", as_version=4)
    nbformat.validate(notebook)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\n{SMALL}"
    nbclient.execute(notebook, cwd=tmp_path)

    *_, training, comparison, samples = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    pages = [each.data["text/html"] for each in training if each.output_type == "display_data"]
    captions = [page.partition("<iframe")[0] for page in pages if "<iframe" in page]
    assert len(captions) == 2 and "slow/report.html" in captions[0] and "fast/report.html" in captions[1]
    slow, fast = (tmp_path / "runs/notebook" / name for name in ("slow", "fast"))
    assert all(row["grad_norm"] > 0 for row in mimo_jax.read_metrics(fast) if "seconds" in row)
    assert comparison[-1].data["text/plain"] == str(mimo_jax.compare(slow, fast))
    assert "on 8 tasks" in comparison[-1].data["text/plain"] and "What is" in comparison[-1].data["text/html"]
    printed = {
        name: "".join(x.text for x in samples if x.get("name") == name) for name in ("stdout", "stderr")
    }
    assert "fast@best is rl:" in printed["stderr"]
    assert printed["stdout"].startswith("What is 41 + 17? ") and "\nWhat is 8 + 55? " in printed["stdout"]
