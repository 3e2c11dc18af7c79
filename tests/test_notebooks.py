"""The notebooks run in a real kernel, with a tiny model and two steps."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.paths import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
SCORES = r"val/reward: [\d.]+ to [\d.]+"
EXPECTED = [
    SCORES,
    r"logprob gap: 0\.00\d+\s+movement with the advantages: 0\.\d*[1-9]",
    SCORES,
    rf"(?s){SCORES}.*assistant:",
]


@pytest.mark.parametrize(
    ("file", "expected"), list(zip(NOTEBOOKS, EXPECTED, strict=True)), ids=[one.stem for one in NOTEBOOKS]
)
def test_the_notebook_runs(file, expected, model_folder):
    notebook, first = nbformat.read(file, 4), file == NOTEBOOKS[0]
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    parameters.source += f"\nMODEL, ENGINE, STEPS = {str(model_folder)!r}, {'vllm' if first else 'transformers'!r}, 2"
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert re.search(expected, "".join(output.get("text", "") for output in outputs))
    assert any("image/png" in output.get("data", ()) for output in outputs) == first
