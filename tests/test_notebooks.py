import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
AFRESH_AND_OFFLINE = """
import urllib.request
from unittest.mock import Mock

urllib.request.urlopen = Mock(side_effect=OSError("no network"))
%reset -f
"""


def code_of(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def outputs_of(cells):
    return [output for cell in cells for output in cell.outputs]


@pytest.mark.usefixtures("default_model")
def test_each_runs_from_top_to_bottom_with_no_network(tmp_path):
    """They share one kernel, since starting it and importing torch would take most of the time."""
    sources = [[AFRESH_AND_OFFLINE, *(cell.source for cell in code_of(path))] for path in NOTEBOOKS]
    each = [list(map(new_code_cell, notebook)) for notebook in sources]
    joined = new_notebook(cells=[cell for cells in each for cell in cells])
    NotebookClient(joined, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(each) == 4
    for cells in each:
        shown = json.dumps(outputs_of(cells))
        assert "this is the sample" in shown and "<table" in shown and "vegaEmbed" in shown
        assert "Warning" not in shown


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_with_outputs_of_real_data_that_anyone_can_read(path):
    cells = code_of(path)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = outputs_of(cells)
    assert any([output.get("data", {}).pop("image/png", None) for output in outputs])  # noqa: C419
    assert not any(output.output_type == "error" for output in outputs)
    local_path = r"[ '\"]/\w+/"
    assert not re.search(rf"jupyter\.widget|this is the sample|{local_path}", json.dumps(outputs))
    assert path.stat().st_size < 400_000
