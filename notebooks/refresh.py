"""Run the notebooks named on the command line, and store their outputs in them."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient

from phsic_torch import sample_path

WIDGET = "application/vnd.jupyter.widget-view+json"


def tidy(notebook):
    """Drop progress bars, which need a live kernel, and the folder of the sample files."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]
            for output in cell.outputs:
                if output.output_type == "stream":
                    output.text = output.text.replace(f"{sample_path().parent}/", "")
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:]:
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as folder:
            resources = {"metadata": {"path": folder}}
            NotebookClient(notebook, record_timing=False, resources=resources).execute()
        nbformat.write(tidy(notebook), path)
