"""Run notebooks and store their outputs. Usage: python scripts/refresh_notebooks.py notebooks/*.ipynb"""

import sys

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def is_progress_bar(output):
    return (
        "text/html" not in output["data"]
        if WIDGET in output.get("data", ())
        else "Simulating on" in output.get("text", "")
    )


for path in sys.argv[1:]:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, store_widget_state=False, record_timing=False).execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # A stored widget has no kernel behind it. The panels carry the same content as HTML.
        cell.outputs = [output for output in cell.outputs if not is_progress_bar(output)]
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)
    nbformat.write(notebook, path)
