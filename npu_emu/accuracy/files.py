"""Writing files that users keep."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, even while several processes write."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        draft = Path(folder, "draft")
        draft.write_bytes(content)
        os.replace(draft, path)
