"""Execute the notebooks in this folder, one at a time, and fail on any error.

python notebooks/execute.py            # check that they run, and that their asserts hold
python notebooks/execute.py --write    # also store the fresh outputs in place
"""

import argparse
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError


def execute(path: Path, *, write: bool, quick: bool) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        timeout=900,
        skip_cells_with_tag="slow" if quick else "",
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    ).execute()
    if write:
        # Keep nothing that describes this run or this machine.
        notebook.metadata.language_info = {"name": "python"}
        for cell in notebook.cells:
            cell.metadata.pop("execution", None)
            if any(output.get("name") == "stderr" for output in cell.get("outputs", ())):
                raise ValueError(f"Not stored, because this cell wrote to stderr:\n{cell.source}")
        nbformat.write(notebook, path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: all in this folder")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="skip the cells tagged slow")
    mode.add_argument("--write", action="store_true", help="store the fresh outputs in place")
    arguments = parser.parse_args()

    failed = False
    for path in arguments.notebooks or sorted(Path(__file__).parent.glob("*.ipynb")):
        start = time.monotonic()
        try:
            execute(path, write=arguments.write, quick=arguments.quick)
        except (
            CellExecutionError,
            CellTimeoutError,
            DeadKernelError,
            OSError,
            ValueError,
        ) as error:
            failed = True
            print(f"{path.name}: FAILED\n{error}", file=sys.stderr)
        else:
            print(f"{path.name}: ok in {time.monotonic() - start:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
