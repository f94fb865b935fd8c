"""Run the notebooks named on the command line, each in its folder, and store their outputs."""

import base64
import io
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"
# A live chart would hold thousands of other people's texts, and GitHub would not show it.
AS_PICTURES = "--IPKernelApp.exec_lines=__import__('altair').renderers.enable('png')"


def tidy(notebook):
    """Drop progress bars, which need a live kernel, and shrink the pictures."""
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [out for out in cell.outputs if WIDGET not in out.get("data", {})]
            for data in (out.get("data", {}) for out in cell.outputs):
                if "image/png" in data:
                    data["image/png"] = in_few_colours(data["image/png"])
    return notebook


def in_few_colours(encoded):
    picture, packed = Image.open(io.BytesIO(base64.b64decode(encoded))), io.BytesIO()
    picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(packed, "png")
    return base64.b64encode(packed.getvalue()).decode()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        notebook = nbformat.read(path, as_version=4)
        settings = {"resources": {"metadata": {"path": path.parent}}, "record_timing": False}
        NotebookClient(notebook, extra_arguments=[AS_PICTURES], **settings).execute()
        nbformat.write(tidy(notebook), path)
