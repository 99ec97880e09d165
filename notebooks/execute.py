"""Execute the notebooks in place: `python notebooks/execute.py [NOTEBOOK ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from traitlets.config import Config

HERE = Path(__file__).resolve().parent
NOTEBOOKS = sorted(HERE.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with new outputs, from this checkout's jaxckpt and with no cached plan."""
    notebook = nbformat.read(path, as_version=4)
    environment = {"PYTHONPATH": str(HERE.parent), "JAXCKPT_CACHE_DIR": "", "XLA_FLAGS": ""}
    with tempfile.TemporaryDirectory() as scratch:  # The kernel needs no port, and so no network.
        sockets = {"transport": "ipc", "ip": f"{scratch}/kernel"} if os.name == "posix" else {}
        client = nbclient.NotebookClient(
            notebook,
            config=Config({"KernelManager": sockets}),
            record_timing=False,
            coalesce_streams=True,
        )
        client.execute(cwd=scratch, env=os.environ | environment)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Warnings hold paths of the machine that they came from.
            cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(execute(path), path)
        print(path.name)
